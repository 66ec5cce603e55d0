"""A session's arguments as a compilation: the model to import, and the keywords of `ipusim.compile`."""

from __future__ import annotations

import glob
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import onnx

from ipusim.compiler import Executable
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.compiler.random_inputs import random_input
from ipusim.dtypes import is_float
from ipusim.errors import Error, listed, unknown
from ipusim.ir import Data, Graph, Kind, Role
from ipusim.onnx_io import load_model
from ipusim.onnx_io.nodes import at_any_depth, uniquely_named
from ipusim.ops.rules import normal_range
from ipusim.optim.batching import Averaging
from ipusim.passes.training.loss_scaling import AutomaticScaling
from ipusim.popart import scopes
from ipusim.popart.dataflow import DataFlow
from ipusim.popart.devices import DeviceInfo
from ipusim.popart.enums import (
    GradientTensorTrackingMethod,
    MeanReductionStrategy,
    ReductionType,
    ReplicatedTensorSharding,
    SyntheticDataMode,
    TensorStorage,
    VirtualGraphMode,
)
from ipusim.popart.optimizers import Optimizer
from ipusim.popart.options import AutomaticLossScalingSettings, SessionOptions
from ipusim.popart.patterns import PASSES, Patterns
from ipusim.popart.tensors import InputShapeInfo

_TUNING = {
    "partialsType": (scopes.PARTIALS, str),
    "availableMemoryProportion": (scopes.MEMORY, float),
}


def prepare_model(
    model: onnx.ModelProto, wanted: Collection[str], options: SessionOptions, shapes: InputShapeInfo
) -> None:
    """Only the wanted tensors stay outputs, and the options that concern single nodes become attributes."""
    graph = model.graph
    tensors = {x.name for x in (*graph.input, *graph.initializer)} | {y for n in graph.node for y in n.output}
    outputs = [name for name in dict.fromkeys(wanted) if name in tensors]
    if not wanted:
        raise Error("the DataFlow has no anchors, so there is nothing to compute")
    if not outputs:
        raise unknown("tensor", min(wanted), sorted(tensors))
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    inputs = {x.name: x for x in graph.input}
    for name, info in shapes.infos.items():
        if name not in inputs:
            raise unknown("input", name, inputs)
        inputs[name].CopyFrom(info.value_info(name))

    matmuls = {"partialsType": options.partialsTypeMatMuls} if options.partialsTypeMatMuls else {}
    tuning = dict.fromkeys(scopes.PRODUCTS, _tuning("matmulOptions", matmuls | options.matmulOptions))
    tuning |= dict.fromkeys(scopes.CONVOLUTIONS, _tuning("convolutionOptions", options.convolutionOptions))
    unused = {scopes.PHASE}
    if options.virtualGraphMode is not VirtualGraphMode.Manual:
        unused |= {scopes.IPU, scopes.STAGE}
    elif not options.enablePipelining:
        unused.add(scopes.STAGE)
    placed = False
    for node in at_any_depth(graph.node):
        own = {each.name: each for each in node.attribute}
        for name in unused & own.keys():
            node.attribute.remove(own[name])
        node.attribute.extend(each for each in tuning.get(node.op_type, ()) if each.name not in own)
        placed |= scopes.IPU in own
    if options.virtualGraphMode is VirtualGraphMode.Manual and not placed:
        raise Error(
            "virtualGraphMode is Manual, but no node has an IPU; build inside builder.virtualGraph(i)"
        )


def take_serializations(model: onnx.ModelProto) -> dict[str, int]:
    """Remove the attributes of `setSerializeMatMul`, and return the option that stands for them."""
    pieces = {}
    for name, node in uniquely_named(model.graph.node):
        own = {x.name.removeprefix(scopes.SERIALIZE): x for x in node.attribute if scopes.SERIALIZE in x.name}
        if "mode" in own and own["mode"].s != b"none" and "factor" in own and own["factor"].i > 1:
            pieces[glob.escape(name)] = own["factor"].i
        for each in own.values():
            node.attribute.remove(each)
    return pieces


def as_model(model: onnx.ModelProto, options: Options, session: SessionOptions) -> Model:
    """In PopART every initialiser is a weight, only anchors come back, and a label may match no class."""
    training = options.optimizer is not None
    graph = load_model(model, dims={}, shapes={}, training=training)
    stored = (
        [each.name for each in model.graph.initializer] if training or not session.constantWeights else []
    )
    weights = [name for name in stored if name in graph.values and graph.values[name].initializer]
    return Model(graph, parameters=weights, writable=True, returns_loss=False, strict=False)


def synthesize_inputs(graph: Graph, mode: SyntheticDataMode) -> None:
    """Turn the inputs into variables, which the host need not send."""
    if mode is SyntheticDataMode.Off:
        return
    random = np.random.default_rng(0)
    for x in graph.inputs:
        if mode is SyntheticDataMode.Zeros:
            contents = np.zeros(x.shape, x.dtype)
        elif mode is SyntheticDataMode.RandomUniform and is_float(x.dtype):
            contents = np.asarray(random.random(x.shape), x.dtype)
        else:
            contents = random_input(random, x.type, x)
        x.role, x.data = Role.VARIABLE, Data.of(contents)


def _tuning(field: str, given: Mapping[str, str]) -> list[onnx.AttributeProto]:
    if others := [repr(key) for key in given if key not in _TUNING]:
        raise Error(f"{field} supports {' and '.join(_TUNING)}, but not {listed(others)}")
    try:
        return [scopes.inferred_attribute(_TUNING[key][0], _TUNING[key][1](x)) for key, x in given.items()]
    except ValueError:
        raise Error(f"availableMemoryProportion in {field} must be a number") from None


def keywords(
    flow: DataFlow, device: DeviceInfo, options: SessionOptions, patterns: Patterns
) -> dict[str, Any]:
    mode, replicas = options.virtualGraphMode, options.getGlobalReplicationFactor()
    if mode is VirtualGraphMode.ExecutionPhases:
        raise Error("virtualGraphMode ExecutionPhases is not supported; use Manual or Auto")
    if options.enablePipelining and mode is VirtualGraphMode.Off:
        raise Error("enablePipelining needs a virtualGraphMode, Manual or Auto")
    if options.accumulationFactor > 1 and not options.enableGradientAccumulation:
        raise Error(f"accumulationFactor is {options.accumulationFactor}; set enableGradientAccumulation too")
    disabled = {name for name in PASSES if not patterns.isPatternEnabled(name)}
    if options.enableFloatingPointChecks:  # they see only the results that are stored
        disabled.add("FuseElementwise")
    return {
        "target": device.target,
        "ipus": max(device.numIpus // max(replicas, 1), 1) if mode is VirtualGraphMode.Auto else None,
        "pipeline": bool(options.enablePipelining),
        "replicas": replicas,
        "iterations": flow.batchesPerStep(),
        "io_tiles": options.numIOTiles,
        "stochastic_rounding": bool(options.enableStochasticRounding),
        "disable_passes": sorted(disabled) + ([] if options.enableOutlining else ["Outline"]),
    }


def training_keywords(loss: str, optimizer: Optimizer, options: SessionOptions) -> dict[str, Any]:
    if options.enablePipelining and options.enableGradientAccumulation and options.accumulationFactor == 1:
        raise Error(
            "a pipeline that accumulates needs an accumulationFactor of at least its number of stages"
        )
    state = options.optimizerStateTensorLocationSettings.location
    sharded = state.replicatedTensorSharding is ReplicatedTensorSharding.On
    description = optimizer.description(
        _averaging(options),
        delay_updates=options.delayVarUpdates,
        accumulate_early=options.scheduleNonWeightUpdateGradientConsumersEarly,
        always_accumulate=bool(options.enableGradientAccumulation),
    )
    return {
        "loss": loss,
        "optimizer": description,
        "loss_scaling": _loss_scaling(optimizer, options),
        "accumulation": options.getAccumulationFactor(),
        "stale_weights": bool(options.enablePipelining and not options.enableGradientAccumulation),
        "recompute": options.autoRecomputation.value,
        "offload_state": state.storage is TensorStorage.OffChip,
        "shard_state": sharded and options.getGlobalReplicationFactor() > 1,
    }


def _averaging(options: SessionOptions) -> Averaging:
    if (reduction := options.accumulationAndReplicationReductionType) is ReductionType.NoReduction:
        raise Error("accumulationAndReplicationReductionType must be Sum or Mean")
    running = options.meanAccumulationAndReplicationReductionStrategy is MeanReductionStrategy.Running
    return (
        Averaging.SUM if reduction is ReductionType.Sum else Averaging.RUNNING if running else Averaging.POST
    )


def _loss_scaling(optimizer: Optimizer, options: SessionOptions) -> object:
    scale, automatic = optimizer.loss_scale, options.automaticLossScalingSettings
    if not automatic.enabled:
        return scale.setting
    if scale.isConst():
        raise Error("automatic loss scaling changes lossScaling, so give the optimiser a non-const one")
    return automatic_scaling(scale.val(), automatic)


def change_loss_scale(executable: Executable, change: Callable[[float], float]) -> None:
    """Give an automatic scale a new value, made from its old one, within the range of its dtype."""
    for x in executable.graph.with_kind(Kind.LOSS_SCALE):
        if x.role is Role.VARIABLE:
            current = executable.read(x.name)
            executable.write(x.name, np.clip(change(float(current)), *normal_range(current.dtype)))


def automatic_scaling(initial: float, automatic: AutomaticLossScalingSettings) -> AutomaticScaling:
    method = automatic.gradientTensorTrackingMethod
    if method is GradientTensorTrackingMethod.GradientsOfUserSpecifiedTensors:
        raise Error(f"the gradientTensorTrackingMethod {method.name} is not supported; choose another")
    return AutomaticScaling(
        initial,
        automatic.binEdgeLocation,
        automatic.thresholdUpperCountProportion,
        automatic.updatePeriod,
        every_gradient=method is GradientTensorTrackingMethod.AllNonViewChangingGradientTensors,
    )

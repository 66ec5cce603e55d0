"""Sessions: one compilation, its executable, and the host's copy of the weights."""

from __future__ import annotations

import math
import os
import warnings
from copy import deepcopy
from typing import Any

import numpy as np

from ipusim.compiler import Executable
from ipusim.compiler.compile import Compilation
from ipusim.compiler.distribution import Partition
from ipusim.compiler.options import Options
from ipusim.dtypes import INT32, INT64, Array, is_float
from ipusim.errors import Error, SimulationWarning, listed, unknown
from ipusim.ir import PREFIXES, Kind, Type, Value
from ipusim.onnx_io.checkpoint import read_tensors, save_checkpoint
from ipusim.popart import translation
from ipusim.popart.dataflow import DataFlow, PyStepIO, PyStepIOCallback, PyWeightsIO, fill
from ipusim.popart.devices import DeviceInfo
from ipusim.popart.enums import DeviceType, IrSerializationFormat
from ipusim.popart.models import Model, broadcast_inputs, encode_saved, open_model
from ipusim.popart.optimizers import Optimizer
from ipusim.popart.options import SessionOptions, check_supported
from ipusim.popart.patterns import Patterns
from ipusim.popart.reports import OutOfMemoryException, summary
from ipusim.popart.serialization import serialize
from ipusim.popart.tensors import InputShapeInfo, TensorInfo
from ipusim.popart.weights import HostWeights
from ipusim.profile import Profile

_FINAL_LOSS_SCALE = "finalLossScale"  # PopART's id of the scale in use, when that is automatic


class Session:
    """The constructor runs the passes, and `prepareDevice` lowers."""

    def __init__(
        self,
        model: Model,
        flow: DataFlow,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        patterns: Patterns | None,
        options: SessionOptions,
        training: dict[str, Any],
    ) -> None:
        if not isinstance(device, DeviceInfo):
            raise Error(f"deviceInfo must be a device from a DeviceManager, not {device!r}")
        check_supported(options)
        patterns = patterns or Patterns()
        self.dataFlow, self._device, self._options = flow, device, deepcopy(options)
        self.replicationFactor = options.getGlobalReplicationFactor()
        self.accumulationFactor = options.getAccumulationFactor()
        self._in_place = bool(patterns.InPlace)
        keywords = translation.keywords(flow, device, options, patterns) | training
        self._tensor_of = {name: name for name in flow.anchors()}
        if options.automaticLossScalingSettings.enabled and flow.isAnchored(_FINAL_LOSS_SCALE):
            self._tensor_of[_FINAL_LOSS_SCALE] = PREFIXES[Kind.GRADIENT] + training["loss"]
        keywords["anchors"] = {tensor: flow.art(name).returned for name, tensor in self._tensor_of.items()}
        if training and options.enablePipelining:  # it turns at the loss, so that must not be pruned
            keywords["anchors"].setdefault(training["loss"], "final")

        self._model = open_model(model)  # as `modelToHost` will write it
        compiled = deepcopy(self._model)
        wanted = [*flow.anchors(), *([training["loss"]] if training else [])]
        translation.prepare_model(compiled, wanted, options, shapes or InputShapeInfo())
        keywords["serialize"] = translation.take_serializations(compiled)
        self._stored = [each.name for each in compiled.graph.initializer]
        compile_options = Options.of(keywords)
        declared = translation.as_model(compiled, compile_options, options)
        self._types = {name: x.type for name, x in declared.graph.values.items()}
        translation.synthesize_inputs(declared.graph, options.syntheticDataMode)
        self._job = Compilation(declared, compile_options)
        self._job.run_passes()
        self._graph = self._job.graph

        self._executable: Executable | None = None
        self._prepared = False
        self._host = HostWeights(self._graph, self._stored)

    def prepareDevice(self, loadEngine: bool = True) -> None:
        device, ipus, replicas = self._device, self._graph.facts(Partition).ipus, self._job.options.replicas
        if ipus * replicas > device.numIpus:
            each = f" ({replicas} replicas of {ipus})" if replicas > 1 else ""
            raise Error(f"the model needs {ipus * replicas} IPUs{each}, but the device has {device.numIpus}")
        self._lowered()
        if device.whole_chip and device.type is not DeviceType.Cpu and not self.profile().fits:
            raise OutOfMemoryException(self.profile())
        self._prepared = True

    def loadEngineAndConnectStreams(self) -> None:
        self._ready()

    def initAnchorArrays(self) -> dict[str, Array]:
        return {
            name: np.zeros([*(n for n in self._loops(name) if n > 1), *y.shape], _on_host(y.type).dtype)
            for name, y in self._anchors().items()
        }

    def run(self, stepio: PyStepIO | PyStepIOCallback, debugName: str = "") -> None:
        executable = self._ready()
        if self._device.type is DeviceType.OfflineIpu or not self._options.compileEngine:
            raise Error("this session only compiles: its device is offline, or compileEngine is off")
        self._device.attach()
        used = [x for x in self._graph.inputs if x.consumers or self._graph.is_output(x)]
        feeds = {x.name: self._feed(stepio, x, executable.inputs[x.name]) for x in used}
        with warnings.catch_warnings():
            if not self._device.whole_chip:  # a few tiles stand in for a chip, so their memory means nothing
                warnings.filterwarnings("ignore", "the model would not fit", SimulationWarning)
            results = executable.run(feeds)
        for name, y in self._anchors().items():
            batches, _, replicas = loops = self._loops(name)
            # What is made once an update stands for each of its micro-batches.
            each = results[self._tensor_of[name]].reshape(
                batches, -1 if y.type.size else 1, replicas, *y.shape
            )
            stepio.give(name, np.broadcast_to(each, (*loops, *y.shape)).reshape(math.prod(loops), *y.shape))
        if self._options.enableFloatingPointChecks:
            _check_finite(results | {name: executable.read(name) for name in self._host.names})

    def weightsFromHost(self) -> None:
        self._host.send(self._ready())

    def weightsToHost(self) -> None:
        self._host.fetch(self._ready())

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        """From the host's copy, which `weightsToHost` brings up to date."""
        for name, buffer in weightsIo.weights.items():
            fill(f"the weight {name!r}", buffer, self._host[name])

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """To the host's copy, for `weightsFromHost` to send."""
        self._host.write(weightsIo.weights)

    def resetHostWeights(
        self, modelProtoOrFilename: Model, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        if self._options.constantWeights and not self._job.options.optimizer:
            raise Error("the weights are compiled in as constants; turn constantWeights off to change them")
        tensors = read_tensors(open_model(modelProtoOrFilename))
        if ignoreWeightsInModelWithoutCorrespondingHostWeight:
            tensors = {name: tensors[name] for name in self._host.names if name in tensors}
        self._host.reset(tensors)

    def modelToHost(self, filename: str | os.PathLike[str]) -> None:
        """Write the model with the device's weights and the optimiser's state."""
        self.weightsToHost()
        save_checkpoint(self._model, filename, self._host.saved(), lambda name: False, encode_saved)

    def setRandomSeed(self, seedValue: int) -> None:
        if not 0 <= seedValue < 2**64:
            raise Error(f"a seed is a whole number from 0 to 2^64, not {seedValue}")
        self._lowered().reseed(int(seedValue))

    def getInfo(self, id: str) -> TensorInfo:
        types = self._types | {name: x.type for name, x in (self._graph.values | self._graph.outputs).items()}
        if id not in types:
            raise unknown("tensor", id, types)
        return TensorInfo.of(_on_host(types[id]))

    def profile(self) -> Profile:
        """Cycles and memory of one `run`, tile by tile."""
        return self._lowered().profile()

    def getCycleCount(self, id: str = "") -> int:
        if not self._options.instrumentWithHardwareCycleCounter:
            raise Error("set instrumentWithHardwareCycleCounter to count cycles, or use session.profile()")
        return int(self.profile().cycles.total)

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        return summary(self._ready().profile())

    def _serializeIr(self, format: IrSerializationFormat) -> str:
        graph = self._model.graph
        operators = {y: node.op_type for node in graph.node for y in node.output}
        name = graph.name if self._model.producer_name == "ipusim" else "maingraph"
        return serialize(self._graph, name, operators, self._in_place)

    def _lowered(self) -> Executable:
        if not self._executable:
            self._executable = self._job.lower()
            self._executable.program.traps = bool(self._options.enableFloatingPointChecks)
        return self._executable

    def _ready(self) -> Executable:
        if not self._prepared:
            raise Error("call prepareDevice() first")
        return self._lowered()

    def _anchors(self) -> dict[str, Value]:
        return {name: self._graph.outputs[tensor] for name, tensor in self._tensor_of.items()}

    def _loops(self, anchor: str) -> tuple[int, int, int]:
        """How often it comes back: the batches, the micro-batches of each, and the replicas."""
        options = self._job.options
        if (returned := self.dataFlow.art(anchor).returned) in ("final", "sum"):
            return 1, 1, options.replicas
        period = returned if isinstance(returned, int) else 1
        return options.iterations // period, options.accumulation, options.replicas

    def _feed(self, stepio: PyStepIO | PyStepIOCallback, x: Value, wanted: Type) -> Array:
        """Only the number of elements must be right."""
        options = self._job.options
        batches = options.iterations * options.accumulation
        copies = 1 if x.name in broadcast_inputs(self._model) else options.replicas
        array = stepio.take(x.name, batches * copies, x.type.size)
        if array.size != (size := batches * copies * x.type.size):
            raise Error(
                f"the input {x.name!r} needs {size:,} elements, not {array.size:,}: "
                f"{options.iterations} batches x {options.accumulation} micro-batches x {copies} replicas "
                f"x {list(x.shape)}"
            )
        each = array.reshape(batches, copies, *x.shape)
        return np.broadcast_to(each, (batches, options.replicas, *x.shape)).reshape(wanted.shape)


class InferenceSession(Session):
    def __init__(
        self,
        fnModel: Model,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        options = userOptions or SessionOptions()
        if options.enableGradientAccumulation or options.automaticLossScalingSettings.enabled:
            raise Error("gradient accumulation and automatic loss scaling are for a TrainingSession")
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, options, {})


class TrainingSession(Session):
    def __init__(
        self,
        fnModel: Model,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        options = userOptions or SessionOptions()
        training = translation.training_keywords(loss, _an_optimizer(optimizer), options)
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, options, training)
        for name in (name for group in optimizer.clipping for name in group.weightIds or ()):
            if name not in self._stored:
                raise unknown("weight to clip", name, self._stored)
        self._structure, self._scale = optimizer.structure(), optimizer.loss_scale.val()
        self._has_weights = not self._stored

    def weightsFromHost(self) -> None:
        super().weightsFromHost()
        self._has_weights = True

    def run(self, stepio: PyStepIO | PyStepIOCallback, debugName: str = "") -> None:
        self._ready()
        if not self._has_weights:
            raise Error("call weightsFromHost() before the first run, as a real device would have no weights")
        super().run(stepio, debugName)

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Only the non-const values may differ from those of the session's optimiser."""
        old, new = self._structure, _an_optimizer(optimizer).structure()
        if changed := [key for key in old | new if old.get(key) != new.get(key)]:
            raise Error(
                f"a new optimiser may only change values that are non-const in both, but it differs in "
                f"{listed(changed)}"
            )
        description, scale = optimizer.description(), optimizer.loss_scale.val()
        automatic = self._options.automaticLossScalingSettings.enabled
        changes = {} if automatic else {"loss_scaling": scale}
        self._ready().set_hyperparameters(
            overrides=description.overrides, **description.hyperparameters, **changes
        )
        if automatic:  # it keeps the factor that the device has arrived at
            translation.change_loss_scale(self._ready(), lambda old: old * (scale / self._scale))
        self._scale = scale


def _an_optimizer(given: object) -> Optimizer:
    if not isinstance(given, Optimizer):
        raise Error(f"the optimiser must be an SGD, ConstSGD, Adam or Adaptive, not {given!r}")
    return given


def _on_host(type: Type) -> Type:
    """The IPU has no 64-bit integers, and PopART shows that."""
    return type.with_dtype(INT32) if type.dtype == INT64 else type


def _check_finite(tensors: dict[str, Array]) -> None:
    if broken := [
        repr(name) for name, x in tensors.items() if is_float(x.dtype) and not np.isfinite(x).all()
    ]:
        raise Error(f"enableFloatingPointChecks found NaN or infinity in {listed(broken)}")

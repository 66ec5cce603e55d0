"""`inferenceModel`, `trainingModel`, and the executor that they return."""

from __future__ import annotations

import copy
import inspect
import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ipusim.errors import Error, unknown
from ipusim.poptorch import hooks, optim
from ipusim.poptorch.arguments import Call
from ipusim.poptorch.blocks import Function, module_repr
from ipusim.poptorch.enums import ConnectionType, OutputMode
from ipusim.poptorch.optimizer_device import DeviceOptimizer
from ipusim.poptorch.options import Options
from ipusim.poptorch.program import Program
from ipusim.poptorch.refused import EXECUTOR_MEMBERS, refusal
from ipusim.poptorch.weights import Weights
from ipusim.profile import Profile

Latency: TypeAlias = tuple[float, float, float]
"""The least, the most and the mean, in seconds. A prediction is the same for every micro-batch."""


def inferenceModel(model: Callable[..., Any], options: Options | None = None) -> PoplarExecutor:
    return PoplarExecutor(model, options, training=False)


def trainingModel(
    model: nn.Module | PoplarExecutor,
    options: Options | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> PoplarExecutor:
    """Each call runs the forward pass, the backward pass and the update."""
    return PoplarExecutor(model, options, training=True, optimizer=optimizer)


class PoplarExecutor:
    """The first call compiles. An attribute that it lacks is the module's."""

    def __init__(
        self,
        model: Callable[..., Any],
        options: Options | None,
        training: bool,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        model = model.model if isinstance(model, PoplarExecutor) else model
        self.model: nn.Module = model if isinstance(model, nn.Module) else Function(model)
        assert isinstance(options, Options | None), f"options must be a poptorch.Options, not {options!r}"
        self.options = options.clone() if options else Options()
        if not training and self.options.Training.gradient_accumulation != 1:
            raise Error("gradientAccumulation is for a trainingModel; in inference, use deviceIterations")
        if self.options.defaultOutputMode():
            self.options.outputMode(OutputMode.Final if training else OutputMode.All)
        self._optimizer: DeviceOptimizer | None = None
        if training:
            optimizer = optimizer or optim.SGD([{"params": list(self.model.parameters())}], lr=0.01)
            self._optimizer = DeviceOptimizer(optimizer, self.options)
            self._claim_model()
        for each in filter(None, (options, self.options)):
            each.freeze()
        self._mode = self.model.training
        self._loaded: tuple[Program, Weights] | None = None
        self._is_attached = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.options.connection_type is ConnectionType.Never:
            raise Error("this model is for an offline target, or ConnectionType.Never; it can only compile()")
        arguments = self._arguments(args, kwargs)
        program, weights = self._loaded or self._compile(arguments)
        if not self._is_attached:
            self.attachToDevice()
        weights.follow_training()
        outputs = program.run(arguments)
        if self._optimizer:  # at once, since torch can read a tensor in ways that no hook sees
            weights.to_host(are_trained=True)
        return outputs

    def compile(self, *args: Any, **kwargs: Any) -> None:
        if self._loaded:
            warnings.warn(
                "the model is already compiled; call destroy() first to compile it again", stacklevel=2
            )
        else:
            self._compile(self._arguments(args, kwargs))

    def isCompiled(self) -> bool:
        return self._loaded is not None

    def destroy(self) -> None:
        """Drop the program. The next call compiles afresh."""
        if self._optimizer:
            self._optimizer.release()
            if _trainer(self.model) is self:
                del vars(self.model)["destroy"]
        self._loaded, self._is_attached = None, False

    def isAttachedToDevice(self) -> bool:
        return self._is_attached

    def attachToDevice(self) -> None:
        weights = self._weights
        if self._is_attached or self.options.connection_type is ConnectionType.Never:
            raise Error(
                "the model is attached already" if self._is_attached else "an offline target has no device"
            )
        weights.to_device()
        self._is_attached = True

    def detachFromDevice(self) -> None:
        weights = self._weights
        if not self._is_attached:
            raise Error("the model is not attached to a device")
        if not self._optimizer:  # whose weights are at home already
            weights.to_host()
        self._is_attached = False

    def copyWeightsToHost(self) -> None:
        """Parameters and buffers. Those of the first replica, where buffers differ."""
        weights = self._weights
        if self._is_attached:
            weights.to_host()

    def copyWeightsToDevice(self) -> None:
        self._weights.to_device()

    def copyNamedBuffersToDevice(self) -> None:
        if not (names := self.options.updatable_named_buffers):
            raise Error("no buffers are named; give them to options.updatableNamedBuffers first")
        self._weights.to_device(names)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        keys = self.model.load_state_dict(state_dict, strict)
        if self._loaded:
            self.copyWeightsToDevice()
        return keys

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._optimizer:
            raise Error("an inferenceModel has no optimiser")
        self._optimizer.set(optimizer)

    def getTensorNames(self) -> list[str]:
        """What `anchorTensor` can name."""
        assert self._loaded, "compile the model before asking for its tensors' names"
        return list(self._program.executable.graph.values)

    def getAnchoredTensor(self, short_name: str) -> Tensor:
        if short_name not in (anchors := self.options.anchored_tensors):
            raise unknown("anchor", short_name, anchors)
        return self._program.anchored(anchors[short_name].tensor)

    def profile(self) -> Profile:
        """Cycles and memory of one call, tile by tile."""
        return self._program.executable.profile()

    def cycleCount(self) -> int:
        """Of one call."""
        if not self.options.log_cycle_count:
            raise Error("call options.logCycleCount(True) to count cycles, or use profile()")
        return int(self.profile().cycles.total)

    def getLatency(self) -> Latency:
        return _alike(self._program.timing().round_trip)

    def getHostIpuLatency(self) -> Latency:
        return _alike(self._program.timing().to_device)

    def getComputeLatency(self) -> Latency:
        return _alike(self._program.timing().compute)

    def getIpuHostLatency(self) -> Latency:
        return _alike(self._program.timing().to_host)

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """When each transfer of each input and output starts and ends, in seconds from the call's start."""
        return self._program.counters()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "model" not in vars(self):  # as while it is unpickled
            raise AttributeError(name)
        if name in EXECUTOR_MEMBERS and not hasattr(self.model, name):
            return refusal(name)
        return getattr(self.model, name)

    def __getstate__(self) -> dict[str, Any]:
        if self._loaded:
            raise Error("a compiled model cannot be pickled or copied; use its state_dict(), or its model")
        return vars(self)

    def __repr__(self) -> str:
        return module_repr(self.model)

    @property
    def _program(self) -> Program:
        return self._ready()[0]

    @property
    def _weights(self) -> Weights:
        return self._ready()[1]

    def _ready(self) -> tuple[Program, Weights]:
        if not self._loaded:
            raise Error("Model has not been compiled or has been destroyed.")
        return self._loaded

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(inspect.signature(self.model.forward), args, kwargs)

    def _compile(self, arguments: Call) -> tuple[Program, Weights]:
        if self._optimizer and _trainer(self.model) is not self:
            self._claim_model()
        module = copy.copy(self.model)
        module.training = self._mode
        with hooks.compiling():
            program = Program(module, arguments, self.options, self._optimizer)
        if self._optimizer:
            self._optimizer.attach(program.executable)
        weights = Weights(self.model, program.model, program.executable)
        self._loaded = program, weights
        self._is_attached = self.options.connection_type is ConnectionType.Always
        if folder := self.options.profile_dir or _report_folder():
            kind = "training" if self._optimizer else "inference"
            self.profile().save(Path(folder, self.options.model_name or kind))
        return program, weights

    def _claim_model(self) -> None:
        if _trainer(self.model):
            raise RuntimeError("this module is in a trainingModel already; call its destroy() first")
        vars(self.model)["destroy"] = _Destroy(self)


class _Destroy:
    """The `destroy` that a module has while it is trained. That of a copy of the module does nothing."""

    def __init__(self, executor: PoplarExecutor | None = None) -> None:
        self.executor = executor

    def __call__(self) -> None:
        if self.executor:
            self.executor.destroy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Destroy, ()


def _trainer(module: nn.Module) -> PoplarExecutor | None:
    destroy = vars(module).get("destroy")
    return destroy.executor if isinstance(destroy, _Destroy) else None


def _alike(seconds: float) -> Latency:
    return seconds, seconds, seconds


def _report_folder() -> str | None:
    """Where Poplar's environment variable asks for a profile."""
    try:
        asked = dict(json.loads(os.environ.get("POPLAR_ENGINE_OPTIONS") or "{}"))
    except (TypeError, ValueError) as error:
        raise Error(f"POPLAR_ENGINE_OPTIONS must be a JSON object: {error}") from None
    is_on = str(asked.get("autoReport.all")).lower() == "true"
    return str(asked.get("autoReport.directory", ".")) if is_on else None

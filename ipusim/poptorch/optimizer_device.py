"""The optimiser of a training model: its part in the compilation, its later changes, and its state."""

from __future__ import annotations

import glob
import math
import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from ipusim import optim as rules
from ipusim.compiler import Executable
from ipusim.dtypes import INT64, UINT32, Array
from ipusim.errors import Error, SimulationWarning, listed
from ipusim.ir import Kind, Role
from ipusim.optim import Handling, Tunable
from ipusim.optim.batching import Averaging
from ipusim.popart.translation import automatic_scaling, change_loss_scale
from ipusim.poptorch import optim
from ipusim.poptorch.enums import ConnectionType, MeanReductionStrategy, ReductionType
from ipusim.poptorch.optimizer_rules import Reading
from ipusim.poptorch.options import Options
from ipusim.poptorch.session_options import session_options
from ipusim.torch_io.tensors import to_array, to_tensor

_FACTOR = "lossScaleUpdateFactor"  # by which automatic scaling has multiplied the optimiser's loss scale


class AlreadyCompiled(Error, ValueError):
    """A change to the optimiser that needs another program."""

    def __init__(self, name: str, remedy: str = "call destroy() first") -> None:
        super().__init__(f"the model is already compiled, so its optimiser's {name} cannot change; {remedy}")


class DeviceOptimizer:
    """It lasts as long as its executor, which calls `keywords` and `attach` for each compilation."""

    def __init__(self, optimizer: torch.optim.Optimizer, options: Options) -> None:
        """`options` are the executor's own, and not yet frozen."""
        self._reading, self._options = Reading(optimizer), options
        self._parameters: Mapping[str, Tensor] = {}
        self._compiled: dict[str, Any] = {}
        self._executable: Executable | None = None
        self._scale = 1.0  # the optimiser's, when it was last sent
        self._kept = optim.NO_STATE
        if _needs_running_mean(self._reading):
            options.Training.setMeanAccumulationAndReplicationReductionStrategy(MeanReductionStrategy.Running)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._reading.optimizer

    def keywords(self, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        """For `ipusim.compile`. `parameters` are the module's tensors, by the names in `Model.parameters`."""
        self._parameters = parameters
        self._compiled = self._keywords(self._reading)
        return dict(self._compiled)

    def attach(self, executable: Executable) -> None:
        """The new program goes on from the optimiser's state, or else from that of the last program."""
        own = self.optimizer.ipu_state() if isinstance(self.optimizer, optim.Optimizer) else optim.NO_STATE
        self._executable, self._scale = executable, float(self._reading["loss_scaling"])
        self._write(own["ipu_state"] or self._kept["ipu_state"] or {})
        self._kept = optim.NO_STATE
        self._adopt()

    def release(self) -> None:
        """Keep the state, and let go of the program."""
        self._kept, self._executable = self.state(), None

    def set(self, optimizer: torch.optim.Optimizer) -> None:
        """The state stays, unless the optimiser has loaded one."""
        reading = Reading(optimizer)
        if self._executable:
            self._retune(self._executable, reading)
        self._reading = reading
        if self._executable:
            if isinstance(optimizer, optim.Optimizer) and optimizer.loaded:
                self._write(optimizer.loaded["ipu_state"] or {})
            self._adopt()

    def reload(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is self.optimizer:
            self.set(optimizer)

    def state(self) -> optim.IpuState:
        if not (executable := self._executable) or self._options.connection_type is ConnectionType.Never:
            return self._kept

        def read(*kinds: Kind) -> dict[str, Tensor]:
            return {name: _portable(executable.read(name)) for name in self._names(*kinds)}

        state = read(Kind.STATE)
        for scale in read(Kind.LOSS_SCALE).values() if self._is_automatic else ():
            state[_FACTOR] = scale.float() / self._scale
        return {"ipu_state": state, "ipu_param": read(Kind.HYPERPARAMETER, Kind.LOSS_SCALE)}

    @property
    def _is_automatic(self) -> bool:
        asked = self._options._Popart.options.get("automaticLossScalingSettings.enabled")
        return self._options.Training.automatic_loss_scaling or bool(asked)

    def _keywords(self, reading: Reading) -> dict[str, Any]:
        options, session = self._options, session_options(self._options._Popart.options)
        group_of = {id(x): group for group in reading.optimizer.param_groups for x in group["params"]}
        groups = {name: group_of[id(x)] for name, x in self._parameters.items() if id(x) in group_of}
        if self._parameters and not groups:
            raise Error("the optimiser has none of the model's parameters; make it from model.parameters()")
        handling = Handling(
            self._averaging(reading),
            delay_updates=session.delayVarUpdates,
            accumulate_early=session.scheduleNonWeightUpdateGradientConsumersEarly,
        )
        rule = reading.rule(groups, handling)
        scaling = reading.loss_scale
        if self._is_automatic:
            scaling = automatic_scaling(reading["loss_scaling"], session.automaticLossScalingSettings)
        location = options.TensorLocations.location_optimizer
        is_sharded = location["sharded"] and options.replication_factor > 1
        has_state = (is_sharded or not location["onChip"]) and any(
            self._parameters[name].numel() > 1 and rule.overridden([glob.escape(name)]).moments
            for name in groups
        )
        return {
            "optimizer": rule,
            "frozen": [glob.escape(name) for name in self._parameters if name not in groups],
            "loss_scaling": scaling,
            "clip_norm": None if reading["max_grad_norm"] in (None, math.inf) else reading["max_grad_norm"],
            "offload_state": has_state and not location["onChip"],
            "shard_state": has_state and is_sharded,
        }

    def _averaging(self, reading: Reading) -> Averaging:
        training = self._options.Training
        if training.accumulation_and_replication_reduction_type is ReductionType.Sum:
            return Averaging.SUM
        is_asked = training.meanAccumulationAndReplicationReductionStrategy is MeanReductionStrategy.Running
        return Averaging.RUNNING if is_asked or _needs_running_mean(reading) else Averaging.POST

    def _retune(self, executable: Executable, reading: Reading) -> None:
        old, new = self._compiled, self._keywords(reading)
        rule, scale = new["optimizer"], float(reading["loss_scaling"])
        for key, name in (("frozen", "set of parameters"), ("clip_norm", "max_grad_norm")):
            if old[key] != new[key]:
                raise AlreadyCompiled(name)
        if _form(old["optimizer"]) != _form(rule):
            raise AlreadyCompiled("class, variant or accumulator types")
        for weight, values in rule.overrides.items():
            for name, value in values.items():
                _check_constant(name, old["optimizer"].overrides[weight][name], value)
        if self._is_automatic:
            executable.set_hyperparameters(overrides=rule.overrides)
            change_loss_scale(executable, lambda old: old * (scale / self._scale))
        else:
            _check_constant("loss_scaling", old["loss_scaling"], scale)
            executable.set_hyperparameters(overrides=rule.overrides, loss_scaling=scale)
        self._scale = scale

    def _adopt(self) -> None:
        vars(self.optimizer)["_opt_called"] = True  # or a scheduler warns that `step` was never called
        if isinstance(self.optimizer, optim.Optimizer):
            self.optimizer.device, self.optimizer.loaded = self, None

    def _names(self, *kinds: Kind) -> list[str]:
        assert self._executable
        return [x.name for x in self._executable.graph.with_role(Role.VARIABLE) if x.kind in kinds]

    def _write(self, state: Mapping[str, Tensor]) -> None:
        assert self._executable
        known, unused = set(self._names(Kind.STATE)), []
        for name, x in state.items():
            if name in known:
                self._executable.write(name, to_array(x))
            elif name == _FACTOR and self._is_automatic:
                change_loss_scale(self._executable, lambda _: float(state[_FACTOR]) * self._scale)
            else:
                unused.append(name)
        if unused:
            message = f"this optimiser has no use for the state {listed(unused, 3)}"
            warnings.warn(message, SimulationWarning, stacklevel=1)


def _portable(array: Array) -> Tensor:
    """The count of random draws is a uint32, which torch cannot unpickle."""
    return to_tensor(array.astype(INT64) if array.dtype == UINT32 else array)


def _needs_running_mean(reading: Reading) -> bool:
    """A sum in half could overflow."""
    return reading["accum_type"] is torch.float16 and not reading["use_combined_accum"]


def _form(rule: rules.Optimizer) -> list[object]:
    """All but its numbers."""
    numbers = {"overrides", *rule.hyperparameters}
    return [type(rule), *(getattr(rule, each.name) for each in fields(rule) if each.name not in numbers)]


def _check_constant(name: str, old: Any, new: Any) -> None:
    if not isinstance(old, Tunable) and old != (new.value if isinstance(new, Tunable) else new):
        keyword = "betas" if name.startswith("beta") else name
        remedy = f"pass {keyword} to a poptorch.optim constructor, or use variable_attrs.markAsVariable"
        raise AlreadyCompiled(f"constant {keyword}", remedy)

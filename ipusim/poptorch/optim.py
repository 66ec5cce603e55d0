"""PopTorch's optimisers: torch's, with settings for the IPU and a state that lives there.

SGD, Adam, AdamW and RMSprop may also come from `torch.optim`. A parameter in no group is not trained.

A change reaches the device at `setOptimizer`, which keeps the state. It may change the learning rate, and any
value that was passed to the constructor or to `variable_attrs.markAsVariable`. For torch's classes, that is
any value that is not at its default.

`state_dict()` has the device's state under `ipu_state`. It does not restore `loss_scaling`, so give that to
the constructor again. Torch's own classes do not save the device's state, and state from steps on the CPU
stays there, with a warning.

Only a combined accumulator dampens SGD's first step, as PopTorch always does. Otherwise SGD follows torch.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from ipusim.errors import unknown

IpuState = dict[str, dict[str, Tensor] | None]
"""The entries that `state_dict` adds. `ipu_param` only records the scalars that follow from the groups."""

NO_STATE: IpuState = {"ipu_state": None, "ipu_param": None}


class Device(Protocol):
    """Where an optimiser is in use."""

    def state(self) -> IpuState: ...

    def reload(self, optimizer: torch.optim.Optimizer) -> None: ...


class VariableAttributes:
    """Which hyper-parameters `setOptimizer` may change. The others are compiled in."""

    def __init__(self, variable: Collection[str], allowed: Collection[str]) -> None:
        self._variable_attributes, self._allowed_attributes = set(variable), set(allowed)

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable_attributes

    def markAsConstant(self, attr: str) -> None:
        self._variable_attributes.discard(self._checked(attr))

    def markAsVariable(self, attr: str) -> None:
        self._variable_attributes.add(self._checked(attr))

    def _checked(self, attr: str) -> str:
        if attr not in self._allowed_attributes:
            raise unknown("hyper-parameter", attr, sorted(self._allowed_attributes))
        return attr


class Optimizer(torch.optim.Optimizer):
    """It takes the keywords of the next class among its bases, and its own. None stands for a default."""

    attributes: ClassVar[Mapping[str, Any]] = {"loss_scaling": 1.0, "accum_type": torch.float32}
    """The added keywords that hold for all parameters, and become attributes, with their defaults."""
    group_attributes: ClassVar[Mapping[str, Any]] = {}
    """Those that each group of parameters may set."""

    loaded: IpuState | None = None  # until a device takes it
    device: Device | None = None

    def __init__(self, params: Any, *arguments: Any, **keywords: Any) -> None:
        added = {**self.attributes, **self.group_attributes}
        signature = inspect.signature(super().__init__)
        for name in keywords.keys() - signature.parameters.keys() - added.keys():
            raise unknown(f"{type(self).__name__} keyword", name, [*signature.parameters, *added])
        given = signature.bind_partial(params, *arguments).arguments | keywords
        given = {name: x for name, x in given.items() if x is not None}
        super().__init__(**{name: x for name, x in given.items() if name not in added})
        vars(self).update({name: given.get(name, x) for name, x in self.attributes.items()})
        for name, default in self.group_attributes.items():
            for group in (self.defaults, *self.param_groups):
                group.setdefault(name, given.get(name, default))
        allowed = {"loss_scaling", *self.defaults}
        self.variable_attrs = VariableAttributes(allowed & {"lr", *given}, allowed)

    def ipu_state(self) -> IpuState:
        return self.loaded or (self.device.state() if self.device else NO_STATE)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.ipu_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not NO_STATE.keys() <= state_dict.keys():
            raise RuntimeError("this state_dict has no ipu_state; load one that a poptorch optimiser saved")
        super().load_state_dict(state_dict)
        self.loaded = {key: state_dict[key] for key in NO_STATE}
        if self.device:
            self.device.reload(self)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*self.attributes, "variable_attrs")}
        return super().__getstate__() | own | {"loaded": self.ipu_state() if self.device else self.loaded}

    def __copy__(self) -> Self:
        """It goes on with the device's state, where a deep copy keeps the state of this moment."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


_CLIPPING = {"max_grad_norm": math.inf}
_MOMENT_TYPES = dict.fromkeys(
    ("first_order_momentum_accum_type", "second_order_momentum_accum_type"), torch.float32
)


class SGD(Optimizer, torch.optim.SGD):
    attributes: ClassVar = {
        **Optimizer.attributes,
        **_CLIPPING,
        "use_combined_accum": False,
        "velocity_accum_type": torch.float32,
    }
    group_attributes: ClassVar = {"velocity_scaling": 1.0}


class Adam(Optimizer, torch.optim.Adam):
    attributes: ClassVar = {**Optimizer.attributes, **_CLIPPING, **_MOMENT_TYPES}


class RMSprop(Optimizer, torch.optim.RMSprop):
    attributes: ClassVar = {**Optimizer.attributes, **_MOMENT_TYPES, "use_tf_variant": False}


class _HostAdamW(torch.optim.AdamW):
    """A step on the CPU for the forms of AdamW that torch lacks."""

    bias_correction: bool

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in (x for x in group["params"] if x.grad is not None):
                direction = self._direction(weight, group)
                weight -= group["lr"] * self._trust(weight, direction, group) * direction
        return loss

    def _direction(self, weight: Any, group: dict[str, Any]) -> Any:
        (beta1, beta2), state, g = group["betas"], self.state[weight], weight.grad
        steps = state["step"] = state.get("step", torch.zeros(())) + 1
        mean = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
        squares = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g * g
        if self.bias_correction:
            mean, squares = mean / (1 - beta1 ** int(steps)), squares / (1 - beta2 ** int(steps))
        return mean / (squares.sqrt() + group["eps"]) + group["weight_decay"] * weight

    def _trust(self, weight: Tensor, direction: Tensor, group: dict[str, Any]) -> float:
        """LAMB's factor, which makes the step as long as the weight."""
        weight_norm = min(float(torch.linalg.vector_norm(weight)), group.get("max_weight_norm", 0))
        step_norm = float(torch.linalg.vector_norm(direction))
        return weight_norm / step_norm if weight_norm and step_norm else 1.0


class AdamW(Optimizer, _HostAdamW):
    attributes: ClassVar = {**Adam.attributes, "bias_correction": True}


class LAMB(Optimizer, _HostAdamW):
    attributes: ClassVar = {**Optimizer.attributes, **_MOMENT_TYPES, "bias_correction": True}
    group_attributes: ClassVar = {"max_weight_norm": 65500.0}

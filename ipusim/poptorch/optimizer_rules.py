"""A torch or PopTorch optimiser as one of the compiler's."""

from __future__ import annotations

import glob
import inspect
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ipusim import optim as rules
from ipusim.dtypes import FLOAT, HALF, DType
from ipusim.errors import Error, SimulationWarning
from ipusim.optim import Handling, Tunable
from ipusim.popart.enums import AdamMode
from ipusim.popart.update_rules import AdamRule, SGDRule
from ipusim.poptorch import optim

Group = Mapping[str, Any]

_SUPPORTED = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.LAMB),
    *(torch.optim.SGD, torch.optim.AdamW, torch.optim.Adam, torch.optim.RMSprop),
)
_DEFAULTS = {**optim.SGD.attributes, **optim.AdamW.attributes, **optim.RMSprop.attributes}
_DTYPES = {torch.float32: FLOAT, torch.float16: HALF}
_ADAM_MODES = {  # by whether it is LAMB, and whether it corrects the bias
    (False, True): AdamMode.Adam,
    (False, False): AdamMode.AdamNoBias,
    (True, True): AdamMode.Lamb,
    (True, False): AdamMode.LambNoBias,
}


class Reading:
    """An optimiser's settings, each a `Tunable` unless it is to be compiled in."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        if not isinstance(optimizer, _SUPPORTED):
            raise Error(
                f"the optimiser {type(optimizer).__name__} is not supported; use SGD, Adam, AdamW or "
                "RMSprop, of torch.optim or poptorch.optim, or poptorch.optim.LAMB"
            )
        self._class = next(each for each in _SUPPORTED if isinstance(optimizer, each))
        if inspect.unwrap(type(optimizer).step) is not inspect.unwrap(self._class.step):
            message = f"the device runs {self._class.__name__}'s step, not that of {type(optimizer).__name__}"
            warnings.warn(message, SimulationWarning, stacklevel=1)
        if any(optimizer.state.values()):
            message = (
                "the device does not take the state that this optimiser has from the CPU; "
                "to resume training, load the state_dict of a poptorch.optim optimiser"
            )
            warnings.warn(message, SimulationWarning, stacklevel=1)
        for name in ("amsgrad", "maximize", "differentiable"):
            if any(group.get(name) for group in optimizer.param_groups):
                raise Error(f"{self._class.__name__}({name}=True) is not supported")
        for name in _DEFAULTS:
            if any(name in group for group in optimizer.param_groups):
                raise Error(f"{name} holds for all parameters; set it on the optimiser, not in a group")

    def __getitem__(self, name: str) -> Any:
        """One of the attributes that PopTorch adds. Torch's optimisers have the defaults."""
        return getattr(self.optimizer, name, _DEFAULTS[name])

    @property
    def loss_scale(self) -> Any:
        return self._marked("loss_scaling", self["loss_scaling"])

    def rule(self, groups: Mapping[str, Group], handling: Handling) -> rules.Optimizer:
        """`groups` is by weight. Each has scalars of its own, so a later optimiser may regroup them."""
        overrides = {glob.escape(weight): self._hyperparameters(group) for weight, group in groups.items()}
        kind, form, states = self._form()
        dtypes = {state: self._dtype(name) for state, name in states.items()}
        handling = replace(handling, dtypes=dtypes, accum_type=self._dtype("accum_type"))
        first = self._hyperparameters(self.optimizer.param_groups[0])
        return kind(**first, **form, overrides=overrides, handling=handling)

    def _form(self) -> tuple[type[rules.Optimizer], dict[str, Any], dict[str, str]]:
        """The class, its keywords that are not numbers, and the attribute with the dtype of each state."""
        moments = {"Accl1": "first_order_momentum_accum_type", "Accl2": "second_order_momentum_accum_type"}
        if isinstance(self.optimizer, torch.optim.SGD):
            is_combined = self["use_combined_accum"]
            form = {"nesterov": self._switch("nesterov"), "separate_accumulator": not is_combined}
            velocity = {"Accl" if is_combined else "Accl1": "velocity_accum_type"}
            return SGDRule if is_combined else rules.SGD, form, velocity
        if isinstance(self.optimizer, torch.optim.RMSprop):
            form = {"centered": self._switch("centered"), "tf_variant": self["use_tf_variant"]}
            return rules.RMSprop, form, moments
        mode = _ADAM_MODES[isinstance(self.optimizer, optim.LAMB), bool(self["bias_correction"])]
        return AdamRule, {"mode": mode, "decoupled": self._switch("decoupled_weight_decay")}, moments

    def _hyperparameters(self, group: Group) -> dict[str, Any]:
        names = ["lr", "weight_decay"]
        if isinstance(self.optimizer, torch.optim.SGD):
            names += ["momentum", "dampening"]
            if self["use_combined_accum"]:
                names.append("velocity_scaling")
            elif group.get("velocity_scaling", 1) != 1:
                raise Error(
                    "velocity_scaling is for a combined accumulator; give use_combined_accum=True too"
                )
        elif isinstance(self.optimizer, torch.optim.RMSprop):
            names += ["alpha", "eps", "momentum"]
        else:
            names += ["betas", "eps"]
            if isinstance(self.optimizer, optim.LAMB):
                names.append("max_weight_norm")
        values = {name: self._marked(name, group[name]) for name in names}
        if "betas" in values:
            values["beta1"], values["beta2"] = values.pop("betas")
        return values

    def _marked(self, name: str, value: Any) -> Any:
        """Torch does not record what was passed, so there a value is constant if it is the default."""
        if isinstance(self.optimizer, optim.Optimizer):
            is_constant = self.optimizer.variable_attrs.isConstant(name)
        else:
            keyword = inspect.signature(self._class).parameters.get(name)
            is_constant = name != "lr" and value == (keyword.default if keyword else _DEFAULTS[name])
        if is_constant:
            return value
        return tuple(map(Tunable, value)) if name == "betas" else Tunable(value)

    def _switch(self, name: str) -> bool:
        if len(values := {bool(group[name]) for group in self.optimizer.param_groups}) > 1:
            raise Error(f"{name} must be the same for every group of parameters")
        return values.pop()

    def _dtype(self, name: str) -> DType:
        if self[name] not in _DTYPES:
            raise Error(f"{name} must be torch.float32 or torch.float16, not {self[name]!r}")
        return _DTYPES[self[name]]

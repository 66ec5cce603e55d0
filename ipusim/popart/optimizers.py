"""PopART's optimisers, as descriptions of the compiler's."""

from __future__ import annotations

import glob
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from ipusim import optim
from ipusim.dtypes import DType
from ipusim.errors import Error, unknown
from ipusim.onnx_io.tensors import element_type
from ipusim.optim.batching import Averaging, Handling
from ipusim.optim.values import Setting
from ipusim.passes.training.clipping import ClipGroup
from ipusim.popart.enums import AdamMode, AdaptiveMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode
from ipusim.popart.update_rules import AdamRule, AdaptiveRule, SGDRule

_KEYS = {
    "lr": "learningRate",
    "weight_decay": "weightDecay",
    "velocity_scaling": "velocityScaling",
    "max_weight_norm": "maxWeightNorm",
}
"""By the compiler's name, where the two differ."""


class OptimizerValue:
    def __init__(self, val: float = 0.0, isConst: bool = True) -> None:
        self._value, self._const = float(np.float32(val)), bool(isConst)

    def val(self) -> float:
        return self._value

    def isConst(self) -> bool:
        return self._const

    @property
    def setting(self) -> Setting:
        return self._value if self._const else optim.Tunable(self._value)


Values: TypeAlias = Mapping[str, tuple[float, bool] | OptimizerValue | float]


@dataclass(frozen=True)
class ClipNormSettings:
    weightIds: Collection[str] | None
    maxNorm: float

    def __post_init__(self) -> None:
        if not self.maxNorm > 0:
            raise Error(f"maxNorm must be positive, not {self.maxNorm}")

    @staticmethod
    def clipWeights(weightIds: Collection[str], maxNorm: float) -> ClipNormSettings:
        return ClipNormSettings(weightIds, maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float) -> ClipNormSettings:
        return ClipNormSettings(None, maxNorm)


class Optimizer:
    def __init__(
        self,
        rule: optim.Optimizer,
        values: Values,
        accum_type: DataType,
        state_types: Mapping[str, DataType],
        clipping: Sequence[ClipNormSettings] = (),
    ) -> None:
        """`rule` has the modes, and the default values."""
        dtypes = {name: _dtype(type) for name, type in state_types.items()}
        handling = Handling(dtypes=dtypes, accum_type=_dtype(accum_type))
        self._rule, self.clipping = replace(rule, float_accumulators=False, handling=handling), list(clipping)
        self._names = {_KEYS.get(name, name): name for name in rule.hyperparameters}
        given = dict(values)
        self.loss_scale = _value("lossScaling", given.pop("lossScaling", 1.0))
        if not self.loss_scale.val() > 0:
            raise Error(f"lossScaling must be positive, not {self.loss_scale.val():g}")
        keys = {f"default{key[0].upper()}{key[1:]}": name for key, name in self._names.items()}
        self._values = {name: OptimizerValue(value) for name, value in rule.hyperparameters.items()}
        self._values |= _translated(given, keys)
        self._specific: dict[str, dict[str, OptimizerValue]] = {}
        self.description()

    def insertSpecific(self, weightId: str, values: Values) -> None:
        """Other values for one weight. Their keys lack the `default` in front."""
        if weightId in self._specific:
            raise Error(f"the weight {weightId!r} has specific values already")
        specific = _translated(values, self._names)
        replace(self._rule, **_settings(self._values | specific))  # it checks them
        self._specific[weightId] = specific

    def getLossScalingVal(self) -> float:
        return self.loss_scale.val()

    def lossScaling(self) -> OptimizerValue:
        return self.loss_scale

    def description(self, averaging: Averaging = Averaging.SUM, **scheduling: Any) -> optim.Optimizer:
        overrides = {
            glob.escape(weight): _settings(self._values | own) for weight, own in self._specific.items()
        }
        groups = [ClipGroup(each.maxNorm, each.weightIds) for each in self.clipping]
        handling = replace(self._rule.handling, averaging=averaging, clip_groups=groups, **scheduling)
        return replace(self._rule, **_settings(self._values), overrides=overrides, handling=handling)

    def structure(self) -> dict[str, object]:
        """All that a compilation bakes in, by what a message calls it."""
        values = {_KEYS.get(name, name): value for name, value in self._values.items()}
        values["lossScaling"] = self.loss_scale
        for weight, own in self._specific.items():
            values |= {f"{_KEYS.get(name, name)} of {weight}": x for name, x in (self._values | own).items()}
        return {
            "class, mode or state types": self._rule,
            "clipping": self.clipping,
            **{key: value.val() if value.isConst() else "non-const" for key, value in values.items()},
        }


class SGD(Optimizer):
    def __init__(
        self,
        values: Values | None = None,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
    ) -> None:
        given = dict(values or {})
        self._nesterov = bool(_value("nesterov", given.pop("nesterov", False)).val())
        separate = accumulatorAndMomentum is not SGDAccumulatorAndMomentum.Combined
        rule = SGDRule(nesterov=self._nesterov, separate_accumulator=separate)
        super().__init__(rule, given, accumType, {"Accl": accl1Type, "Accl1": accl1Type}, clip_norm_settings)

    def insertSpecific(self, weightId: str, values: Values) -> None:
        given = dict(values)
        if bool(_value("nesterov", given.pop("nesterov", self._nesterov)).val()) != self._nesterov:
            raise Error("nesterov cannot differ from weight to weight")
        super().insertSpecific(weightId, given)


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        values = {"defaultLearningRate": learning_rate, "defaultWeightDecay": weight_decay}
        super().__init__(values | {"lossScaling": loss_scaling}, clip_norm_settings)


class Adam(Optimizer):
    def __init__(
        self,
        values: Values | None = None,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
    ) -> None:
        decoupled = weight_decay_mode is WeightDecayMode.Decay
        rule = AdamRule(mode=mode, decoupled=decoupled, scaled_state=scaled_optimizer_state)
        types = {"Accl1": accl1_type, "Accl2": accl2_type}
        super().__init__(rule, values or {}, accum_type, types, clip_norm_settings)


class Adaptive(Optimizer):
    def __init__(
        self,
        values: Values | None = None,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
    ) -> None:
        decoupled = weight_decay_mode is WeightDecayMode.Decay
        rule = AdaptiveRule(mode=mode, decoupled=decoupled, tf_variant=rmsprop_tf_variant)
        types = {"Accl1": accl1_type, "Accl2": accl2_type, "Accl3": accl3_type}
        super().__init__(rule, values or {}, accum_type, types)


def _dtype(type: DataType) -> DType | None:
    return None if type == DataType.UNDEFINED else element_type(type)


def _value(key: str, given: object) -> OptimizerValue:
    match given:
        case OptimizerValue():
            return given
        case Real():
            return OptimizerValue(float(given))
        case [Real() as number, const]:
            return OptimizerValue(float(number), bool(const))
    raise Error(f"{key} takes a pair (value, isConst), not {given!r}")


def _translated(given: Values, names: Mapping[str, str]) -> dict[str, OptimizerValue]:
    for key in given:
        if key not in names:
            raise unknown("optimiser value", key, names)
    return {names[key]: _value(key, value) for key, value in given.items()}


def _settings(values: Mapping[str, OptimizerValue]) -> dict[str, Any]:
    return {name: value.setting for name, value in values.items()}

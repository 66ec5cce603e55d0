"""The optimisers under PyTorch's names.

Each takes `overrides={glob: {keyword: value}}` for particular weights, and any number may be `Tunable`.
`float_accumulators` says whether the gradient accumulator and the velocity are float, or follow the weight.
By default the velocity is float, and so is the accumulator of a long sum.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from ipusim.dtypes import FLOAT, DType
from ipusim.errors import Error, unknown
from ipusim.ops.optimizer import AdamMode, AdaptiveMode
from ipusim.optim.optimizer import Optimizer, Overrides, Setting
from ipusim.optim.rules import AdamRule, AdaptiveRule, Rule, SGDRule
from ipusim.optim.values import Hyper


class _TorchStyle(Optimizer):
    # PyTorch's keywords that choose a variant we lack, at the value that does not choose it.
    _UNSUPPORTED: ClassVar = {"amsgrad": False, "maximize": False, "lr_decay": 0, "differentiable": False}
    _HOST_HINTS: ClassVar = ("foreach", "fused", "capturable")  # they choose its kernel, not its result

    def __init__(
        self,
        rule: Rule,
        float_accumulators: bool | None,
        overrides: Overrides | None,
        others: Mapping[str, Any],
        **values: Any,
    ) -> None:
        self._keywords = list(values)
        for name, value in others.items():
            if name in self._HOST_HINTS:
                _switch(name, value or False)
            elif name not in self._UNSUPPORTED:
                raise unknown(f"{type(self).__name__} keyword", name, [*values, "overrides"])
            elif value != self._UNSUPPORTED[name]:
                raise Error(f"{type(self).__name__}({name}={value!r}) is not supported")
        automatic = float_accumulators is None
        accum_type = None if automatic else _sum_type(float_accumulators)
        super().__init__(rule, values, overrides or {}, accum_type=accum_type, widen_long_sums=automatic)

    def _canonical(self, given: Mapping[str, Any]) -> dict[str, Setting]:
        if not isinstance(given, Mapping):
            return super()._canonical(given)
        values = {}
        for name, value in given.items():
            if name not in self._keywords:
                raise unknown(f"{type(self).__name__} hyper-parameter", name, self._keywords)
            if name != "betas":
                values["alpha" if name == "rho" else name] = value
            elif isinstance(value, tuple | list) and len(value) == 2:
                values["beta1"], values["beta2"] = value
            else:
                raise Error(f"betas must be a pair, not {value!r}")
        return values


class SGD(_TorchStyle):
    """With `separate_accumulator=False` the velocity doubles as the gradient accumulator (PopART's SGD1).

    That saves memory, but every step is dampened, and a new momentum, decay or weight acts an update late.
    """

    def __init__(
        self,
        lr: Setting = 1e-3,
        momentum: Setting = 0,
        dampening: Setting = 0,
        weight_decay: Setting = 0,
        nesterov: bool = False,
        *,
        separate_accumulator: bool = True,
        float_accumulators: bool | None = None,
        overrides: Overrides | None = None,
        **others: Any,
    ) -> None:
        combined = not _switch("separate_accumulator", separate_accumulator)
        velocity_type = _sum_type(float_accumulators)
        rule = SGDRule(_switch("nesterov", nesterov), combined, velocity_type, pytorch=True)
        super().__init__(
            rule,
            float_accumulators,
            overrides,
            others,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
        )


class Adam(_TorchStyle):
    def __init__(
        self,
        lr: Setting = 1e-3,
        betas: tuple[Setting, Setting] = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        *,
        decoupled_weight_decay: bool = False,
        float_accumulators: bool | None = None,
        overrides: Overrides | None = None,
        **others: Any,
    ) -> None:
        rule = AdamRule(decoupled=_decoupled(decoupled_weight_decay))
        super().__init__(
            rule,
            float_accumulators,
            overrides,
            others,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
        )


class AdamW(_TorchStyle):
    def __init__(
        self,
        lr: Setting = 1e-3,
        betas: tuple[Setting, Setting] = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 1e-2,
        *,
        decoupled_weight_decay: bool = True,
        float_accumulators: bool | None = None,
        overrides: Overrides | None = None,
        **others: Any,
    ) -> None:
        rule = AdamRule(decoupled=_decoupled(decoupled_weight_decay))
        super().__init__(
            rule,
            float_accumulators,
            overrides,
            others,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
        )


class Lamb(_TorchStyle):
    """AdamW, with each weight's step scaled by min(|weight|, max_weight_norm) / |direction|."""

    def __init__(
        self,
        lr: Setting = 1e-3,
        betas: tuple[Setting, Setting] = (0.9, 0.999),
        eps: Setting = 1e-6,
        weight_decay: Setting = 0,
        *,
        max_weight_norm: Setting = 10,
        float_accumulators: bool | None = None,
        overrides: Overrides | None = None,
        **others: Any,
    ) -> None:
        values = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            AdamRule(AdamMode.LAMB),
            float_accumulators,
            overrides,
            others,
            **values,
            max_weight_norm=max_weight_norm,
        )


class RMSprop(_TorchStyle):
    """`tf_variant` follows TensorFlow: eps under the root, a state that starts at 1, lr before momentum."""

    def __init__(
        self,
        lr: Setting = 1e-2,
        alpha: Setting = 0.99,
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        momentum: Setting = 0,
        centered: bool = False,
        *,
        tf_variant: bool = False,
        decoupled_weight_decay: bool = False,
        float_accumulators: bool | None = None,
        overrides: Overrides | None = None,
        **others: Any,
    ) -> None:
        mode = AdaptiveMode.CENTERED_RMSPROP if _switch("centered", centered) else AdaptiveMode.RMSPROP
        values = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        rule = AdaptiveRule(
            mode,
            _decoupled(decoupled_weight_decay),
            _switch("tf_variant", tf_variant),
            accl3_type=_sum_type(float_accumulators),
            pytorch=True,
        )
        super().__init__(rule, float_accumulators, overrides, others, **values)


class Adagrad(_TorchStyle):
    def __init__(
        self,
        lr: Setting = 1e-2,
        *,
        weight_decay: Setting = 0,
        initial_accumulator_value: float = 0,
        eps: Setting = 1e-10,
        decoupled_weight_decay: bool = False,
        float_accumulators: bool | None = None,
        overrides: Overrides | None = None,
        **others: Any,
    ) -> None:
        if not (initial := Hyper.of("initial_accumulator_value", initial_accumulator_value)).const:
            raise Error("initial_accumulator_value is used once; give a number, not a Tunable")
        rule = AdaptiveRule(AdaptiveMode.ADAGRAD, _decoupled(decoupled_weight_decay), initial=initial.value)
        super().__init__(
            rule, float_accumulators, overrides, others, lr=lr, weight_decay=weight_decay, eps=eps
        )


class Adadelta(_TorchStyle):
    def __init__(
        self,
        lr: Setting = 1.0,
        rho: Setting = 0.9,
        eps: Setting = 1e-6,
        weight_decay: Setting = 0,
        *,
        decoupled_weight_decay: bool = False,
        float_accumulators: bool | None = None,
        overrides: Overrides | None = None,
        **others: Any,
    ) -> None:
        rule = AdaptiveRule(AdaptiveMode.ADADELTA, _decoupled(decoupled_weight_decay))
        super().__init__(
            rule, float_accumulators, overrides, others, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay
        )


def _switch(name: str, given: object) -> bool:
    if given not in (False, True):
        raise Error(f"{name} must be True or False, not {given!r}")
    return bool(given)


def _sum_type(in_float: object) -> DType | None:
    return FLOAT if in_float is None or _switch("float_accumulators", in_float) else None


def _decoupled(given: object) -> bool:
    return _switch("decoupled_weight_decay", given)


_BY_NAME = {each.__name__.lower(): each for each in (SGD, Adam, AdamW, Lamb, RMSprop, Adagrad, Adadelta)}


def by_name(name: str, lr: float | None = None) -> Optimizer:
    """The optimiser whose class has this name in lower case, at its defaults."""
    if name not in _BY_NAME:
        raise unknown("optimizer", name, _BY_NAME)
    return _BY_NAME[name]() if lr is None else _BY_NAME[name](lr)

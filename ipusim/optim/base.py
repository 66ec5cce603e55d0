"""The base of every optimiser, and the register of those that have a name."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, dataclass_transform

from ipusim.dtypes import BFLOAT16, FLOAT, HALF, DType
from ipusim.errors import Error, listed, unknown
from ipusim.ir import Value
from ipusim.ops.combos import ComboKind, Recipe
from ipusim.optim.batching import Batching, Handling
from ipusim.optim.step import Step
from ipusim.optim.values import Declaration, Tunable, retuned
from ipusim.passes.globs import matches

Overrides: TypeAlias = Mapping[str, Mapping[str, Any]]

_LONGEST_SUM = {HALF: 64, BFLOAT16: 1}  # terms that stochastic rounding adds up to within about 0.15%
# PyTorch's keywords that choose a variant we lack, at the value that does not choose it.
_UNSUPPORTED = {"amsgrad": False, "maximize": False, "lr_decay": 0, "differentiable": False}
_HOST_HINTS = ("foreach", "fused", "capturable")  # they choose PyTorch's kernel, not its result


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class _Keywords:
    """A subclass is a frozen dataclass, so its fields are both its keywords and the record of them."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)
        cls.__init__ = _with_pytorch_keywords(cls.__init__)  # type: ignore[method-assign]


def _with_pytorch_keywords(init: Callable[..., None]) -> Callable[..., None]:
    """So that a PyTorch optimiser's settings can be passed on, and a faulty call gets a clear error."""
    signature = inspect.signature(init)
    parameters = signature.parameters

    @functools.wraps(init)
    def checked(self: object, *arguments: Any, **keywords: Any) -> None:
        for name in [name for name in keywords if name not in parameters]:
            value = keywords.pop(name)
            if name in _HOST_HINTS:
                _switch(name, value or False)
            elif name not in _UNSUPPORTED:
                raise unknown(f"{type(self).__name__} keyword", name, list(parameters)[1:])
            elif value != _UNSUPPORTED[name]:
                raise Error(f"{type(self).__name__}({name}={value!r}) is not supported")
        try:
            signature.bind(self, *arguments, **keywords)
        except TypeError as error:
            raise Error(f"{type(self).__name__}: {error}") from None
        init(self, *arguments, **keywords)

    return init if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else checked


def _switch(name: str, given: object) -> bool:
    if given not in (False, True):
        raise Error(f"{name} must be True or False, not {given!r}")
    return bool(given)


class Optimizer(_Keywords):
    """A subclass declares its keywords as fields, with `hyper` for hyper-parameters, and defines `update`.

    Any other field is a switch that is fixed at compilation. `update` is traced once for each dtype and set
    of overrides.

    `overrides={glob: {keyword: value}}` gives some weights their own hyper-parameters; the last match wins.
    `float_accumulators` says whether the gradient accumulator and the velocity are float, or follow the
    weight. By default the velocity is float, and so is the accumulator of a long sum.
    """

    combo: ClassVar[ComboKind] = ComboKind.OTHER
    unscale_name: ClassVar[str] = "gradientScaling"  # of the scalar that removes a tunable loss scale

    _: KW_ONLY
    float_accumulators: bool | None = None
    overrides: Overrides = field(default_factory=dict)
    handling: Handling = field(default_factory=Handling)

    def update(self, step: Step) -> None:
        """Assign the new state and the new weight, in NumPy's notation. It is traced, not run."""
        raise Error("an optimiser must define update(self, step)")

    def check(self) -> None:
        """Refuse keywords that are each within bounds, but do not go together."""

    @property
    def family(self) -> str:
        """Optimisers of one family give their state the same meaning, so they share checkpoints."""
        return type(self).__name__

    def resumed(self, state: dict[str, Value], weight: Value) -> dict[str, Value]:
        """A weight's state, by name, from that which another member of the family has saved."""
        return state

    def __post_init__(self) -> None:
        declared = self._declarations()
        for each in fields(self):
            given = getattr(self, each.name)
            if each.name in declared:
                given = self._checked(each.name, given)
            elif isinstance(each.default, bool) or (each.name == "float_accumulators" and given is not None):
                given = _switch(each.name, given)
            elif isinstance(given, Tunable):
                raise Error(f"{each.name} is fixed when the model is compiled; give a number, not a Tunable")
            object.__setattr__(self, each.name, given)
        if not isinstance(self.handling, Handling):
            raise Error(f"handling must be an ipusim.optim.Handling, not {self.handling!r}")
        object.__setattr__(self, "overrides", self._checked_overrides(self.overrides))
        for values in ({}, *self.overrides.values()):
            self._with(**values).check()

    @property
    def name(self) -> str | None:
        """Its name in flags and plans, or None if its class is not registered."""
        name = type(self).__name__.lower()
        return name if _REGISTERED.get(name) is type(self) else None

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that differ from their defaults. Its class makes an equal optimiser from them."""
        ordered = sorted(fields(self), key=lambda each: each.kw_only is True)
        defaults = {
            x.name: x.default if x.default_factory is MISSING else x.default_factory() for x in ordered
        }
        return {name: x for name, default in defaults.items() if (x := getattr(self, name)) != default}

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._declarations()}

    @property
    def moments(self) -> int:
        """How many tensors of a weight's size it keeps as state."""
        return sum(not x.is_scalar for x in self.recipe(FLOAT, Batching()).states)

    @property
    def velocity_type(self) -> DType | None:
        """The dtype to give `Step.state` for state that sums gradients. None follows the weight."""
        return None if self.float_accumulators is False else FLOAT

    def accumulator_type(self, weight: DType, micro_batches: int) -> DType | None:
        """None follows the weight."""
        is_long = micro_batches > _LONGEST_SUM.get(weight, micro_batches)
        in_float = is_long if self.float_accumulators is None else self.float_accumulators
        return self.handling.accum_type or (FLOAT if in_float else None)

    def overrides_of(self, weight: str) -> tuple[str, ...]:
        return tuple(glob for glob, values in self.overrides.items() if values and matches(weight, glob))

    def overridden(self, globs: Collection[str]) -> Self:
        """As it is for a weight that these globs match."""
        result = self._with(**{name: x for glob in globs for name, x in self.overrides[glob].items()})
        result.check()
        return result

    def check_overrides(self, weights: Collection[str]) -> None:
        for glob in self.overrides:
            if not any(matches(name, glob) for name in weights):
                raise Error(f"the override {glob!r} matches no weight; the weights are {listed(weights)}")

    def changed(self, overrides: Overrides | None = None, **changes: Any) -> Self:
        """A copy with new values for some tunable hyper-parameters."""
        own = dict(self.overrides)
        for glob, values in _by_glob(overrides).items():
            if glob not in own:
                raise unknown("override", glob, own)
            own[glob] = self._retuned(own[glob], values)
        result = self._with(**self._retuned(self.hyperparameters, changes), overrides=own)
        result.__post_init__()
        return result

    def recipe(self, dtype: DType, batching: Batching) -> Recipe:
        """Trace `update` for a weight of this dtype."""
        declared = self._declarations()
        parts = {name: each.parts(name, getattr(self, name)) for name, each in declared.items()}
        hypers = {name: x for each in parts.values() for name, _, x in each}
        summed = self.accumulator_type(dtype, batching.accumulation) if batching.accumulates else None
        step = Step(self.combo, hypers, batching, dtype, summed or dtype, self.unscale_name)
        scalars = {name: [step.scalar(scalar, x) for _, scalar, x in each] for name, each in parts.items()}
        try:
            self._with(**{name: declared[name].joined(each) for name, each in scalars.items()}).update(step)
            return step.recipe()
        except Error as error:
            raise Error(f"{type(self).__name__}.update: {error}") from error

    @classmethod
    def _declarations(cls) -> dict[str, Declaration]:
        return {each.name: each.metadata[Declaration] for each in fields(cls) if Declaration in each.metadata}

    def _declaration(self, name: str) -> Declaration:
        if name not in (declared := self._declarations()):
            raise unknown(f"{type(self).__name__} hyper-parameter", name, declared)
        return declared[name]

    def _with(self, **values: Any) -> Self:
        """A copy that is not checked."""
        result = copy.copy(self)
        vars(result).update(values)
        return result

    def _checked(self, name: str, given: object) -> Any:
        declared = self._declaration(name)
        return declared.joined([x.setting for _, _, x in declared.parts(name, given)])

    def _checked_overrides(self, given: Overrides | None) -> Overrides:
        return {
            glob: {name: self._checked(name, x) for name, x in values.items()}
            for glob, values in _by_glob(given).items()
        }

    def _retuned(self, old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        new = dict(old)
        for name, given in changes.items():
            if not self._declaration(name).is_pair:
                new[name] = retuned(name, old.get(name), given)
            elif isinstance(given, tuple | list) and len(given) == 2:
                new[name] = tuple(map(functools.partial(retuned, name), old.get(name, (None, None)), given))
            else:
                raise Error(f"{name} must be a pair, not {given!r}")
        return new


def _by_glob(given: Overrides | None) -> Overrides:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(glob, str) for glob in given):
        raise Error(f"overrides is a dict by glob, such as {{'*.bias': {{'lr': 0.1}}}}, not {given!r}")
    for values in given.values():
        if not isinstance(values, Mapping):
            raise Error(f"hyper-parameters are given as a dict, such as {{'lr': 0.1}}, not as {values!r}")
    return given


OptimizerT = TypeVar("OptimizerT", bound=Optimizer)
_REGISTERED: dict[str, type[Optimizer]] = {}


def optimizer(cls: type[OptimizerT]) -> type[OptimizerT]:
    """Register an optimiser under its class's name in lower case, for flags, plans and sweeps."""
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise Error(f"@optimizer goes on a subclass of Optimizer, not on {cls!r}")
    name = cls.__name__.lower()
    if name in _REGISTERED and _REGISTERED[name].__module__.startswith(f"{__package__}."):
        raise Error(f"ipusim has an optimiser named {name!r}; give your class another name")
    _REGISTERED[name] = cls
    return cls


def registered() -> dict[str, type[Optimizer]]:
    return dict(_REGISTERED)


def by_name(name: str, lr: float | None = None) -> Optimizer:
    """The registered optimiser of this name, at its defaults."""
    if name not in _REGISTERED:
        raise unknown("optimizer", name, _REGISTERED)
    keywords: dict[str, Any] = {} if lr is None else {"lr": lr}
    return _REGISTERED[name](**keywords)

"""The full description of an optimiser. Front ends are thin layers over it."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from ipusim.dtypes import BFLOAT16, FLOAT, HALF, DType
from ipusim.errors import Error, listed, unknown
from ipusim.optim.rules import Averaging, Rule
from ipusim.optim.values import Hyper, Tunable
from ipusim.passes.globs import matches
from ipusim.passes.training.clipping import ClipGroup

Setting: TypeAlias = float | Tunable
Overrides: TypeAlias = Mapping[str, Mapping[str, Any]]

_LONGEST_SUM = {HALF: 64, BFLOAT16: 1}  # terms that stochastic rounding adds up to within about 0.15%


@dataclass
class Optimizer:
    """An update rule, its hyper-parameters, and how gradients reach it."""

    rule: Rule
    values: Mapping[str, Setting] = field(default_factory=dict)  # the rule has defaults for the rest
    overrides: Overrides = field(default_factory=dict)  # by a glob of weight names; the last match wins
    averaging: Averaging = Averaging.POST
    accum_type: DType | None = None  # None follows the weight
    clip_groups: Sequence[ClipGroup] = ()
    delay_updates: bool = True  # until the backward pass has nothing else to do
    accumulate_early: bool = True  # in spite of that, so that gradients are not kept
    always_accumulate: bool = False  # even a single micro-batch
    widen_long_sums: bool = False  # accumulate in float what is too long a sum for the weight's dtype

    def __post_init__(self) -> None:
        self.values = {**self.rule.defaults, **self._canonical(self.values)}
        self.overrides = self._canonical_overrides(self.overrides)
        for values in ({}, *self.overrides.values()):
            self._checked({**self.values, **values})

    def hypers(self, weight: str) -> tuple[dict[str, Hyper], bool]:
        """A weight's hyper-parameters, and whether any is specific to it."""
        own: dict[str, Setting] = {}
        for glob, values in self.overrides.items():
            own |= values if matches(weight, glob) else {}
        return self._checked({**self.values, **own}), bool(own)

    def accumulator_type(self, weight: DType, micro_batches: int) -> DType | None:
        is_long = self.widen_long_sums and micro_batches > _LONGEST_SUM.get(weight, micro_batches)
        return self.accum_type or (FLOAT if is_long else None)

    def check_overrides(self, weights: Collection[str]) -> None:
        for glob in self.overrides:
            if not any(matches(name, glob) for name in weights):
                raise Error(f"the override {glob!r} matches no weight; the weights are {listed(weights)}")

    def changed(self, overrides: Overrides | None = None, **changes: Any) -> Self:
        """A copy with new values for some tunable hyper-parameters."""
        result = copy.copy(self)
        result.values = _retuned(self.values, self._canonical(changes))
        result.overrides = dict(self.overrides)
        for glob, values in self._canonical_overrides(overrides or {}).items():
            if glob not in self.overrides:
                raise unknown("override", glob, self.overrides)
            result.overrides[glob] = _retuned(self.overrides[glob], values)
        for values in ({}, *result.overrides.values()):
            self._checked({**result.values, **values})
        return result

    def _canonical_overrides(self, given: Overrides) -> Overrides:
        if not isinstance(given, Mapping) or not all(isinstance(glob, str) for glob in given):
            raise Error(f"overrides is a dict by glob, such as {{'*.bias': {{'lr': 0.1}}}}, not {given!r}")
        return {glob: self._canonical(values) for glob, values in given.items()}

    def _canonical(self, given: Mapping[str, Any]) -> dict[str, Setting]:
        """Under the rule's own names."""
        if not isinstance(given, Mapping):
            raise Error(f"hyper-parameters are given as a dict, such as {{'lr': 0.1}}, not as {given!r}")
        for name in given:
            if name not in self.rule.defaults:
                raise unknown("hyper-parameter", name, self.rule.defaults)
        return dict(given)

    def _checked(self, values: Mapping[str, Setting]) -> dict[str, Hyper]:
        hypers = {name: Hyper.of(name, value) for name, value in values.items()}
        self.rule.check(hypers)
        return hypers


def retuned(name: str, old: Setting | None, new: Setting) -> Setting:
    """A const value may only be given again as it is."""
    value = Hyper.of(name, new).value
    if isinstance(old, Tunable):
        return Tunable(value)
    if old != value:
        raise Error(
            f"{name} is baked into the program; compile with {name}=ipusim.optim.Tunable(...) to change it"
        )
    return value


def _retuned(old: Mapping[str, Setting], changes: Mapping[str, Setting]) -> dict[str, Setting]:
    return {**old, **{name: retuned(name, old.get(name), new) for name, new in changes.items()}}

"""What a row describes, and what running that gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ipusim.bench.operands import check_sizes, dtype_of
from ipusim.dtypes import F143, DType
from ipusim.errors import Error
from ipusim.profile import Profile
from ipusim.target import Target
from ipusim.tile import Graph

T = TypeVar("T")
_KINDS: dict[type, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "an object",
}

MOST_LAYERS = 1000  # so that a slip in a row cannot build a model for hours
NOT_AS_MEASURED = ("AttentionInPieces",)
"""The passes that the measured programs had no counterpart of."""


@dataclass(frozen=True)
class Workload:
    """A row's JSON. Each way of reading a key refuses what is absent or of another type."""

    target: Target
    keys: Mapping[str, Any]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.keys.get(key, default)
        if value is None:
            raise Error(f"the workload gives no {key!r}")
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)  # JSON has one kind of number
        if not isinstance(value, int | float if kind is float else kind):
            raise Error(f"the workload's {key!r} is {value!r}, and must be {_KINDS[kind]}")
        return value  # type: ignore[return-value]

    def spelling(self, *keys: str) -> str:
        """The first of these names for one thing that the workload uses."""
        return next((key for key in keys if key in self.keys), keys[0])

    def count(self, key: str, default: int | None = None) -> int:
        check_sizes(**{key: (value := self.get(key, int, default))})
        return value

    def counts(self, key: str, default: list[int] | None = None, least: int = 1) -> tuple[int, ...]:
        for value in (values := self.get(key, list, default)):
            check_sizes(least, **{key: value})
        return tuple(values)

    def dtype(self, key: str = "dtype", default: str | None = None) -> DType:
        name = self.get(key, str, default)
        return F143 if name == "quarter" else dtype_of(name)


@dataclass(frozen=True)
class Outcome:
    profile: Profile
    cycles: float
    """Of what the source timed."""
    amounts: dict[str, float] = field(default_factory=dict)
    """The FLOP, bytes or samples that it counts in that time."""
    readings: dict[str, float] = field(default_factory=dict)
    """By metric, other figures in cycles or bytes."""


def outcome_of(g: Graph, **amounts: float) -> Outcome:
    g.complete_mappings()
    profile = Profile.of(g)
    return Outcome(profile, profile.cycles.total, amounts)

"""Hyper-parameters: how a user gives one, how an optimiser declares one, and the host's arithmetic."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ipusim.errors import Error

_LARGEST = float(np.finfo(np.float32).max)  # the device holds scalars in float


@dataclass(frozen=True)
class Tunable:
    """A hyper-parameter that `set_hyperparameters` may change between runs. A bare number is baked in."""

    value: float


Setting: TypeAlias = float | Tunable

Number: TypeAlias = Any
"""The type of a hyper-parameter's field: a `Setting`, and inside `update` a number or a traced scalar."""


@dataclass(frozen=True)
class Hyper:
    """A number that knows if it is const. What is computed from it is const only if every part is."""

    value: float
    const: bool = True
    power: int = 0  # of a loss scale that only the device knows, and that `value` leaves out

    @staticmethod
    def of(name: str, given: object) -> Hyper:
        number: Any = given.value if isinstance(given, Tunable) else given
        if getattr(number, "shape", None) == ():  # of NumPy or PyTorch
            number = number.item()
        if isinstance(number, bool) or not isinstance(number, Real) or not abs(float(number)) <= _LARGEST:
            raise Error(f"{name} must be a finite number or a Tunable one, not {given!r}")
        return Hyper(float(number), const=not isinstance(given, Tunable))

    @property
    def setting(self) -> Setting:
        return self.value if self.const else Tunable(self.value)

    def __mul__(self, other: Hyper | float) -> Hyper:
        other = _hyper(other)
        return Hyper(self.value * other.value, self.const and other.const, self.power + other.power)

    def __truediv__(self, other: Hyper | float) -> Hyper:
        other = _hyper(other)
        return Hyper(self.value / other.value, self.const and other.const, self.power - other.power)

    def __rsub__(self, other: float) -> Hyper:
        return Hyper(other - self.value, self.const)


ONE = Hyper(1.0)


def _hyper(x: Hyper | float) -> Hyper:
    return x if isinstance(x, Hyper) else Hyper(x)


class Bounds(Enum):
    NON_NEGATIVE = "at least 0"
    POSITIVE = "positive"
    RATE = "positive, or a Tunable 0"  # a schedule may start or end there
    UP_TO_ONE = "from 0 to 1"
    BELOW_ONE = "at least 0 and below 1"

    def check(self, name: str, x: Hyper) -> None:
        bounds = self if self is not Bounds.RATE else Bounds.POSITIVE if x.const else Bounds.NON_NEGATIVE
        holds = {Bounds.POSITIVE: x.value > 0, Bounds.UP_TO_ONE: x.value <= 1, Bounds.BELOW_ONE: x.value < 1}
        if x.value < 0 or not holds.get(bounds, True):
            raise Error(f"{name} must be {bounds.value}, not {x.value:g}")


class Declaration(NamedTuple):
    """What `hyper` records of a field."""

    bounds: Bounds
    scalar: str
    is_pair: bool

    def parts(self, keyword: str, given: object) -> list[tuple[str, str, Hyper]]:
        """The name, the scalar's name and the checked value of each. Those of `betas` are beta1 and beta2."""
        if not self.is_pair:
            named = [(keyword, self.scalar or keyword, given)]
        elif isinstance(given, tuple | list) and len(given) == 2:
            stem = keyword.removesuffix("s")
            named = [(f"{stem}{i}", f"{self.scalar or stem}{i}", x) for i, x in enumerate(given, 1)]
        else:
            raise Error(f"{keyword} must be a pair, not {given!r}")
        parts = [(name, scalar, Hyper.of(name, x)) for name, scalar, x in named]
        for name, _, x in parts:
            self.bounds.check(name, x)
        return parts

    def joined(self, parts: list[Any]) -> Any:
        return tuple(parts) if self.is_pair else parts[0]


def hyper(
    default: float | tuple[float, float], bounds: Bounds = Bounds.NON_NEGATIVE, scalar: str = ""
) -> Any:
    """Declare a field that may be `Tunable`, and that `overrides` may set for some weights.

    `scalar` starts the name of its tensor on the device, in place of the field's name.
    """
    return field(
        default=default, metadata={Declaration: Declaration(bounds, scalar, isinstance(default, tuple))}
    )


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

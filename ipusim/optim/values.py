"""Hyper-parameters, and the scalars that are computed from them."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ipusim.errors import Error

_LARGEST = float(np.finfo(np.float32).max)  # the device holds scalars in float


@dataclass(frozen=True)
class Tunable:
    """A hyper-parameter that `set_hyperparameters` may change between runs. A bare number is baked in."""

    value: float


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

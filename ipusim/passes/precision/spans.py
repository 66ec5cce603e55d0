"""The range that a value would have if the model's activations were about 1. An estimate, not a bound."""

from __future__ import annotations

import math
from typing import NamedTuple

from ipusim.dtypes import LARGEST_HALF, SMALLEST_NORMAL_HALF

_ORDINARY = 2.0**-10, 2.0**8  # the sizes that leave real activations room on both sides
_LARGEST_EXPONENT = 700.0  # of which a double holds the exponential

# The functions that leave a tiny operand as it is.
_IDENTITY_NEAR_ZERO = {"tanh", "erf", "sin", "tan", "arcsin", "arctan", "arcsinh", "arctanh", "log1p"}
_EXPONENTS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}


class Span(NamedTuple):
    low: float = -1.0
    high: float = 1.0

    @staticmethod
    def around(size: float) -> Span:
        return Span(-size, size)

    @staticmethod
    def hull(*spans: Span) -> Span:
        return Span(min(x.low for x in spans), max(x.high for x in spans))

    @property
    def size(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def is_large(self) -> bool:
        return self.size > _ORDINARY[1]

    @property
    def is_small(self) -> bool:
        return 0 < self.size < _ORDINARY[0]

    @property
    def is_ordinary(self) -> bool:
        return not (self.is_large or self.is_small)

    @property
    def underflows(self) -> bool:
        """Whether half would keep fewer than eight bits of it."""
        return 0 < self.size < SMALLEST_NORMAL_HALF / 4

    def signs(self) -> Span:
        """An activation of the same signs."""
        return Span(-1.0 if self.low < 0 else 0.0, 1.0 if self.high > 0 else 0.0)

    def negated(self) -> Span:
        return Span(-self.high, -self.low)

    def plus(self, other: Span) -> Span:
        """Only an offset that no activation could outweigh settles the sign, or cancels another."""
        total = Span(self.low + other.low, self.high + other.high)
        small, large = sorted((self.size, other.size))
        if LARGEST_HALF < large < math.inf and total.size < large / 4:
            return Span.around(max(total.size, 1))
        return total if small <= _ORDINARY[1] and large > LARGEST_HALF else Span.hull(self, other)

    def times(self, other: Span) -> Span:
        corners = [a * b if a and b else 0.0 for a in self for b in other]
        return Span(min(corners), max(corners))

    def power(self, exponent: float) -> Span:
        size = _exp(exponent * math.log(self.size)) if self.size and exponent else float(exponent <= 0)
        return Span(-size if self.low < 0 and exponent % 2 == 1 else 0.0, size)

    def largest(self) -> Span:
        """Of the largest of many elements, which a mask's are not."""
        return Span(max(self.low, -max(abs(self.high), 1)), self.high)


def exponent_of(primitive: str) -> float | None:
    return _EXPONENTS.get(primitive)


def function_span(primitive: str, x: Span) -> Span:
    """Of a function of one operand that is not a power."""
    match primitive:
        case "negative":
            return x.negated()
        case "absolute":
            return Span(0.0, x.size)
        case "relu" | "gelu" | "gelu_tanh":
            return Span(0.0, max(x.high, 0.0))
        case "floor" | "ceil" | "rint" | "trunc" if x.is_large:
            return x
        case "exp":
            return Span(_exp(x.low), _exp(x.high))
        case "expm1" | "sinh" | "cosh" if x.is_large:
            return Span.around(_exp(x.high if primitive == "expm1" else x.size))
    return x if x.is_small and primitive in (*_IDENTITY_NEAR_ZERO, "expm1", "sinh") else Span()


def _exp(x: float) -> float:
    return math.exp(min(x, _LARGEST_EXPONENT))

"""How a kernel rounds, and where its block lies in the whole array."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

from ipusim.errors import unknown

Overflow: TypeAlias = Literal["nan", "saturate", "inf"]

Launch: TypeAlias = Callable[[int], None]
"""A kernel bound to its buffers. The argument is a 64-bit seed, which only stochastic rounding uses."""


@dataclass(frozen=True)
class Numerics:
    """What happens to a half or FP8 result. Under `nan` and `saturate` it is never infinite."""

    overflow: Overflow = "inf"
    stochastic: bool = False

    def __post_init__(self) -> None:
        if self.overflow not in OVERFLOWS:
            raise unknown("overflow mode", self.overflow, OVERFLOWS)


OVERFLOWS: tuple[Overflow, ...] = get_args(Overflow)


class Position(NamedTuple):
    """The logical index of `out[i]` is `offset + i . strides`. Random bits are keyed on it."""

    offset: int
    strides: tuple[int, ...]

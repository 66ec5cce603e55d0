"""The chip, sizes, dtypes and contents of a benchmark's operands."""

import math
import os
import zlib
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import F143, F152, FLOAT, HALF, Array, DType, is_float
from ipusim.errors import Error, unknown
from ipusim.target import Target
from ipusim.tile import Graph, Tensor
from ipusim.tile.tensor import Variable

Chip: TypeAlias = str | os.PathLike[str] | Target
Draw: TypeAlias = Callable[[np.random.Generator, DType, Sequence[int]], Array]
_MOST_ELEMENTS = 2**36  # of one tensor
# Positive, so that roots and logarithms are defined; small, so that sums fit half.
LOWEST, HIGHEST = 0.0625, 0.3125
DTYPES: dict[str, DType] = {
    "float": FLOAT,
    "half": HALF,
    "fp8": F143,
    "f143": F143,
    "f152": F152,
    **{name: np.dtype(name) for name in ("float32", "float16", "int32", "uint32", "int8", "uint8")},
}


def dtype_of(dtype: DTypeLike) -> DType:
    """By name, "float" is the IPU's 32 bits, and not NumPy's 64."""
    found = DTYPES.get(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    if found is None or found not in DTYPES.values():
        raise unknown("dtype", dtype, DTYPES)
    return found


def check_sizes(least: int = 1, /, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or not least <= int(size) <= _MOST_ELEMENTS:
            raise Error(f"{name} must be a whole number from {least} to 2**36, not {size!r}")


def check_elements(name: str, shape: Sequence[int]) -> None:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise Error(f"{name} would have the shape {list(shape)}, beyond the limit of 2**36 elements")


def check_supported(target: Target, dtype: DType) -> None:
    if dtype in (F143, F152) and not target.amp_units_fp8:
        raise Error(f"{target.name} has no FP8 arithmetic; c600 has")


def small_positive(random: np.random.Generator, dtype: DType, shape: Sequence[int]) -> Array:
    if is_float(dtype):
        return LOWEST + random.random(shape, np.float32) * (HIGHEST - LOWEST)
    return random.integers(1, 8, shape)


def operand(g: Graph, name: str, dtype: DType, shape: Sequence[int], draw: Draw = small_positive) -> Tensor:
    """On the chip already, and laid out by the kernel that reads it. Only a check draws its contents."""
    check_elements(name, shape)
    check_supported(g.target, dtype)
    seed = zlib.crc32(name.encode())
    return g.variable(
        dtype, shape, name, initial=lambda: draw(np.random.default_rng(seed), dtype, shape).astype(dtype)
    )


def contents(x: Tensor) -> Array:
    """What an operand starts with, in a type in which NumPy computes well."""
    assert isinstance(x.source, Variable) and x.source.initial
    array = x.source.initial()
    return array.astype(np.float64) if is_float(x.dtype) else array

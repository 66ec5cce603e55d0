"""The kernels as plain functions of arrays. Unless told otherwise, they overflow as NumPy does.

They take half, float, double, bfloat16, the IPU's two FP8 formats (`ml_dtypes.float8_e4m3fnuz` and
`float8_e5m2fnuz`), ONNX's `float8_e4m3fn`, `float8_e5m2` and `float4_e2m1fn`, integers of 2 to 64 bits and
bool, with any strides and alignment. Inputs may overlap the output, and behave as if they were read first.
An output that is read-only or may overlap itself is refused before anything is written. The GIL is released.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import F143, F152, Array, DType, describe, wide_dtype
from ipusim.errors import Error, unknown
from ipusim.kernels import _native, expr
from ipusim.kernels.elementwise import Scale, bind_map, bind_program, bind_scaled_add
from ipusim.kernels.expr import Expr
from ipusim.kernels.numerics import Numerics, Overflow
from ipusim.kernels.program import NARROW_FLOATS, compile_program, lane
from ipusim.kernels.threads import configure
from ipusim.kernels.trace import trace

Rounding: TypeAlias = Literal["nearest", "stochastic"]

_AS_NUMPY = Numerics()
_INTEGERS = (int, np.integer)
_FP8 = (F143, F152)
_FP8_SCALES = range(-32, 32)


def scaled_add_to(x: Array, y: Array, b: Scale, a: Scale = 1.0) -> None:
    """`x <- a*x + b*y`, with one rounding to x's dtype. A scale is a number or an array of one element.

    It computes in float, or in double if either array is double. Integer arrays take integer scales, and
    wrap. If both arrays are half, and rounding to half changes each scale by less than a millionth, the
    rounded scales are used, as on the IPU.
    """
    _check_arrays(x, y)
    if x.shape != y.shape:
        raise Error(
            f"cannot add {describe(y.dtype, y.shape)} to {describe(x.dtype, x.shape)}: the shapes differ"
        )
    configure()
    bind_scaled_add(x, y, a, b, _AS_NUMPY)(0)


def map_in_place(function: Callable[..., Any], *arrays: Array) -> None:
    """`arrays[0] <- function(*arrays)` for each element, in one pass. The others broadcast to the first.

    The function is traced on each call, so it sees the current values of its closure. It may use:

    - arithmetic, comparisons and bitwise operators, with `/` only on floats;
    - NumPy's `where`, `clip`, `astype`, `maximum`, `minimum`, `abs`, `sign`, `square`, `sqrt`, `reciprocal`,
      `fmod`, `exp`, `expm1`, `log`, `log1p`, `floor`, `ceil`, `rint`, `trunc`, `isnan` and `isinf`, its
      logical ufuncs, and its trigonometric and hyperbolic functions with their inverses;
    - `erf`, `sigmoid`, `rsqrt` and `gelu` from `ipusim.kernels`.

    As in PopLibs, nothing is promoted: two operands must have one dtype, a number takes the dtype of the
    other operand, and every operation rounds to its dtype. Integers wrap, and dividing one by zero gives 0.
    """
    if not arrays:
        raise Error("map_in_place needs an array to write")
    _check_arrays(*arrays)
    configure()
    bind_map(trace(function, [x.dtype for x in arrays]), arrays[0], arrays, _AS_NUMPY)(0)


def cast(
    x: Array,
    dtype: DTypeLike,
    out: Array | None = None,
    *,
    overflow: Overflow = "inf",
    rounding: Rounding = "nearest",
    seed: int = 0,
    scale: int = 0,
) -> Array:
    """`x` as `dtype`, in `out` or a new array. An FP8 byte stands for its value times 2**scale.

    Narrowing rounds once, to nearest with ties to even. A float becomes an integer by truncating, saturating
    at 64 bits and then wrapping, and NaN becomes 0. Float and bfloat16 always overflow to infinity.

        overflow    half, out of range or infinite    FP8, out of range    FP8, from infinity
        inf         infinity                          NaN                  NaN
        nan         NaN                               NaN                  NaN
        saturate    ±65504                            ±240 or ±57344       NaN

    Stochastic rounding takes the upper neighbour with probability `(x - low) / (high - low)`. The random bits
    are a hash of the seed and the element's row-major index, so use a new seed for each step. They are not
    the IPU's own bit stream.
    """
    _check_arrays(x)
    try:
        target: DType = np.dtype(dtype)
    except TypeError as error:
        raise Error(f"cannot cast to {dtype!r}, which is not a dtype") from error
    if not isinstance(seed, _INTEGERS) or not isinstance(scale, _INTEGERS):
        raise Error(f"the seed and the scale must be integers, not {seed!r} and {scale!r}")
    program = _conversion(x.dtype, target, overflow, rounding, int(scale))
    if out is None:
        out = np.empty_like(x, target, subok=False)
    _check_arrays(out)
    if out.dtype != target or out.shape != x.shape:
        raise Error(f"out is {describe(out.dtype, out.shape)}, not {describe(target, x.shape)}")
    configure()
    bind_program(program, out, [x], None)(int(seed))
    return out


@lru_cache(maxsize=256)
def _conversion(
    source: DType, target: DType, overflow: Overflow, rounding: Rounding, scale: int
) -> _native.Program:
    lane(target)
    if rounding not in get_args(Rounding):
        raise unknown("rounding", rounding, get_args(Rounding))
    if rounding == "stochastic" and target not in NARROW_FLOATS:
        raise Error(f"stochastic rounding is for half, bfloat16 and FP8 results, not {target}")
    node = scaled_cast(expr.placeholder(0, source), target, scale)
    return compile_program(node, Numerics(overflow, rounding == "stochastic"), (True,))


def scaled_cast(x: Expr, dtype: DType, scale: int) -> Expr:
    """A cast to or from FP8 whose bytes stand for their value times 2**scale."""
    if scale == 0:
        return expr.cast(x, dtype)
    if (x.dtype in _FP8) == (dtype in _FP8):
        raise Error(f"a scale applies between FP8 and another dtype, not from {x.dtype} to {dtype}")
    if scale not in _FP8_SCALES:
        raise Error(
            f"an FP8 scale is a whole number from {_FP8_SCALES[0]} to {_FP8_SCALES[-1]}, not {scale!r}"
        )
    x = expr.cast(x, wide_dtype(x.dtype))
    scaled = expr.apply("multiply", x, 2.0 ** (-scale if dtype in _FP8 else scale))
    if dtype in _FP8 and scale < 0:
        # Only an infinite input is exempt from saturation, so a finite one must stay finite.
        scaled = expr.where(expr.apply("isinf", scaled), x, scaled)
    return expr.cast(scaled, dtype)


def _check_arrays(*arrays: Array) -> None:
    for x in arrays:
        if not isinstance(x, np.ndarray):
            raise Error(f"the kernels take NumPy arrays, not a {type(x).__name__}")
        lane(x.dtype)

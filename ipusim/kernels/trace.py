"""Turn a Python function written with NumPy's operators and ufuncs into an expression."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from ipusim.dtypes import BOOL, DType, is_float
from ipusim.errors import Error
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr

_LOGICAL = {
    "logical_and": "bitwise_and",
    "logical_or": "bitwise_or",
    "logical_xor": "bitwise_xor",
    "logical_not": "invert",
}
_SYNONYMS = {"expit": "sigmoid", "fabs": "absolute"}

# map_in_place traces on every call, and nearly always meets the same nodes.
_apply = lru_cache(maxsize=1024)(expr.apply)


class Traced(NDArrayOperatorsMixin):
    """Stands for one element of an array while a function is traced."""

    __slots__ = ("expr",)

    def __init__(self, node: Expr) -> None:
        self.expr = node

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def astype(self, dtype: DTypeLike) -> Traced:
        return Traced(expr.cast(self.expr, np.dtype(dtype)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Traced:
        options.pop("out", None)  # `x += y` passes out=x, and rebinds x to the result
        if method != "__call__" or options:
            raise Error(f"only a plain call of {ufunc.__name__} is element-wise")
        name = _SYNONYMS.get(ufunc.__name__, ufunc.__name__)
        if name in _LOGICAL:
            truths = [x.astype(BOOL) if isinstance(x, Traced) else bool(x) for x in inputs]
            return call(_LOGICAL[name], *truths)
        if name == "divide" and not is_float(self.dtype):
            raise Error(f"/ on {self.dtype} would promote; use // or astype")
        return self if name == "positive" else call(name, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Traced:
        if function is np.where and len(args) == 3 and isinstance(args[0], Traced):
            return Traced(expr.where(args[0].expr, _operand(args[1]), _operand(args[2])))
        if function is np.clip and len(args) == 3 and not kwargs:
            x, low, high = args
            x = x if low is None else np.maximum(x, low)
            return call("minimum", x, high) if high is not None else Traced(x.expr)
        raise Error(f"np.{function.__name__} cannot be traced here; use operators, ufuncs, where and clip")

    def __bool__(self) -> NoReturn:
        raise Error("a traced function cannot branch on an element; use np.where")


def call(name: str, *operands: Traced | float) -> Traced:
    """A primitive by name, for those that NumPy lacks."""
    args = [_operand(x) for x in operands]
    return Traced(expr.apply(name, *args) if 0 in args else _apply(name, *args))  # a cache takes -0.0 for 0.0


def key_ahead(key: Traced, count: Traced) -> Traced:
    """The random key that draws at each index what `key` draws `count` elements further on.

    The kernel adds a multiple of the index to a hash of the key, and that hash can be undone.
    """
    golden, first, second = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35  # as in csrc/isa/{simd,random}.hpp
    x: Any = key + 1
    x = (x ^ x >> 16) * first
    x = (x ^ x >> 13) * second
    x = (x ^ x >> 16) + count * golden
    x = (x ^ x >> 16) * pow(second, -1, 2**32)
    x = (x ^ x >> 13 ^ x >> 26) * pow(first, -1, 2**32)
    result: Traced = (x ^ x >> 16) - 1
    return result


def trace(function: Callable[..., Any], dtypes: Sequence[DType]) -> Expr:
    result = _operand(function(*(Traced(expr.placeholder(i, dtype)) for i, dtype in enumerate(dtypes))))
    return result if isinstance(result, Expr) else expr.literal(result, dtypes[0])


def _operand(x: Any) -> Expr | float:
    if isinstance(x, Traced):
        return x.expr
    if type(x) is float:
        return x
    if isinstance(x, np.generic | np.ndarray) and x.ndim == 0:
        x = x.item()
    if not isinstance(x, int | float):
        raise Error(f"a traced function can use its arguments and numbers, not a {type(x).__name__}")
    return x


def erf(x: Traced) -> Traced:
    return _beyond_numpy("erf", x)


def sigmoid(x: Traced) -> Traced:
    return _beyond_numpy("sigmoid", x)


def rsqrt(x: Traced) -> Traced:
    return _beyond_numpy("rsqrt", x)


def gelu(x: Traced) -> Traced:
    """The exact form, x times the normal distribution function of x."""
    return _beyond_numpy("gelu", x)


def _beyond_numpy(name: str, x: Traced) -> Traced:
    if isinstance(x, np.ndarray) and x.ndim:
        raise Error(f"{name} is for a function that is traced, as by map_in_place; NumPy cannot evaluate it")
    return call(name, x)

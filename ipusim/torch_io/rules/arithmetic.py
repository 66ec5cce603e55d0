"""Element-wise operators.

The translation to ONNX rounds Python's numbers to float, divides integers in float, and spells out functions
that we have as primitives, at the cost of their precision or their slope.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipusim import ops
from ipusim.dtypes import BOOL, FLOAT, HALF, is_float
from ipusim.ir import Op, Value
from ipusim.onnx_io.converters.arithmetic import binary, unary
from ipusim.ops.rules import normal_range
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, translates
from ipusim.torch_io.rules.operands import Operand, as_value, common_dtype, with_slope

# Python's own operators are those between numbers that `item()` gave.
_UNARY: dict[Op | str, tuple[Any, ...]] = {
    "expm1": (aten.expm1,),
    "log1p": (aten.log1p,),
    ops.Neg(): (aten.neg, operator.neg),
    ops.Abs(): (operator.abs,),
    ops.Identity(): (operator.pos, torch.sym_float, torch.sym_int),
    "invert": (torch.sym_not,),
    "sqrt": (torch._sym_sqrt,),  # type: ignore[attr-defined]
}
_ROUNDINGS = {
    "floor": (aten.floor, math.floor),
    "ceil": (aten.ceil, math.ceil),
    "trunc": (aten.trunc, math.trunc),
    "rint": (aten.round.default, round),
}
_BINARY: dict[Op | str, tuple[Any, ...]] = {
    ops.Pow(): (aten.pow, operator.pow),
    "remainder": (aten.remainder, operator.mod),
    "fmod": (aten.fmod,),
    "floor_divide": (aten.floor_divide, operator.floordiv),
    "arctan2": (aten.atan2,),
    ops.Max(shares_ties=True): (aten.maximum, torch.sym_max),
    ops.Min(shares_ties=True): (aten.minimum, torch.sym_min),
    "bitwise_and": (aten.bitwise_and, aten.logical_and, operator.and_),
    "bitwise_or": (aten.bitwise_or, aten.logical_or, operator.or_),
    "bitwise_xor": (aten.bitwise_xor, aten.logical_xor, operator.xor),
    "left_shift": (aten.bitwise_left_shift, aten.__lshift__, operator.lshift),
    "right_shift": (aten.bitwise_right_shift, aten.__rshift__, operator.rshift),
}
_COMPARISONS: dict[Op | str, tuple[Any, ...]] = {
    ops.Equal(): (aten.eq, operator.eq),
    "not_equal": (aten.ne, operator.ne),
    ops.Less(): (aten.lt, operator.lt),
    "less_equal": (aten.le, operator.le),
    ops.Greater(): (aten.gt, operator.gt),
    "greater_equal": (aten.ge, operator.ge),
}


def _unary(meaning: Op | str, b: TorchBuilder, x: Value) -> Value:
    return unary(meaning, b, as_value(b, x))


def _rounded(primitive: str, b: TorchBuilder, x: Value) -> Value:
    return b.apply(primitive, x) if is_float(x.dtype) else x


def _binary(meaning: Op | str, b: TorchBuilder, x: Operand, y: Operand) -> Value:
    return binary(meaning, b, as_value(b, x), as_value(b, y))


def _compared(meaning: Op | str, b: TorchBuilder, x: Operand, y: Operand) -> Value:
    dtype = common_dtype(x, y)
    return binary(meaning, b, as_value(b, x, dtype), as_value(b, y, dtype))


def _register(rule: Callable[..., Value], table: dict[Any, Any]) -> None:
    for meaning, operators in table.items():
        translates(*operators)(partial(rule, meaning))


_register(_unary, _UNARY)
_register(_rounded, _ROUNDINGS)
_register(_binary, _BINARY)
_register(_compared, _COMPARISONS)


@translates(aten.add, operator.add)
def add(b: TorchBuilder, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    op = ops.Max() if b.result.dtype == BOOL else ops.Add()
    return _binary(op, b, x, y if alpha == 1 else multiply(b, y, alpha))


@translates(aten.sub, operator.sub)
def subtract(b: TorchBuilder, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return _binary(ops.Sub(), b, x, y if alpha == 1 else multiply(b, y, alpha))


@translates(aten.mul, operator.mul)
def multiply(b: TorchBuilder, x: Operand, y: Operand) -> Value:
    return _scaled(b, ops.Min() if b.result.dtype == BOOL else ops.Mul(), x, y)


@translates(aten.div, operator.truediv)
def divide(b: TorchBuilder, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _binary("floor_divide", b, x, y)
    quotient = _scaled(b, ops.Div(), x, y)
    return _rounded("trunc", b, quotient) if rounding_mode else quotient


def _scaled(b: TorchBuilder, op: Op, x: Operand, y: Operand) -> Value:
    """One number scales halves in float, which matters if half may not hold it."""
    least, most = normal_range(HALF)
    is_wide = (y.type.size == 1 and y.dtype != HALF) if isinstance(y, Value) else not least <= abs(y) <= most
    dtype = FLOAT if b.result.dtype == HALF and is_wide else b.result.dtype
    return as_value(b, b(op, as_value(b, x, dtype), as_value(b, y, dtype)))


@translates(aten.clamp)
def clamp(b: TorchBuilder, x: Value, low: Operand | None, high: Operand | None) -> Value:
    """ONNX's Clip from 0 to 6 is taken for ReLU6, which has no slope at its bounds."""
    if isinstance(low, Value) and isinstance(high, Value) and is_float(low.dtype):
        is_open = _compared(ops.Less(), b, low, high)  # PyTorch gives the lower bound no gradient otherwise
        low = b(ops.Where(), is_open, low, b(ops.Detach(), low))
    for op, bound in ((ops.Max(), low), (ops.Min(), high)):
        x = x if bound is None else _binary(op, b, x, bound)
    return x


@translates(aten.sqrt)
def sqrt(b: TorchBuilder, x: Value) -> Value:
    """`ops.Sqrt` takes the root of a sum for a norm, which has no slope at 0, where this one is steep."""
    return _unary("sqrt" if ops.Sqrt.is_norm(x) else ops.Sqrt(), b, x)


@translates(aten.log2)
def log2(b: TorchBuilder, x: Value) -> Value:
    return _logarithm(b, x, 2)


@translates(aten.log10)
def log10(b: TorchBuilder, x: Value) -> Value:
    return _logarithm(b, x, 10)


def _logarithm(b: TorchBuilder, x: Value, base: int) -> Value:
    """A quotient of logarithms may just miss the whole number for a power of the base."""

    def logarithm(x: Any) -> Any:
        y = np.log(x) / math.log(base)
        whole = np.rint(y)
        return np.where(abs(y - whole) <= abs(whole) * float(np.finfo(x.dtype).eps), whole, y)

    x = b.widened(x)
    y = b.map(logarithm, x)
    return with_slope(b, y, lambda d, x: d / (x * math.log(base)), x)


@translates(aten.sign)
def sign(b: TorchBuilder, x: Value) -> Value:
    """That of NaN is 0."""
    return x if x.dtype == BOOL else b.map(lambda x: np.where(x == x, np.sign(x), 0), x)


def _tested(primitive: str, b: TorchBuilder, x: Value) -> Value:
    """Only a float can be NaN or infinite."""
    return b.apply(primitive, x) if is_float(x.dtype) else b.full(x.shape, False, BOOL)


_register(_tested, {"isnan": (aten.isnan,), "isinf": (aten.isinf,)})


@decomposes(aten.signbit)
def signbit(x: Tensor) -> Tensor:
    """The translation misses -0.0."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@decomposes(aten.fmax)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x >= y) | y.isnan(), x, y)


@decomposes(aten.fmin)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x <= y) | y.isnan(), x, y)


@translates(aten.angle)
def angle(b: TorchBuilder, x: Value) -> Value:
    """The translation rounds pi to an integer's dtype, and loses NaN."""
    return b(ops.Detach(), b.map(lambda x: np.where(x < 0, math.pi, np.minimum(x, 0)), as_value(b, x)))

"""Element-wise arithmetic, logic and casts."""

from functools import partial, reduce

import numpy as np

from ipusim import ops
from ipusim.dtypes import DOUBLE, FLOAT, HALF, DType, is_float
from ipusim.errors import Error
from ipusim.ir import Op, Value
from ipusim.kernels.expr import integer_range
from ipusim.onnx_io.registry import OnnxBuilder, check_choice, converts
from ipusim.onnx_io.tensors import bits, element_type
from ipusim.ops.rules import normal_range

# Each operator is an op, or the name of a primitive.
_UNARY: dict[str, Op | str] = {
    "Abs": ops.Abs(),
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "BitwiseNot": "invert",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Erf": ops.Erf(),
    "Exp": ops.Exp(),
    "Expm1": "expm1",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log": ops.Log(),
    "Log1p": "log1p",
    "Neg": ops.Neg(),
    "Not": "invert",
    "Reciprocal": ops.Reciprocal(),
    "Relu": ops.Relu(),
    "Round": "rint",
    "Sigmoid": ops.Sigmoid(),
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": ops.Sqrt(),
    "Tan": "tan",
    "Tanh": ops.Tanh(),
}
_BINARY: dict[str, Op | str] = {
    "Add": ops.Add(),
    "And": "bitwise_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Div": ops.Div(),
    "Equal": ops.Equal(),
    "Greater": ops.Greater(),
    "GreaterOrEqual": "greater_equal",
    "Less": ops.Less(),
    "LessOrEqual": "less_equal",
    "Or": "bitwise_or",
    "Sub": ops.Sub(),
    "Xor": "bitwise_xor",
}


def unary(meaning: Op | str, b: OnnxBuilder, x: Value) -> Value:
    return b.apply(meaning, x) if isinstance(meaning, str) else b(meaning, x)


def binary(
    meaning: Op | str, b: OnnxBuilder, x: Value, y: Value, *, broadcast: int = 0, axis: int | None = None
) -> Value:
    """In opset 6, `axis` says where y's axes start among x's."""
    if broadcast and axis is not None:
        y = b.reshape(y, (*y.shape, *[1] * (x.type.rank - b.axis(axis, x) - y.type.rank)))
    return b.apply(meaning, x, y) if isinstance(meaning, str) else b(meaning, x, y)


def _variadic(op: Op, b: OnnxBuilder, first: Value, *rest: Value) -> Value:
    return reduce(partial(b, op), rest, first)


def _extremum(kind: type[ops.Max | ops.Min], b: OnnxBuilder, first: Value, *rest: Value) -> Value:
    """PyTorch's `maximum` shares a tie's gradient. Its `clamp`, which exports with a scalar, does not."""
    return _variadic(kind(shares_ties=b.training and any(x.shape for x in rest)), b, first, *rest)


for _name, _meaning in _UNARY.items():
    converts(_name)(partial(unary, _meaning))
for _name, _meaning in _BINARY.items():
    converts(_name)(partial(binary, _meaning))
converts("Sum")(partial(_variadic, ops.Add()))
converts("Max")(partial(_extremum, ops.Max))
converts("Min")(partial(_extremum, ops.Min))


@converts("Mul")
def multiply(b: OnnxBuilder, x: Value, y: Value, **legacy: int) -> Value:
    """PopART lets one float scale a tensor of halves."""
    for tensor, scale in ((x, y), (y, x)):
        if (tensor.dtype, scale.dtype, scale.type.size) == (HALF, FLOAT, 1):
            return b.cast(b(ops.Mul(), b.cast(tensor, FLOAT), scale), HALF)
    return binary(ops.Mul(), b, x, y, **legacy)


@converts("Mean")
def mean(b: OnnxBuilder, first: Value, *rest: Value) -> Value:
    return b(ops.Div(), _variadic(ops.Add(), b, first, *rest), 1 + len(rest))


@converts("Pow")
def power(b: OnnxBuilder, x: Value, exponent: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    dtype = DOUBLE if is_float(exponent.dtype) and not is_float(x.dtype) else x.dtype
    y = binary(ops.Pow(), b, b.cast(x, dtype), b.cast(exponent, dtype), broadcast=broadcast, axis=axis)
    return b.cast(y, x.dtype)


@converts("Mod")
def modulo(b: OnnxBuilder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return b.apply("fmod" if fmod else "remainder", x, y)


@converts("BitShift")
def bit_shift(b: OnnxBuilder, x: Value, y: Value, *, direction: str) -> Value:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return b.apply(f"{direction.lower()}_shift", x, y)


@converts("IsInf")
def is_inf(b: OnnxBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return b.apply("isinf", x)
    if not (detect_negative or detect_positive):
        return b.broadcast(b.constant(False), x.shape)
    sign = b(ops.Less() if detect_negative else ops.Greater(), x, 0)
    return b.apply("bitwise_and", b.apply("isinf", x), sign)


@converts("Where")
def where(b: OnnxBuilder, condition: Value, x: Value, y: Value) -> Value:
    return b(ops.Where(), condition, x, y)


@converts("Clip")
def clip(
    b: OnnxBuilder, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    if is_float(x.dtype) and _equals(b, min, 0) and _equals(b, max, 6):
        return b(ops.Saturate(0, 6), x)  # PyTorch exports ReLU6 so
    for op, bound in ((ops.Max(), min), (ops.Min(), max)):
        if isinstance(bound, Value) and x.dtype == HALF:  # PopART's bounds may be floats
            bound = b.cast(bound, HALF)
        x = x if bound is None else b(op, x, bound)
    return x


def _equals(b: OnnxBuilder, bound: Value | float | None, number: float) -> bool:
    if isinstance(bound, Value):
        return bound.type.size == 1 and bool(b.known(bound) == number)
    return bound == number


@converts("Cast")
def cast(b: OnnxBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`round_mode` bears only on float8e8m0, which is refused."""
    return cast_to(b, x, element_type(to), saturate)


@converts("CastLike")
def cast_like(b: OnnxBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast_to(b, x, like.dtype, saturate)


def cast_to(b: OnnxBuilder, x: Value, dtype: DType, saturate: int) -> Value:
    if saturate and is_float(dtype) and dtype.itemsize == 1:
        _, largest = normal_range(dtype)
        x = clip(b, b.cast(x, FLOAT), -largest, largest)
    elif is_float(x.dtype) and not is_float(dtype) and bits(dtype) < 8:
        # Out of range ONNX is undefined, and its cases follow ml_dtypes, which wraps or (from 0.7) gives 0.
        low, high = integer_range(dtype)
        with np.errstate(invalid="ignore"):
            wraps = np.array(high + 2, FLOAT).astype(dtype)
        if not wraps:
            x = b.map(lambda x: np.where((x < low) | (x > high), 0, x), b.widened(x))
    return b.cast(x, dtype)


@converts("BitCast")
def bitcast(b: OnnxBuilder, x: Value, *, to: int) -> Value:
    if bits(dtype := element_type(to)) != bits(x.dtype):
        raise Error(f"the elements of {x.type} are not as wide as {dtype}")
    return b(ops.Bitcast(dtype), x)

"""Element-wise ops. Each is an expression over operands that broadcast as in NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from ipusim.dtypes import Array, DType, is_float
from ipusim.errors import Error
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.kernels import expr
from ipusim.kernels.elementwise import bind_map
from ipusim.kernels.expr import Expr
from ipusim.kernels.numerics import Numerics
from ipusim.kernels.trace import trace
from ipusim.ops.derivative import compact, input_gradients
from ipusim.ops.rules import broadcast


class Elementwise(Op):
    """A subclass names a primitive, or overrides `formula`. It needs no Opx, and it fuses."""

    primitive: ClassVar[str]

    def __init_subclass__(cls, primitive: str = "") -> None:
        cls.primitive = primitive

    def formula(self, *operands: Expr) -> Expr:
        return expr.apply(self.primitive, *operands)

    def expression(self, dtypes: Sequence[DType]) -> Expr:
        return _expression(self, *dtypes)

    def infer(self, *operands: Type) -> Type:
        try:
            dtype = self.expression([x.dtype for x in operands]).dtype
        except Error as error:
            raise ShapeError(str(error)) from None
        return Type(dtype, broadcast(*(x.shape for x in operands)))

    def reference(self, *operands: Array) -> Array:
        expression = self.expression([x.dtype for x in operands])
        result = np.empty(broadcast(*(x.shape for x in operands)), expression.dtype)
        bind_map(expression, result, operands, Numerics())(0)
        return result

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        values = [*node.inputs, node.output, dy]
        *operands, result, gradient = (expr.placeholder(index, x.dtype) for index, x in enumerate(values))
        for index, x in enumerate(node.inputs):
            if is_float(x.dtype) and (number := x.scalar()) is not None:
                operands[index] = expr.literal(number, x.dtype)
        gradients: list[Value | None] = [None] * len(operands)
        for index, slope in input_gradients(self.formula(*operands), result, gradient).items():
            body, used = compact(slope, len(values))
            gradients[index] = dy if slope is gradient else b(Map(body), *(values[i] for i in used))
        return gradients


@lru_cache(maxsize=4096)
def _expression(op: Elementwise, *dtypes: DType) -> Expr:
    return op.formula(*(expr.placeholder(index, dtype) for index, dtype in enumerate(dtypes)))


@op
class Map(Elementwise):
    """Any expression: what fusion leaves, and the form of primitives too rare to have a class."""

    body: Expr

    def formula(self, *operands: Expr) -> Expr:
        for node in self.body.nodes():
            if node.op == "input" and operands[node.value].dtype != node.dtype:
                raise Error(f"operand {node.value} of {self.body} must be {node.dtype}")
        return self.body.substitute(operands)


def mapped(b: Builder, function: Callable[..., Any], *operands: Value) -> Value:
    """A `Map` of a function written with NumPy's operators."""
    return b(Map(trace(function, [x.dtype for x in operands])), *operands)


@op
class Cast(Elementwise):
    to: DType

    def formula(self, *operands: Expr) -> Expr:
        return expr.cast(operands[0], self.to)


def cast_to(b: Builder, x: Value, dtype: DType) -> Value:
    """x itself, if it has that dtype already."""
    return x if x.dtype == dtype else b(Cast(dtype), x)


@op
class Where(Elementwise):
    def formula(self, *operands: Expr) -> Expr:
        return expr.where(*operands)


@op
class Absorb(Where):
    """Of a condition, a mask and a sum with that mask: where it holds, the mask swallows the other term.

    That stands for float's rounding, so the gradient goes to the sum everywhere.
    """

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        return [None, None, dy]


@dataclass(frozen=True)
class _Extremum(Elementwise):
    """A tie gives the gradient to the first operand, as suits a clamp, unless it `shares_ties`."""

    shares_ties: bool = False

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        if not self.shares_ties:
            return super().grad(b, node, dy)

        def slope(d: Any, y: Any, own: Any, other: Any) -> Any:
            return np.where(own == y, np.where(other == y, d * 0.5, d), 0)

        return [mapped(b, slope, dy, node.output, *pair) for pair in (node.inputs, node.inputs[::-1])]


@op
class Saturate(Elementwise):
    """A clamp that is an activation function, such as ReLU6: it has no slope at its bounds."""

    low: float
    high: float

    def formula(self, *operands: Expr) -> Expr:
        return expr.apply("minimum", expr.apply("maximum", operands[0], self.low), self.high)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        return [mapped(b, lambda d, y: np.where((y > self.low) & (y < self.high), d, 0), dy, node.output)]


class Summation(Op):
    """A reduction that adds, as a sum and a mean do."""


@op
class Sqrt(Elementwise, primitive="sqrt"):
    @staticmethod
    def is_norm(radicand: Value) -> bool:
        """The root of a reduction is a norm or a standard deviation, to which PyTorch gives no slope at 0."""
        maker = radicand.producer
        while maker and (maker.op.is_view or isinstance(maker.op, Mul | Div | Cast)):
            maker = maker.inputs[0].producer
        return bool(maker and isinstance(maker.op, Summation))

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        if self.is_norm(node.inputs[0]):
            return [mapped(b, lambda d, y: np.where(y == 0, 0, d * 0.5 / y), dy, node.output)]
        return super().grad(b, node, dy)


# fmt: off
@op
class Add(Elementwise, primitive="add"): ...
@op
class Sub(Elementwise, primitive="subtract"): ...
@op
class Mul(Elementwise, primitive="multiply"): ...
@op
class Div(Elementwise, primitive="divide"): ...
@op
class Pow(Elementwise, primitive="power"): ...
@op
class Max(_Extremum, primitive="maximum"): ...
@op
class Min(_Extremum, primitive="minimum"): ...
@op
class Neg(Elementwise, primitive="negative"): ...
@op
class Abs(Elementwise, primitive="absolute"): ...
@op
class Square(Elementwise, primitive="square"): ...
@op
class Reciprocal(Elementwise, primitive="reciprocal"): ...
@op
class Exp(Elementwise, primitive="exp"): ...
@op
class Log(Elementwise, primitive="log"): ...
@op
class Erf(Elementwise, primitive="erf"): ...
@op
class Tanh(Elementwise, primitive="tanh"): ...
@op
class Sigmoid(Elementwise, primitive="sigmoid"): ...
@op
class Relu(Elementwise, primitive="relu"): ...
@op
class Gelu(Elementwise, primitive="gelu"): ...
@op
class GeluTanh(Elementwise, primitive="gelu_tanh"): ...
@op
class Equal(Elementwise, primitive="equal"): ...
@op
class Less(Elementwise, primitive="less"): ...
@op
class Greater(Elementwise, primitive="greater"): ...
# fmt: on

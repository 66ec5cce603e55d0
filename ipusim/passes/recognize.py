"""Find layer norm, RMS norm, GELU and softmax where an exporter spelt them out, and make each one op.

A normalisation is first found with a scale of 1 and a bias of 0, and then absorbs the real ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial

from ipusim import ops
from ipusim.dtypes import Array, is_float
from ipusim.ir import Builder, Graph, Node, Op, Value
from ipusim.passes.matching import both_orders, maker, sole_maker
from ipusim.passes.rewrite import pattern, rewrite
from ipusim.passes.simplify import on_pure_nodes

_GELUS: Sequence[tuple[type[Op], Sequence[float], Op]] = (  # x/2 * (1 + function(polynomial(x)))
    (ops.Erf, (0, math.sqrt(1 / 2)), ops.Gelu()),
    (ops.Tanh, (0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi)), ops.GeluTanh()),
)


def recognize(graph: Graph) -> None:
    rewrite(graph, map(on_pure_nodes, [normalization, absorb_scale_or_bias, gelu, softmax, log_softmax]))


@dataclass(frozen=True)
class _Matcher:
    """Looks upstream of `root`, through nodes that would go if it were replaced."""

    graph: Graph
    root: Node

    def node(self, x: Value | None, kind: type[Op]) -> Node | None:
        return sole_maker(self.graph, x, kind, self.root) if x else None

    def operand(self, x: Value | None, kind: type[Op]) -> Value | None:
        node = self.node(x, kind)
        return node.inputs[0] if node else None

    def plus_number(self, x: Value | None) -> tuple[Value, float] | None:
        add = self.node(x, ops.Add)
        pairs = ((term, other.scalar()) for term, other in (both_orders(add) if add else ()))
        return next(((term, number) for term, number in pairs if number is not None), None)

    def quotient(self) -> tuple[Value, Value] | None:
        """The root as a numerator and a denominator."""
        if isinstance(self.root.op, ops.Div):
            return self.root.inputs[0], self.root.inputs[1]
        for x, other in both_orders(self.root):
            if denominator := self.operand(other, ops.Reciprocal):
                return x, denominator
            if (divide := self.node(other, ops.Div)) and divide.inputs[0].scalar() == 1:
                return x, divide.inputs[1]
        return None

    def over_square_root(self) -> tuple[Value, Value] | None:
        """The root as x / sqrt(y)."""
        if (parts := self.quotient()) and (radicand := self.operand(parts[1], ops.Sqrt)):
            return parts[0], radicand
        for x, other in both_orders(self.root) if isinstance(self.root.op, ops.Mul) else ():
            if (power := self.node(other, ops.Pow)) and power.inputs[1].scalar() == -0.5:
                return x, power.inputs[0]
        return None

    def factors(self, node: Node, depth: int = 2) -> tuple[float, list[Value]]:
        """A product as a number and its other factors."""
        coefficient = 1.0
        factors: list[Value] = []
        if isinstance(node.op, ops.Div):
            if not (divisor := node.inputs[1].scalar()):
                return 1.0, [node.output]
            coefficient /= divisor
        for x in node.inputs[: 1 if isinstance(node.op, ops.Div) else 2]:
            if (number := x.scalar()) is not None:
                coefficient *= number
            elif depth and (inner := self.node(x, ops.Mul) or self.node(x, ops.Div)):
                number, more = self.factors(inner, depth - 1)
                coefficient, factors = coefficient * number, factors + more
            else:
                factors.append(x)
        return coefficient, factors

    def polynomial(self, y: Value, x: Value, depth: int = 6) -> Array | None:
        """The coefficients of y as a polynomial in x, lowest first."""
        if y is x:
            return np.array([0.0, 1.0])
        if (number := y.scalar()) is not None:
            return np.array([number], float)
        if not depth or not (node := self.node(y, ops.Elementwise)):
            return None
        terms = [self.polynomial(each, x, depth - 1) for each in node.inputs]
        match node.op, terms:
            case ops.Add(), [np.ndarray() as p, np.ndarray() as q]:
                return np.asarray(polynomial.polyadd(p, q))
            case ops.Mul(), [np.ndarray() as p, np.ndarray() as q]:
                return np.convolve(p, q)
            case ops.Square(), [np.ndarray() as p]:
                return np.convolve(p, p)
            case ops.Div(), [np.ndarray() as p, np.ndarray() as q] if len(q) == 1 and q[0]:
                return np.asarray(p / q[0])
        return None

    def minus_reduction(self, y: Value, kind: type[ops.Reduce], axes: tuple[int, ...]) -> Value | None:
        """x, if y is x less this reduction of x."""
        subtract = maker(y, ops.Sub, self.root)
        reduce = maker(subtract.inputs[1], kind, self.root) if subtract else None
        if subtract and reduce and isinstance(reduce.op, kind) and reduce.op.axes == axes:
            return reduce.inputs[0] if reduce.inputs[0] is subtract.inputs[0] else None
        return None


@pattern(ops.Div, ops.Mul, name="RecognizeNormalization")
def normalization(b: Builder, node: Node) -> Value | None:
    match = _Matcher(b.graph, node)
    if not (parts := match.over_square_root()) or not (regularised := match.plus_number(parts[1])):
        return None
    x, (variance, epsilon) = parts[0], regularised
    mean = match.node(variance, ops.ReduceMean)
    if not mean or match.operand(mean.inputs[0], ops.Square) is not x or x.shape != node.output.shape:
        return None
    assert isinstance(mean.op, ops.Reduce)
    if uncentred := match.minus_reduction(x, ops.ReduceMean, mean.op.axes):
        return b(ops.LayerNormalization(mean.op.axes, epsilon), uncentred, 1, 0)
    return b(ops.RMSNormalization(mean.op.axes, epsilon), x, 1, 0)


@pattern(ops.Mul, ops.Add, name="AbsorbScaleOrBias")
def absorb_scale_or_bias(b: Builder, node: Node) -> Value | None:
    for y, operand in both_orders(node):
        norm = sole_maker(b.graph, y, ops.LayerNormalization, node)
        if not norm or type(norm.op) not in (ops.LayerNormalization, ops.RMSNormalization):
            continue
        if any(each.consumers or b.graph.is_output(each) for each in norm.outputs[1:]):
            continue
        assert isinstance(norm.op, ops.LayerNormalization)
        x, scale, bias = norm.inputs
        extents = enumerate(operand.shape, x.type.rank - operand.type.rank)
        varies_by_feature = all(extent == 1 or axis in norm.op.axes for axis, extent in extents)
        if y.shape != node.output.shape or operand is y or not varies_by_feature or bias.scalar() != 0:
            continue
        if isinstance(node.op, ops.Add):
            return b.like(norm)(norm.op, x, scale, operand)
        if scale.scalar() == 1:
            return b.like(norm)(norm.op, x, operand, bias)
    return None


@pattern(ops.Mul, ops.Div, name="RecognizeGelu")
def gelu(b: Builder, node: Node) -> Value | None:
    match = _Matcher(b.graph, node)
    coefficient, factors = match.factors(node)
    if coefficient != 0.5 or len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        if x.shape != node.output.shape or not (shifted := match.plus_number(gate)) or shifted[1] != 1:
            continue
        tolerance = 2e-3 if x.dtype.itemsize < 4 else 2e-5  # the file's constants are rounded
        for function, expected, op in _GELUS:
            argument = match.operand(shifted[0], function)
            found = match.polynomial(argument, x) if argument else None
            if (
                found is not None
                and len(found) == len(expected)
                and np.allclose(found, expected, tolerance, 0)
            ):
                return b(op, x)
    return None


@pattern(ops.Div, ops.Mul, name="RecognizeSoftmax")
def softmax(b: Builder, node: Node) -> Value | None:
    match = _Matcher(b.graph, node)
    if not (parts := match.quotient()) or not is_float(node.output.dtype):
        return None
    powers, total = parts[0], match.node(parts[1], ops.ReduceSum)
    exp = maker(powers, ops.Exp, node)
    if not exp or not total or total.inputs[0] is not powers or len(powers.consumers) != 2:
        return None
    assert isinstance(total.op, ops.Reduce)
    if len(axes := total.op.axes) != 1 or powers.shape != node.output.shape:
        return None
    return b(ops.Softmax(axes[0]), match.minus_reduction(exp.inputs[0], ops.ReduceMax, axes) or exp.inputs[0])


@pattern(ops.Sub, name="RecognizeLogSoftmax")
def log_softmax(b: Builder, node: Node) -> Value | None:
    match, (x, logarithm) = _Matcher(b.graph, node), node.inputs
    total = match.node(match.operand(logarithm, ops.Log), ops.ReduceSum)
    if not total or match.operand(total.inputs[0], ops.Exp) is not x:
        return None
    assert isinstance(total.op, ops.Reduce)
    if len(axes := total.op.axes) != 1:
        return None
    return b(ops.LogSoftmax(axes[0]), match.minus_reduction(x, ops.ReduceMax, axes) or x)

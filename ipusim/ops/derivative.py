"""Reverse-mode differentiation of element-wise expressions, and of ops that have a routine for it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from ipusim.dtypes import BOOL, is_float
from ipusim.ir import Builder, Node, Op, Value
from ipusim.kernels import activations, expr
from ipusim.kernels.activations import widen
from ipusim.kernels.expr import Expr
from ipusim.kernels.trace import Traced, call, rsqrt

_T = TypeVar("_T")


class JointlyDifferentiated(Op):
    """One routine gives the gradients of all its inputs, so pruning cannot drop the unwanted ones."""

    def joint_grad(
        self, b: Builder, node: Node, wanted: Sequence[bool], *dys: Value | None
    ) -> Sequence[Value | None]:
        """As `grad`, with a flag for each input."""
        raise NotImplementedError

    def grad(self, b: Builder, node: Node, *dys: Value | None) -> Sequence[Value | None]:
        return self.joint_grad(b, node, [True] * len(node.inputs), *dys)


def spaced(gradients: Iterable[_T], wanted: Sequence[bool]) -> list[_T | None]:
    """With None in the place of each that is not wanted."""
    remaining = iter(gradients)
    return [next(remaining) if flag else None for flag in wanted]


def _power(d: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    if b.expr.op == "literal":
        n = b.expr.value
        return None if n == 0 else d * n * (a if n == 2 else a * a if n == 3 else a ** (n - 1)), None
    # A negative base has no slope in its exponent, so that is NaN.
    return np.where(b == 0, 0, d * b * a ** (b - 1)), np.where((a == 0) & (b >= 0), 0, d * y * np.log(a))


def _arctan2(d: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Zero at the origin, as in PyTorch."""
    squares = np.square(widen(a)) + np.square(widen(b))
    scaled = np.where(squares == 0, 0, widen(d) / squares)
    return (scaled * widen(b)).astype(d.dtype), (-scaled * widen(a)).astype(d.dtype)


def _either(first: Any, d: Any) -> tuple[Any, Any]:
    return np.where(first, d, 0), np.where(first, 0, d)


# The gradients of a primitive's operands, from the result's gradient d, the result y and the operands.
# A rule prefers y to x, since the next layer keeps y anyway.
_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda d, y, a, b: (d, d),
    "subtract": lambda d, y, a, b: (d, -d),
    "multiply": lambda d, y, a, b: (d * b, d * a),
    "divide": lambda d, y, a, b: (d / b, -d * y / b),
    "remainder": lambda d, y, a, b: (d, -d * (a // b)),
    "fmod": lambda d, y, a, b: (d, -d * np.trunc(a / b)),
    "power": _power,
    "maximum": lambda d, y, a, b: _either(a >= b, d),
    "minimum": lambda d, y, a, b: _either(a <= b, d),
    "arctan2": _arctan2,
    "where": lambda d, y, condition, a, b: (None, *_either(condition, d)),
    "cast": lambda d, y, x: (d.astype(x.dtype),),
    "negative": lambda d, y, x: (-d,),
    "absolute": lambda d, y, x: (d * np.sign(x),),
    "square": lambda d, y, x: (d * x * 2,),
    "relu": lambda d, y, x: (activations.relu_gradient(d, y),),
    "reciprocal": lambda d, y, x: (-d * y * y,),
    "sqrt": lambda d, y, x: (d * 0.5 / y,),
    "rsqrt": lambda d, y, x: (d * -0.5 * y * y * y,),
    "exp": lambda d, y, x: (d * y,),
    "expm1": lambda d, y, x: (d * (y + 1),),
    "log": lambda d, y, x: (d / x,),
    "log1p": lambda d, y, x: (d / (x + 1),),
    "sigmoid": lambda d, y, x: (activations.sigmoid_gradient(d, y),),
    "erf": lambda d, y, x: (activations.erf_gradient(d, x),),
    "gelu": lambda d, y, x: (activations.gelu_gradient(d, x),),
    "gelu_tanh": lambda d, y, x: (activations.gelu_tanh_gradient(d, x),),
    "sin": lambda d, y, x: (d * np.cos(x),),
    "cos": lambda d, y, x: (-d * np.sin(x),),
    "tan": lambda d, y, x: (d * (1 + y * y),),
    "arcsin": lambda d, y, x: (d * rsqrt(1 - x * x),),
    "arccos": lambda d, y, x: (-d * rsqrt(1 - x * x),),
    "arctan": lambda d, y, x: (d / (1 + x * x),),
    "sinh": lambda d, y, x: (d * np.cosh(x),),
    "cosh": lambda d, y, x: (d * np.sinh(x),),
    "tanh": lambda d, y, x: (activations.tanh_gradient(d, y),),
    "arcsinh": lambda d, y, x: (d * rsqrt(x * x + 1),),
    "arccosh": lambda d, y, x: (d * rsqrt(x * x - 1),),
    "arctanh": lambda d, y, x: (d / (1 - x * x),),
}
_FLAT = {"input", "literal", "uniform", "sign", "floor", "ceil", "rint", "trunc", "floor_divide"}


def input_gradients(root: Expr, result: Expr, gradient: Expr) -> dict[int, Expr]:
    """By input index, given expressions for the value of `root` and for its gradient. Zeros are left out."""
    totals = {root: Traced(gradient)}
    for node in reversed(root.nodes()):
        if node not in totals or node.op in _FLAT:
            continue
        y = Traced(result if node is root else node)
        parts = _RULES[node.op](totals[node], y, *map(Traced, node.args))
        for arg, part in zip(node.args, parts, strict=True):
            if part is not None and is_float(arg.dtype):
                totals[arg] = call("add", totals[arg], part) if arg in totals else part
    return {node.value: total.expr for node, total in totals.items() if node.op == "input"}


def compact(body: Expr, count: int) -> tuple[Expr, list[int]]:
    """Renumber the inputs that `body` reads, out of `count`, from zero. Also returns their old indices."""
    used = sorted((node for node in body.nodes() if node.op == "input"), key=lambda node: node.value)
    renumbered = [expr.literal(0, BOOL)] * count
    for index, node in enumerate(used):
        renumbered[node.value] = expr.placeholder(index, node.dtype)
    return body.substitute(renumbered), [node.value for node in used]

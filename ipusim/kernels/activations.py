"""Gradients for which the IPU has one vertex. Autodiff writes these formulas, and the cost model knows them.

Each takes the gradient d of a function's result, and that result y or the function's operand x.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from ipusim.dtypes import FLOAT, DType, is_float
from ipusim.kernels.expr import Expr
from ipusim.kernels.trace import erf, trace

_ROOT_2_OVER_PI = math.sqrt(2 / math.pi)


def widen(x: Any) -> Any:
    """A traced operand, in float if it is narrower."""
    return x.astype(FLOAT) if x.dtype.itemsize < FLOAT.itemsize else x


def relu_gradient(d: Any, y: Any) -> Any:
    return np.where(y > 0, d, 0)


def sigmoid_gradient(d: Any, y: Any) -> Any:
    return d * y * (1 - y)


def tanh_gradient(d: Any, y: Any) -> Any:
    return d * (1 - y * y)


# In half, the square of a large x would overflow on the way to a harmless slope.
def erf_gradient(d: Any, x: Any) -> Any:
    return d * (np.exp(-np.square(widen(x))) * (2 / math.sqrt(math.pi))).astype(d.dtype)


def gelu_gradient(d: Any, x: Any) -> Any:
    x = widen(x)
    slope = 0.5 + 0.5 * erf(x * math.sqrt(0.5)) + x * np.exp(x * x * -0.5) * (0.5 * _ROOT_2_OVER_PI)
    return d * slope.astype(d.dtype)


def gelu_tanh_gradient(d: Any, x: Any) -> Any:
    x = widen(x)
    t = np.tanh(x * (_ROOT_2_OVER_PI + x * x * (0.044715 * _ROOT_2_OVER_PI)))
    inner_slope = _ROOT_2_OVER_PI + x * x * (3 * 0.044715 * _ROOT_2_OVER_PI)
    return d * (0.5 * (1 + t + x * (1 - t * t) * inner_slope)).astype(d.dtype)


_GRADIENTS = relu_gradient, sigmoid_gradient, tanh_gradient, erf_gradient, gelu_gradient, gelu_tanh_gradient


def gradient_at(node: Expr) -> tuple[str, list[Expr]] | None:
    """The name of the gradient that `node` computes, if it is one of these, and its operands."""
    for name, formula in _formulas(node.dtype).items():
        operands: dict[Expr, Expr] = {}
        if _matches(formula, node, operands):
            return name, list(operands.values())
    return None


@lru_cache(16)
def _formulas(dtype: DType) -> dict[str, Expr]:
    return {each.__name__: trace(each, [dtype] * 2) for each in _GRADIENTS} if is_float(dtype) else {}


def _matches(formula: Expr, node: Expr, operands: dict[Expr, Expr]) -> bool:
    if formula.op == "input":
        return formula.dtype == node.dtype and operands.setdefault(formula, node) is node
    alike = (formula.op, formula.dtype, formula.value) == (node.op, node.dtype, node.value)
    return alike and all(_matches(*pair, operands) for pair in zip(formula.args, node.args, strict=True))

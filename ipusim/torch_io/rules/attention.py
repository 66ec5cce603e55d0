"""Attention, in the ops that its ONNX export has.

The translation never drops out, takes only four axes, and averages the values for a query that may attend to
nothing, where PyTorch gives zeros. The decomposition computes halves in float.
"""

import math

import numpy as np

from ipusim import ops
from ipusim.dtypes import BOOL
from ipusim.ir import Value
from ipusim.onnx_io.converters.views import repeat
from ipusim.ops.rules import normal_range
from ipusim.torch_io.registry import TorchBuilder, aten, translates
from ipusim.torch_io.rules.layers import dropout
from ipusim.torch_io.rules.operands import with_an_axis


@translates(aten.scaled_dot_product_attention)
def attention(
    b: TorchBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    ratio: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    if enable_gqa:
        key, value = (repeat(b, x, x.type.rank - 3, query.shape[-3] // x.shape[-3]) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    root = math.sqrt(abs(scale))  # on each operand, so that a product of halves stays in range
    query, key = b(ops.Mul(), query, math.copysign(root, scale)), b(ops.Mul(), b.move_axis(key, -1, -2), root)
    scores = b(ops.MatMul(), query, key)
    if is_causal:
        earlier = b.map(np.greater_equal, *(b.positions(scores.shape[-2:], axis) for axis in (0, 1)))
        scores = _hidden(b, scores, earlier)
    if mask is None:
        weights = _softmax(b, scores)
    elif mask.dtype == BOOL:
        weights = _among(b, scores, with_an_axis(b, mask))
    else:
        weights = _biased(b, scores, mask)
    return b(ops.MatMul(), dropout(b, weights, ratio, True)[0], value)


def _among(b: TorchBuilder, scores: Value, allowed: Value) -> Value:
    """A row with nothing allowed is left unmasked until it is zeroed, since halves could overflow to NaN."""
    attends = b(ops.ReduceMax((allowed.type.rank - 1,)), allowed)
    shown = b.map(lambda allowed, attends: allowed | ~attends, allowed, attends)
    return b(ops.Where(), attends, _softmax(b, _hidden(b, scores, shown)), 0)


def _biased(b: TorchBuilder, scores: Value, bias: Value) -> Value:
    """A row of minus infinities makes NaN. The gradient of softmax, and half precision, know this remedy."""
    weights = _softmax(b, b(ops.Add(), scores, b.cast(bias, scores.dtype)))
    return b(ops.Where(), b.apply("isnan", weights), 0, weights)


def _hidden(b: TorchBuilder, scores: Value, allowed: Value) -> Value:
    lowest = b.constant(-normal_range(scores.dtype)[1], scores.dtype)
    return b(ops.Add(), scores, b(ops.Where(), allowed, 0, lowest))


def _softmax(b: TorchBuilder, scores: Value) -> Value:
    return b(ops.Softmax(scores.type.rank - 1), scores)

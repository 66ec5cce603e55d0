"""Attention in core ops, for every front end. Only its two matmuls touch the keys and the values."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ipusim.dtypes import BOOL, INT32
from ipusim.ir import Builder, ShapeError, Value
from ipusim.ops.elementwise import Add, Mul, Tanh, Where, cast_to, mapped
from ipusim.ops.linear import MatMul
from ipusim.ops.normalize import Softmax
from ipusim.ops.reduce import ReduceMax
from ipusim.ops.rules import normal_range
from ipusim.ops.views import Transpose, reshaped

LEAST_SCALE = 2.0**-10
"""A smaller factor on one operand would push ordinary halves out of the normal range."""


def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    masks: Sequence[Value] = (),
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    zero_empty_rows: bool = False,
    dropout: Callable[[Value], Value] = lambda weights: weights,
) -> Value:
    """The query is [..., heads, queries, depth], and the key and the value are [..., groups, keys, depth].

    The other arguments are those of `attention_scores` and `attention_weights`.
    """
    scores = attention_scores(b, query, key, scale, softcap)
    return grouped_matmul(b, dropout(attention_weights(b, scores, masks, zero_empty_rows)), value)


def attention_scores(
    b: Builder, query: Value, key: Value, scale: float | None = None, softcap: float = 0.0
) -> Value:
    """[..., heads, queries, keys]. The scale is 1 / sqrt(depth) by default. A softcap bounds them by tanh."""
    scale = (1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale) / (softcap or 1)
    key = b(Transpose.last_two(key.type.rank), key)
    # Shrinking comes before the product and growing after it, so that halves stay in range.
    if abs(scale) > 1:
        scores = b(Mul(), grouped_matmul(b, query, key), scale)
    elif 0 < abs(scale) < LEAST_SCALE:
        root = math.sqrt(abs(scale))
        scores = grouped_matmul(b, b(Mul(), query, math.copysign(root, scale)), b(Mul(), key, root))
    else:
        scores = grouped_matmul(b, b(Mul(), query, scale), key)
    return b(Mul(), b(Tanh(), scores), softcap) if softcap else scores


def attention_weights(
    b: Builder, scores: Value, masks: Sequence[Value] = (), zero_empty_rows: bool = False
) -> Value:
    """The softmax of masked scores. A bool mask says what a query may see, and any other is added.

    A query that may see nothing gets zeros if `zero_empty_rows`, which costs a step, and else any weights.
    """
    biases = [x for x in masks if x.dtype != BOOL]
    allowed = attends = None
    for mask in (x for x in masks if x.dtype == BOOL):
        allowed = mapped(b, np.bitwise_and, allowed, mask) if allowed else mask
    if allowed and zero_empty_rows:  # such a row is left unmasked, since halves could overflow to NaN
        allowed = reshaped(b, allowed, allowed.shape or (1,))
        attends = b(ReduceMax((allowed.type.rank - 1,)), allowed)
        allowed = mapped(b, lambda allowed, attends: allowed | ~attends, allowed, attends)
    if allowed:
        scores = hidden(b, scores, allowed)
    for bias in biases:
        scores = b(Add(), scores, cast_to(b, bias, scores.dtype))
    weights = b(Softmax(scores.type.rank - 1), scores)
    if biases and zero_empty_rows:  # Softmax.grad and narrow_masks look for exactly this form
        weights = b(Where(), mapped(b, np.isnan, weights), 0, weights)
    return b(Where(), attends, weights, 0) if attends else weights


def hidden(b: Builder, scores: Value, allowed: Value) -> Value:
    """The scores, as low as their dtype goes where they are not allowed."""
    lowest = b.constant(-normal_range(scores.dtype)[1], scores.dtype)
    return b(Add(), scores, b(Where(), allowed, 0, lowest))


def causal_mask(b: Builder, queries: int, keys: int, past: int = 0) -> Value:
    """[queries, keys]. Query i may see the keys up to `past + i`."""
    rows, columns = np.arange(past, past + queries)[:, None], np.arange(keys)
    return mapped(b, np.greater_equal, b.constant(rows, INT32), b.constant(columns, INT32))


def grouped_matmul(b: Builder, x: Value, shared: Value) -> Value:
    """[..., heads, M, K] x [..., groups, K, N], where neighbouring heads share one matrix.

    The heads of a group become rows of one product, so the matrix is not repeated.
    """
    if min(x.type.rank, shared.type.rank) < 3 or x.shape[-3] in (1, shared.shape[-3]):
        return b(MatMul(), x, shared)
    (*batch, heads, rows, depth), groups = x.shape, shared.shape[-3]
    if not groups or heads % groups:
        raise ShapeError(f"node {b.name!r}: {heads} heads cannot share {groups} key-value heads equally")
    product = b(MatMul(), reshaped(b, x, (*batch, groups, heads // groups * rows, depth)), shared)
    return reshaped(b, product, (*product.shape[:-3], heads, rows, product.shape[-1]))

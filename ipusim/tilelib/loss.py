"""The negative log-likelihood and the gradients round a softmax. The probabilities stay where they are."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ipusim.dtypes import INT64, DType
from ipusim.tile.graph import Graph
from ipusim.tile.tensor import Tensor, full
from ipusim.tilelib.elementwise import cast, map, map_in_place
from ipusim.tilelib.reduce import reduce, wide_dtype


class Labels(NamedTuple):
    """Each broadcasts against probabilities [..., classes]. The one-hot form is never stored."""

    wanted: Tensor
    classes: Tensor
    weights: Tensor  # of each row in the loss


def prepare_labels(g: Graph, p: Tensor, labels: Tensor, ignore_index: int | None, mean: bool) -> Labels:
    wanted = labels.reshape((*labels.shape, 1))
    wanted = wanted if wanted.dtype == INT64 else cast(g, wanted, INT64, name="labels")
    classes, wide = g.constant(np.arange(p.shape[-1]), INT64, "classes"), wide_dtype(p.dtype)
    if ignore_index is None:
        return Labels(wanted, classes, full((), 1 / max(labels.size, 1) if mean else 1, wide))
    weights = map(g, lambda label: (label != ignore_index).astype(wide), wanted, name="counted")
    if mean:
        count = reduce(g, weights, range(weights.rank), name="count")
        weights = map(g, lambda counted, count: counted / np.maximum(count, 1), weights, count, name="share")
    return Labels(wanted, classes, weights)


def nll(
    g: Graph,
    p: Tensor,
    labels: Labels,
    logarithm: Callable[..., Any],
    *rows: Tensor,
    dtype: DType,
    summed: bool,
) -> Tensor:
    """`logarithm` gives a row's log-probability, from its element of p and its element of each of `rows`."""

    def weighted(weight: Any, *operands: Any) -> Any:
        loss = np.where(weight == 0, 0, -logarithm(*operands) * weight)
        return loss if summed else loss.astype(dtype)

    chosen = map(g, lambda p, wanted, each: np.where(wanted == each, p, 0), p, *labels[:2], name="choose")
    picked = reduce(g, chosen, [-1], dtype=wide_dtype(p.dtype), name="pick")
    losses = map(g, weighted, labels.weights, picked, *rows, name="nll")
    if summed:
        return reduce(g, losses, range(losses.rank), dtype=dtype, name="total").reshape(())
    return losses.reshape(p.shape[:-1])


class Exponentials(NamedTuple):
    """A softmax short of its division, which half would make inexact over many classes."""

    largest: Tensor
    powers: Tensor  # of the logits less their largest
    total: Tensor  # in float


def exponentials(g: Graph, logits: Tensor) -> Exponentials:
    largest = reduce(g, logits, [-1], "maximum", name="max")
    powers = map(g, lambda x, largest: np.exp(x - largest), logits, largest, name="exp")
    return Exponentials(largest, powers, reduce(g, powers, [-1], dtype=wide_dtype(logits.dtype), name="sum"))


def nll_of_logits(g: Graph, logits: Tensor, softmax: Exponentials, labels: Labels, summed: bool) -> Tensor:
    def logarithm(picked: Any, largest: Any, total: Any) -> Any:
        return picked - largest.astype(picked.dtype) - np.log(total)

    wide = wide_dtype(logits.dtype)
    return nll(g, logits, labels, logarithm, softmax.largest, softmax.total, dtype=wide, summed=summed)


def logits_grad(g: Graph, softmax: Exponentials, labels: Labels, dloss: Tensor) -> Tensor:
    """It takes the place of the powers."""

    def slope(power: Any, wanted: Any, each: Any, row: Any, share: Any) -> Any:
        return (power.astype(row.dtype) * share - np.where(wanted == each, row, 0)).astype(power.dtype)

    rows = _row_gradients(g, labels, dloss)
    shares = map(g, np.divide, rows, softmax.total, name="share")
    map_in_place(g, slope, softmax.powers, *labels[:2], rows, shares, name="softmaxGradDirect")
    return softmax.powers


def nll_grad(g: Graph, p: Tensor, labels: Labels, dloss: Tensor, floor: float | None) -> Tensor:
    def slope(p: Any, wanted: Any, each: Any, row: Any) -> Any:
        at_label = -row if floor is None else -row / np.maximum(p.astype(row.dtype), floor)
        return np.where(wanted == each, at_label, 0).astype(p.dtype)

    return map(g, slope, p, *labels[:2], _row_gradients(g, labels, dloss), name="nllGrad")


def softmax_grad_direct(g: Graph, p: Tensor, labels: Labels, dloss: Tensor) -> Tensor:
    def slope(p: Any, wanted: Any, each: Any, row: Any) -> Any:
        return ((p.astype(row.dtype) - (wanted == each).astype(row.dtype)) * row).astype(p.dtype)

    return map(g, slope, p, *labels[:2], _row_gradients(g, labels, dloss), name="softmaxGradDirect")


def softmax_grad(g: Graph, p: Tensor, dp: Tensor, axis: int) -> Tensor:
    expected = reduce(g, map(g, np.multiply, p, dp, name="weighted"), [axis], name="expected")
    return map(g, lambda p, dp, expected: p * (dp - expected), p, dp, expected, name="softmaxGrad")


def _row_gradients(g: Graph, labels: Labels, dloss: Tensor) -> Tensor:
    """In float, since a large scale over many rows would not survive half."""
    rows = dloss.reshape((*dloss.shape, 1))
    return map(g, lambda weight, d: weight * d.astype(weight.dtype), labels.weights, rows, name="rowGradient")

"""The negative log-likelihood and its gradients.

Only the softmax and the gradient go over all the classes, and they can work in place. All else is done on
each row's element at its label.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ipusim.dtypes import HALF, INT64, LARGEST_HALF, DType, wide_dtype
from ipusim.tile.graph import Graph
from ipusim.tile.program import Copy
from ipusim.tile.tensor import Tensor, full
from ipusim.tilelib.elementwise import cast, map
from ipusim.tilelib.labels import read_at_labels, write_at_labels
from ipusim.tilelib.normalize import exponentials, settle_for_softmax
from ipusim.tilelib.reduce import reduce
from ipusim.tilelib.rowwise import result_for, sweep


class Labels(NamedTuple):
    """Each broadcasts against probabilities [..., classes]."""

    wanted: Tensor
    weights: Tensor  # of each row in the loss


class Sums(NamedTuple):
    """What the loss needs of each row of logits."""

    picked: Tensor  # the logit at the label
    largest: Tensor
    total: Tensor  # of exp(logit - largest), in float


def prepare_labels(g: Graph, labels: Tensor, dtype: DType, ignore_index: int | None, mean: bool) -> Labels:
    wanted, wide = labels.reshape((*labels.shape, 1)), wide_dtype(dtype)
    wanted = wanted if wanted.dtype == INT64 else cast(g, wanted, INT64, name="labels")
    if ignore_index is None:
        return Labels(wanted, full((), 1 / max(labels.size, 1) if mean else 1, wide))
    weights = map(g, lambda label: (label != ignore_index).astype(wide), wanted, name="counted")
    if mean:
        count = reduce(g, weights, range(weights.rank), name="count")
        weights = map(g, lambda counted, count: counted / np.maximum(count, 1), weights, count, name="share")
    return Labels(wanted, weights)


def nll(
    g: Graph, labels: Labels, logarithm: Callable[..., Any], *rows: Tensor, dtype: DType, summed: bool
) -> Tensor:
    """`logarithm` gives a row's log-probability from its element of each of `rows`."""

    def weighted(weight: Any, *operands: Any) -> Any:
        loss = np.where(weight == 0, 0, -logarithm(*operands) * weight)
        return loss if summed else loss.astype(dtype)

    losses = map(g, weighted, labels.weights, *rows, name="nll")
    if summed:
        return reduce(g, losses, range(losses.rank), dtype=dtype, name="total").reshape(())
    return losses.reshape(losses.shape[:-1])


def softmax_terms(g: Graph, logits: Tensor, labels: Labels, in_place: bool) -> tuple[Tensor, Sums]:
    """A softmax short of its division, which half would make inexact over many classes."""
    settled = settle_for_softmax(g, logits, -1, "powers")
    picked = read_at_labels(g, settled, labels.wanted)
    largest = reduce(g, settled, [-1], "maximum", name="max")
    powers = result_for(g, settled, in_place or settled is not logits, "powers")
    return powers, Sums(picked, largest, exponentials(g, settled, largest, powers, -1, "exp"))


def no_classes(labels: Labels, dtype: DType) -> Sums:
    """The sums to start from. Their largest is finite, so that a wholly masked piece adds nothing."""
    shape, wide = labels.wanted.shape, wide_dtype(dtype)
    lowest = -LARGEST_HALF if dtype == HALF else -1e38
    return Sums(full(shape, 0, wide), full(shape, lowest, dtype), full(shape, 0, wide))


def with_classes(g: Graph, sums: Sums, logits: Tensor, labels: Labels, first: int) -> Sums:
    """The sums with the logits of more classes, from `first` on, which are overwritten."""

    def rescaled(old: Any, new: Any, total: Any, more: Any) -> Any:
        return total * np.exp(old.astype(total.dtype) - new.astype(total.dtype)) + more

    logits = settle_for_softmax(g, logits, -1, "powers")
    picked = map(g, np.add, sums.picked, read_at_labels(g, logits, labels.wanted, first), name="pick")
    largest = map(g, np.maximum, sums.largest, reduce(g, logits, [-1], "maximum", name="max"), name="max")
    more = exponentials(g, logits, largest, logits, -1, "exp")
    return Sums(picked, largest, map(g, rescaled, sums.largest, largest, sums.total, more, name="total"))


def nll_of_logits(g: Graph, sums: Sums, labels: Labels, summed: bool) -> Tensor:
    def logarithm(picked: Any, largest: Any, total: Any) -> Any:
        return picked - largest.astype(picked.dtype) - np.log(total)

    return nll(g, labels, logarithm, *sums, dtype=sums.total.dtype, summed=summed)


def logits_slopes(g: Graph, sums: Sums, labels: Labels, dloss: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """For each row, what multiplies its powers to give their gradients, and the gradient at its label."""

    def at_label(picked: Any, largest: Any, total: Any, row: Any) -> Any:
        return ((np.exp(picked - largest.astype(row.dtype)) / total - 1) * row).astype(dtype)

    rows = _row_gradients(g, labels, dloss)
    return map(g, np.divide, rows, sums.total, name="share"), map(g, at_label, *sums, rows, name="atLabel")


def logits_grad(g: Graph, powers: Tensor, sums: Sums, labels: Labels, dloss: Tensor) -> Tensor:
    """The gradient of the logits, which overwrites the powers."""
    shares, at_labels = logits_slopes(g, sums, labels, dloss, powers.dtype)
    sweep(g, np.multiply, powers, powers, shares, name="softmaxGradDirect")
    write_at_labels(g, powers, labels.wanted, at_labels)
    return powers


def to_gradient(
    g: Graph, logits: Tensor, sums: Sums, labels: Labels, slopes: tuple[Tensor, Tensor], first: int
) -> None:
    """Overwrite the logits of the classes from `first` on with their gradients."""
    shares, at_labels = slopes
    sweep(g, _shared_power, logits, logits, sums.largest, shares, name="softmaxGradDirect")
    write_at_labels(g, logits, labels.wanted, at_labels, first)


def _shared_power(logit: Any, largest: Any, share: Any) -> Any:
    return np.exp(logit - largest) * share


def nll_grad(
    g: Graph, p: Tensor, labels: Labels, dloss: Tensor, floor: float | None, in_place: bool
) -> Tensor:
    """Without a floor, `p` holds logarithms."""
    rows = _row_gradients(g, labels, dloss)
    if floor is None:
        slopes = map(g, lambda row: (-row).astype(p.dtype), rows, name="atLabel")
    else:
        picked = read_at_labels(g, p, labels.wanted)
        slopes = map(
            g, lambda row, x: (-row / np.maximum(x, floor)).astype(p.dtype), rows, picked, name="atLabel"
        )
    out = result_for(g, p, in_place, "nllGrad")
    g.append(Copy(full(p.shape, 0, p.dtype), out, "the gradient is zero but at the labels"))
    write_at_labels(g, out, labels.wanted, slopes.broadcast(labels.wanted.shape))
    return out


def softmax_grad_direct(
    g: Graph, p: Tensor, picked: Tensor, labels: Labels, dloss: Tensor, in_place: bool
) -> Tensor:
    rows, out = _row_gradients(g, labels, dloss), result_for(g, p, in_place, "softmaxGradDirect")
    at_labels = map(g, lambda x, row: ((x - 1) * row).astype(p.dtype), picked, rows, name="atLabel")
    sweep(g, np.multiply, out, p, rows, name="softmaxGradDirect")
    write_at_labels(g, out, labels.wanted, at_labels)
    return out


def _row_gradients(g: Graph, labels: Labels, dloss: Tensor) -> Tensor:
    """In float, since a large scale over many rows would not survive half."""
    rows = dloss.reshape((*dloss.shape, 1))
    return map(g, lambda weight, d: weight * d.astype(weight.dtype), labels.weights, rows, name="rowGradient")

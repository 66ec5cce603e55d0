"""Losses whose classes are divided. Two numbers of each row cross the links, and not the logits."""

from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT32, DType, wide_dtype
from ipusim.ir import Builder, Node, Value
from ipusim.kernels.activations import widen
from ipusim.ops.elementwise import cast_to, mapped
from ipusim.ops.loss import LabelledOp
from ipusim.ops.rules import normal_range
from ipusim.ops.views import reshaped
from ipusim.passes.parallel.conversions import own_places, without_padding
from ipusim.passes.parallel.division import Division


def log_softmax(b: Builder, logits: Value, division: Division) -> Value:
    def logarithm(x: Any, largest: Any, total: Any) -> Any:
        return _log_probability(x, largest, total).astype(x.dtype)

    return mapped(b, logarithm, logits, *_statistics(b, logits, division))


def cross_entropy(b: Builder, node: Node, division: Division) -> list[Value]:
    """Stands for the node's results: a gradient, or this shard's term of the loss, or both."""
    (x, labels, *dloss), op = node.inputs, node.op
    assert isinstance(op, LabelledOp)
    labels = reshaped(b, labels, (*labels.shape, 1))
    places, shares = own_places(b, labels, division), _shares(b, op, labels, wide_dtype(x.dtype))
    has_softmax = op.logits and not isinstance(op, ops.NllGrad)
    statistics, results = _statistics(b, x, division) if has_softmax else (), []

    def slope(x: Any, own: Any, place: Any, share: Any, dloss: Any, *statistics: Any) -> Any:
        p = _power(x, statistics[0]) / statistics[1] if statistics else 0
        return ((p - (own == place).astype(share.dtype)) * (share * widen(dloss))).astype(x.dtype)

    def term(picked: Any, place: Any, share: Any, *statistics: Any) -> Any:
        logarithm = _log_probability(picked, *statistics) if statistics else widen(picked)
        return np.where((place >= 0) & (share != 0), -logarithm * share, 0)

    if dloss:
        own, by_row = b.constant(np.arange(x.shape[-1]), INT32), reshaped(b, dloss[0], (*dloss[0].shape, 1))
        results.append(mapped(b, slope, x, own, places, shares, by_row, *statistics))
    if isinstance(op, ops.Nll | ops.NlllWithSoftmaxGradDirect):
        loss, picked = node.outputs[-1], b(ops.GatherInRows(), x, b(ops.Max(), places, 0))
        terms = mapped(b, term, picked, places, shares, *statistics)
        terms = b(ops.ReduceSum(tuple(range(terms.type.rank))), terms) if op.is_summed else terms
        results.append(b(ops.Reshape(loss.shape), cast_to(b, terms, loss.dtype)))
    return results


def _statistics(b: Builder, logits: Value, division: Division) -> tuple[Value, Value]:
    """Of each whole row: its largest logit, and the sum of exp(logit - largest)."""
    if division.padding:
        logits = without_padding(b, logits, division, -normal_range(logits.dtype)[1])
    largest = b(ops.ShardAllReduce(division.shards, "max"), b(ops.ReduceMax((division.axis,)), logits))
    own = b(ops.ReduceSum((division.axis,)), mapped(b, _power, logits, largest))
    return largest, b(ops.ShardAllReduce(division.shards), own)


def _power(x: Any, largest: Any) -> Any:
    return np.exp(widen(x) - widen(largest))


def _log_probability(x: Any, largest: Any, total: Any) -> Any:
    return widen(x) - widen(largest) - np.log(total)


def _shares(b: Builder, op: LabelledOp, labels: Value, dtype: DType) -> Value:
    """Of each row in the loss."""
    is_mean, ignored = op.reduction is ops.Reduction.MEAN, op.ignore_index
    if ignored is None:
        return b.constant(1 / labels.type.size if is_mean else 1, dtype)
    counted = mapped(b, lambda label: (label.astype(INT32) != ignored).astype(dtype), labels)
    if not is_mean:
        return counted
    count = b(ops.ReduceSum(tuple(range(counted.type.rank))), counted)
    return mapped(b, lambda counted, count: counted / np.maximum(count, 1), counted, count)

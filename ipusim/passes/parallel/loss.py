"""A cross-entropy whose classes are divided. Two numbers of each row cross the links, and not the logits."""

from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT32, DType
from ipusim.ir import Builder, Node, Value
from ipusim.ops.elementwise import mapped
from ipusim.ops.loss import LabelledOp
from ipusim.ops.rules import normal_range
from ipusim.ops.views import reshaped
from ipusim.passes.parallel.conversions import own_places, without_padding
from ipusim.passes.parallel.division import Division


def cross_entropy(b: Builder, node: Node, division: Division) -> list[Value]:
    """Stands for the node's results: the logits' gradient, or this shard's term of the loss, or both."""
    (logits, labels, *dloss), op, classes = node.inputs, node.op, (division.axis,)
    assert isinstance(op, LabelledOp)
    wide = (dloss[0] if dloss else node.output).dtype
    if division.padding:
        logits = without_padding(b, logits, division, -normal_range(logits.dtype)[1])

    def power(x: Any, largest: Any) -> Any:
        return np.exp(x.astype(wide) - largest.astype(wide))

    def slope(x: Any, largest: Any, total: Any, own: Any, place: Any, share: Any, dloss: Any) -> Any:
        return ((power(x, largest) / total - (own == place).astype(wide)) * (share * dloss)).astype(x.dtype)

    def term(picked: Any, largest: Any, total: Any, place: Any, share: Any) -> Any:
        logarithm = picked.astype(wide) - largest.astype(wide) - np.log(total)
        return np.where((place >= 0) & (share != 0), -logarithm * share, 0)

    largest = b(ops.ShardAllReduce(division.shards, "max"), b(ops.ReduceMax(classes), logits))
    total = b(
        ops.ShardAllReduce(division.shards), b(ops.ReduceSum(classes), mapped(b, power, logits, largest))
    )
    labels = reshaped(b, labels, (*labels.shape, 1))
    places, shares, results = own_places(b, labels, division), _shares(b, op, labels, wide), []
    if dloss:
        own, by_row = b.constant(np.arange(logits.shape[-1]), INT32), (*dloss[0].shape, 1)
        results.append(
            mapped(b, slope, logits, largest, total, own, places, shares, reshaped(b, dloss[0], by_row))
        )
    if not isinstance(op, ops.SoftmaxGradDirect):
        picked = b(ops.GatherInRows(), logits, b(ops.Max(), places, 0))
        terms = mapped(b, term, picked, largest, total, places, shares)
        terms = b(ops.ReduceSum(tuple(range(terms.type.rank))), terms) if op.is_summed else terms
        results.append(b(ops.Reshape(node.outputs[-1].shape), terms))
    return results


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

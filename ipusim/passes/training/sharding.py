"""Divide the optimiser's state, and the work of each update, among the replicas.

gradient -> all-reduce ------> [the optimiser's ops] -> weight
gradient -> reduce-scatter --> [the same, on shards] -> all-gather -> weight

The ops are element-wise, so they stay as they are. Only a norm needs the other replicas' parts.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Builder, Graph, Kind, Node, Role, Tag, Value
from ipusim.kernels import expr
from ipusim.ops.elementwise import mapped
from ipusim.ops.state_location import GatherWeight, ReplicaShard, ScatterGradient, shard_type

_PASS = "ShardState"
_LINEAR = (ops.Add, ops.Concat, ops.ReduceSum, ops.Reshape)


def shard_state(graph: Graph, replicas: int, anchored: Collection[str]) -> None:
    partial_sums: set[Value] = set()
    for weight in [x for x in graph.values.values() if x.is_trained]:
        if weight.type.size > 1:
            partial_sums.update(_shard_update(graph, weight, replicas, anchored))
    _complete_sums(graph, partial_sums, replicas)


def _shard_update(graph: Graph, weight: Value, replicas: int, anchored: Collection[str]) -> list[Value]:
    """Returns the squared norms that now cover one shard alone."""
    updated = graph.tagged(Tag(Kind.UPDATED, weight))
    assert updated and updated.producer
    step = updated.producer
    nodes, tensors = _update_of(weight, step)
    norms = [node for node in nodes if isinstance(node.op, ops.SquaredNorm)]
    must_mask = norms and weight.type.size % replicas and not _keeps_zeros(nodes)
    for x in tensors:
        if x is not updated:
            if x.name in anchored:
                raise Error(f"cannot anchor {x.name!r}: with shard_state each replica has only a part of it")
            if x.role is Role.VARIABLE:
                x.whole_shape = x.shape
            x.type = shard_type(x.type, replicas)

    b = Builder(graph, added_by=_PASS)
    own = b.like(step, f"{weight.name}_shard")(ReplicaShard(replicas), weight, weight)
    stepped = graph.add_value(graph.temporary_name(weight), own.type, Role.RESULT)
    step.outputs, stepped.producer = [stepped], step
    for node in nodes:
        if isinstance(node.op, ops.ReplicatedAllReduce):
            scatter = ScatterGradient(replicas, node.op.mean)
            graph.move_constraints(
                node, b.like(node).node(scatter, *node.inputs, weight, outputs=node.outputs)
            )
            graph.erase(node)
        else:
            for index, x in enumerate(node.inputs):
                if x is weight or x is updated:
                    graph.set_input(node, index, own if x is weight else stepped)
                elif x.shape and x not in tensors:  # a mask of the padding that tensor parallelism adds
                    mask = b.like(node)(ops.Broadcast(weight.shape), x)
                    graph.set_input(node, index, b.like(node)(ReplicaShard(replicas), mask, weight))
    gather = b.like(step, f"{weight.name}_gather")
    gather.node(GatherWeight(replicas), weight, stepped, outputs=[updated])
    if must_mask:
        _mask_padding(b.like(step, f"{weight.name}_mask"), weight, norms, replicas)
    return [node.output for node in norms]


def _keeps_zeros(nodes: Iterable[Node]) -> bool:
    """Whether the zeros that pad a shard stay zeros, and so add nothing to a norm."""

    def sample(x: Value) -> Any:
        return np.array(0 if x.shape else 0.5 if x.scalar() is None else x.scalar(), x.dtype)

    formulas = (node for node in nodes if not isinstance(node.op, ops.ReplicatedAllReduce | ops.SquaredNorm))
    with np.errstate(all="ignore"):
        return not any(np.any(node.op.reference(*map(sample, node.inputs))) for node in formulas)


def _mask_padding(b: Builder, weight: Value, norms: Iterable[Node], replicas: int) -> None:
    ones = b(ops.Map(expr.literal(1, weight.dtype)), weight)
    mask = b(ReplicaShard(replicas), ones, weight)
    for node in norms:
        masked = mapped(b.like(node), lambda x, mask: np.where(mask != 0, x, 0), node.inputs[0], mask)
        b.graph.set_input(node, 0, masked)


def _update_of(weight: Value, step: Node) -> tuple[dict[Node, None], dict[Value, None]]:
    """The nodes from the all-reduce on, and their tensors of the weight's shape, other than the weight."""
    nodes, tensors, stack = {step: None}, dict[Value, None](), [step]
    while stack:
        node = stack.pop()
        inputs = [] if isinstance(node.op, ops.ReplicatedAllReduce) else node.inputs
        for x in (*inputs, *node.outputs):
            if x.shape == weight.shape and x is not weight and x not in tensors and not _is_mask(x):
                tensors[x] = None
                new = [each for each in (x.producer, *x.consumers) if each and each not in nodes]
                new = [each for each in new if x.kind is not Kind.UPDATED or _is_arithmetic(each)]
                nodes |= dict.fromkeys(new)
                stack += new
    if any(x.kind is Kind.UPDATE_TERM and _is_reduced(x) for x in tensors):
        raise Error(
            "shard_state cannot divide a velocity that also accumulates each replica's gradients; "
            "use SGD(separate_accumulator=True), which takes more memory, or leave shard_state off"
        )
    return nodes, tensors


def _is_mask(x: Value) -> bool:
    return x.producer is not None and any(
        each.producer and isinstance(each.producer.op, ops.ShardIndex) for each in x.producer.inputs
    )


def _is_arithmetic(node: Node) -> bool:
    """Whether the node is part of the update, and does not just gather the new weight for an anchor."""
    return not (node.op.is_view or isinstance(node.op, ops.AcrossShards))


def _is_reduced(x: Value) -> bool:
    return x.producer is not None and isinstance(x.producer.op, ops.ReplicatedAllReduce)


def _complete_sums(graph: Graph, partial: set[Value], replicas: int) -> None:
    """All-reduce each as late as possible, so that a joint norm takes one collective and not hundreds."""
    totals: dict[Value, Value] = {}
    for node in graph.sorted():
        if isinstance(node.op, _LINEAR) and partial.issuperset(node.inputs):
            partial.add(node.output)
            continue
        for index, x in enumerate(node.inputs):
            if x in partial:
                if x not in totals:
                    assert x.producer
                    b, name = Builder(graph, added_by=_PASS).like(x.producer), x.name
                    graph.rename(x, graph.temporary_name(x))
                    totals[x] = b(ops.ReplicatedAllReduce(replicas), x, output=name)
                graph.set_input(node, index, totals[x])

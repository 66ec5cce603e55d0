"""The Opxs of sharded state.

Each tile divides its own part of a weight among the replicas, so taking a shard and gathering it back move
nothing between the tiles of an IPU.
"""

from typing import Literal

from ipusim.ir import Node
from ipusim.ops import state_location as ops
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Copy, Tensor, program
from ipusim.tile.shares import shard_layout


@opx(ops.ReplicaShard)
def replica_shard(g: Lowering, node: Node, op: ops.ReplicaShard, x: Tensor, weight: Tensor) -> Tensor:
    shard = _scatter(g, node, x, weight, "local")
    g.sharded |= dict.fromkeys(shard.variables(), weight.shape)
    return shard


@opx(ops.ScatterGradient)
def scatter_gradient(
    g: Lowering, node: Node, op: ops.ScatterGradient, gradient: Tensor, weight: Tensor
) -> Tensor:
    return _scatter(g, node, gradient, weight, "mean" if op.mean else "add")


@opx(ops.GatherWeight)
def gather_weight(g: Lowering, node: Node, op: ops.GatherWeight, weight: Tensor, shard: Tensor) -> Tensor:
    g.append(program.AllGather(shard, weight))
    return weight


def _scatter(
    g: Lowering, node: Node, x: Tensor, weight: Tensor, how: Literal["add", "mean", "local"]
) -> Tensor:
    if x.has_repeats or g.layout(x) is not g.layout(weight):
        original, x = x, g.clone(weight, f"{node.name}/rearranged", x.dtype)
        g.append(Copy(original, x, f"the shards of {weight.name} and of its gradient must match"))
    shard = g.variable(x.dtype, node.output.shape, node.name, layout=shard_layout(x.layout, g.replicas))
    g.append(program.ReduceScatter(x, shard, how))
    return shard

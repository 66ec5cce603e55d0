"""The Opxs of sharded and offloaded state.

Each tile divides its own part of a weight among the replicas, so taking a shard and gathering it back move
nothing between the tiles of an IPU.
"""

from functools import lru_cache

import numpy as np

from ipusim.ir import Node
from ipusim.ops import state_location as ops
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Copy, Layout, Tensor, program
from ipusim.tile.tensor import Variable


@opx(ops.ReplicaShard)
def replica_shard(g: Lowering, node: Node, op: ops.ReplicaShard, weight: Tensor) -> Tensor:
    shard = _shard_for(g, node, weight)
    g.sharded |= dict.fromkeys(shard.variables(), weight.shape)
    g.append(program.ReduceScatter(weight, shard, "local"))
    return shard


@opx(ops.ReplicatedReduceScatter)
def reduce_scatter(
    g: Lowering, node: Node, op: ops.ReplicatedReduceScatter, gradient: Tensor, weight: Tensor
) -> Tensor:
    if gradient.has_repeats or g.layout(gradient) is not g.layout(weight):
        original, gradient = gradient, g.clone(weight, f"{node.name}/rearranged", gradient.dtype)
        g.append(Copy(original, gradient, f"the shards of {weight.name} and of its gradient must match"))
    shard = _shard_for(g, node, weight)
    g.append(program.ReduceScatter(gradient, shard, "mean" if op.mean else "add"))
    return shard


@opx(ops.ReplicatedAllGather)
def all_gather(g: Lowering, node: Node, op: ops.ReplicatedAllGather, weight: Tensor, shard: Tensor) -> Tensor:
    g.append(program.AllGather(shard, weight))
    return weight


@opx(ops.RemoteLoad)
def remote_load(g: Lowering, node: Node, op: ops.RemoteLoad, remote: Tensor) -> Tensor:
    assert isinstance(remote.source, Variable)
    loaded = g.variable(remote.dtype, remote.shape, remote.name, layout=g.layout_for(node.inputs[0]))
    g.append(program.RemoteLoad(remote.source, loaded))
    return loaded


@opx(ops.RemoteStore)
def remote_store(g: Lowering, node: Node, op: ops.RemoteStore, remote: Tensor, x: Tensor) -> Tensor:
    assert isinstance(remote.source, Variable)
    g.append(program.RemoteStore(x, remote.source))
    return remote


def _shard_for(g: Lowering, node: Node, weight: Tensor) -> Tensor:
    layout = _shard_layout(g.layout(weight), g.replicas)
    return g.variable(node.output.dtype, node.output.shape, node.name, layout=layout)


@lru_cache(1024)
def _shard_layout(whole: Layout, replicas: int) -> Layout:
    held = whole.elements
    ends = -(-held.counts.cumsum() // replicas)
    filled = np.flatnonzero(np.diff(ends, prepend=0))
    return Layout([np.append(0, ends[filled])], held.first + filled, 0 if ends[-1] > 1 else None)

"""The Opxs of transfers to and from streaming memory."""

from collections.abc import Sequence
from functools import partial

from ipusim.ir import Node
from ipusim.ops import remote as ops
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Copy, Tensor, program
from ipusim.tile.mapping import shifted
from ipusim.tile.tensor import Variable


@opx(ops.RemoteLoad)
def remote_load(g: Lowering, node: Node, op: ops.RemoteLoad, remote: Tensor, *prefetched: Tensor) -> Tensor:
    layout = remote.layout if op.for_update else None
    loaded = g.variable(remote.dtype, remote.shape, remote.name, layout=layout)
    own, *others = ((remote.slice(x.ranges), loaded.slice(x.ranges)) for x in op.shares(remote.shape))
    if prefetched:
        g.append(program.CopyPrefetched(prefetched, own[1:], f"{remote.name} has arrived on the I/O tiles"))
    else:
        load(g, *own)
    if others:
        g.postpone(partial(_relay, g, op.helpers, others))
    return loaded


def _relay(g: Lowering, helpers: Sequence[int], shares: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Each tile of a helper loads what its twin wants, and so this waits for the reader's layout."""
    buffers, ipu = [], g.tiles.start // g.target.tiles
    for helper, (remote, to) in zip(helpers, shares, strict=True):
        layout = shifted(g.layout(to), (helper - ipu) * g.target.tiles)
        with g.on_ipu(helper):
            buffers.append(g.variable(to.dtype, to.shape, f"{remote.name}/share", layout=layout))
        load(g, remote, buffers[-1])
    g.append(Copy(buffers, [to for _, to in shares], f"idle IPUs have loaded shares of {remote.name}"))


@opx(ops.RemotePrefetch)
def remote_prefetch(g: Lowering, node: Node, op: ops.RemotePrefetch, remote: Tensor) -> Tensor:
    with g.on_io_tiles():
        layout = g.balanced(remote.shape, remote.dtype)
        buffer = g.variable(remote.dtype, remote.shape, f"{remote.name}/io", layout=layout)
    load(g, remote, buffer)
    return buffer


@opx(ops.RemoteGather)
def remote_gather(g: Lowering, node: Node, op: ops.RemoteGather, remote: Tensor, indices: Tensor) -> Tensor:
    rows = g.variable(remote.dtype, node.output.shape, node.name)
    load(g, remote, rows, indices, op.axis)
    return rows


@opx(ops.RemoteStore)
def remote_store(g: Lowering, node: Node, op: ops.RemoteStore, remote: Tensor, x: Tensor) -> Tensor:
    assert isinstance(remote.source, Variable)
    g.append(program.RemoteStore(x, remote.source))
    return remote


def load(g: Lowering, remote: Tensor, to: Tensor, indices: Tensor | None = None, axis: int = 0) -> None:
    assert isinstance(remote.source, Variable)
    g.append(program.RemoteLoad(remote.source, to, remote.moves, indices, axis))

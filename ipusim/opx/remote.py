"""The Opxs of transfers to and from streaming memory."""

from ipusim.ir import Node
from ipusim.ops import remote as ops
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Copy, Tensor, program
from ipusim.tile.tensor import Variable


@opx(ops.RemoteLoad)
def remote_load(g: Lowering, node: Node, op: ops.RemoteLoad, remote: Tensor) -> Tensor:
    loaded = _destination(g, op, remote)
    load(g, remote, loaded)
    return loaded


@opx(ops.RemotePrefetch)
def remote_prefetch(g: Lowering, node: Node, op: ops.RemotePrefetch, remote: Tensor) -> Tensor:
    with g.on_io_tiles():
        layout = g.balanced(remote.shape, remote.dtype)
        buffer = g.variable(remote.dtype, remote.shape, f"{remote.name}/io", layout=layout)
    load(g, remote, buffer)
    return buffer


@opx(ops.PrefetchedLoad)
def prefetched_load(
    g: Lowering, node: Node, op: ops.PrefetchedLoad, remote: Tensor, buffer: Tensor
) -> Tensor:
    loaded = _destination(g, op, remote)
    g.append(Copy(buffer, loaded, f"{remote.name} has arrived on the I/O tiles"))
    return loaded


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


def _destination(g: Lowering, op: ops.RemoteLoad, remote: Tensor) -> Tensor:
    return g.variable(
        remote.dtype, remote.shape, remote.name, layout=remote.layout if op.for_update else None
    )

"""The Opxs that carry tensors between IPUs, stages and subgraphs."""

from functools import lru_cache, partial

from ipusim import ops, tile, tilelib
from ipusim.ir import Node, Value
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Layout, Tensor
from ipusim.tile.tensor import Fill
from ipusim.tilelib.stash import restore, stash


@opx(ops.IpuCopy)
def ipu_copy(g: Lowering, node: Node, op: ops.IpuCopy, *tensors: Tensor) -> list[Tensor]:
    routes = zip(tensors, node.outputs, op.sources, strict=True)
    landed = [landing(g, x, y.name, source, op.destination) for x, y, source in routes]
    if pairs := [pair for _, needed in landed for pair in needed]:
        g.append(tile.Copy([x for x, _ in pairs], [y for _, y in pairs], op.reason))
    return [y for y, _ in landed]


def landing(
    g: Lowering, x: Tensor, name: str, source: int, destination: int
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """What stands for x on the other IPU, and the copy that it needs, if any.

    Each tile sends to its twin, as in Poplar. What has no layout yet gets one from its reader.
    """
    if isinstance(x.source, Fill) or not x.size:  # any tile makes it for itself
        return x, []
    sent, layout = x.before_broadcast(), None
    if sent.layout.is_complete and not sent.has_repeats:
        layout = _shifted(sent.layout, (destination - source) * g.target.tiles)
    with g.on_ipu(destination):
        received = g.variable(x.dtype, sent.shape, name, layout=layout)
    return received.broadcast(x.shape), [(sent, received)]


@lru_cache(1024)
def _shifted(layout: Layout, tiles: int) -> Layout:
    return Layout(layout.cuts, layout.tiles + tiles, layout.inner)


@opx(ops.Stash)
def stash_(g: Lowering, node: Node, op: ops.Stash, x: Tensor) -> Tensor:
    return stash(g, x, op.slots, g.micro_batch(node), node.output.name)


@opx(ops.Restore)
def restore_(g: Lowering, node: Node, op: ops.Restore, ring: Tensor) -> Tensor:
    return restore(g, ring, g.micro_batch(node), node.output.name)


@opx(ops.Call)
def call(g: Lowering, node: Node, op: ops.Call, *arguments: Tensor) -> list[Tensor]:
    """The code is stored once, so it has one set of variables, and each call copies in and out."""
    callee = op.callee
    if callee not in g.functions:
        with g.sequence() as body:
            for inner in callee:
                g.grow(inner)
        g.functions[callee] = tile.Function(callee.name, body)
    used = [
        (x, p) for x, p in zip(arguments, callee.inputs, strict=True) if p.consumers or callee.is_output(p)
    ]
    for x, parameter in used:
        g.suggest(x, partial(g.layout, g.tensor(parameter)))
    if used:
        parameters = [g.tensor(parameter) for _, parameter in used]
        g.append(tile.Copy([x for x, _ in used], parameters, f"the arguments of {callee.name}"))
    g.append(tile.Call(g.functions[callee]))
    return [
        _result(g, inner, y, callee.name)
        for inner, y in zip(callee.outputs.values(), node.outputs, strict=True)
    ]


def _result(g: Lowering, inner: Value, y: Value, callee: str) -> Tensor:
    with g.on_ipu(y.ipu or 0):
        return tilelib.copy(g, g.tensor(inner), y.name, f"a result of {callee}")

"""The Opxs that carry tensors between IPUs, stages and subgraphs."""

from dataclasses import replace
from functools import partial

from ipusim import ops, tile, tilelib
from ipusim.ir import Node
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Tensor
from ipusim.tile.mapping import shifted
from ipusim.tile.tensor import Fill, Variable
from ipusim.tilelib.stash import restore, stash


@opx(ops.IpuCopy)
def ipu_copy(g: Lowering, node: Node, op: ops.IpuCopy, *tensors: Tensor) -> list[Tensor]:
    routes = zip(tensors, node.outputs, op.sources, strict=True)
    landed = [landing(g, x, y.name, source, op.destination) for x, y, source in routes]
    if pairs := [pair for _, needed in landed for pair in needed]:
        g.append(tile.Copy.of_pairs(pairs, op.reason))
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
        layout = shifted(sent.layout, (destination - source) * g.target.tiles)
    with g.on_ipu(destination):
        received = g.variable(x.dtype, sent.shape, name, layout=layout)
    return received.broadcast(x.shape), [(sent, received)]


@opx(ops.Stash)
def stash_(g: Lowering, node: Node, op: ops.Stash, x: Tensor) -> Tensor:
    return stash(g, x, op.slots, g.micro_batch(node), node.output.name)


@opx(ops.Restore)
def restore_(g: Lowering, node: Node, op: ops.Restore, ring: Tensor) -> Tensor:
    return restore(g, ring, g.micro_batch(node), node.output.name)


@opx(ops.Call)
def call(g: Lowering, node: Node, op: ops.Call, *arguments: Tensor) -> list[Tensor]:
    """A function like those that outlining finds, with its nodes charged under the call's name.

    Each argument is copied, so the subgraph may overwrite it, and sees one layout whoever calls it.
    """
    callee, copies = op.callee, []
    for x, parameter in zip(arguments, callee.inputs, strict=True):
        layout = g.tensors[parameter].layout if parameter in g.tensors else None  # that of the last call
        with g.on_ipu(parameter.ipu or 0):
            g.tensors[parameter] = g.variable(
                x.dtype, x.shape, f"{node.name}/{parameter.name}", layout=layout
            )
        if parameter.consumers or callee.is_output(parameter):
            copies.append((x, g.tensors[parameter]))
    origins = [
        replace(x, name=f"{node.name}/{x.name}", sources=(*node.origin.sources, *x.sources))
        for x in (each.origin for each in callee)
    ]
    with g.sequence() as calling:
        g.call(callee, origins, {y: None for y in callee.outputs.values() if y.producer})
    for x, copy in copies:
        g.suggest(x, partial(g.layout, copy))
    if copies:
        g.append(tile.Copy.of_pairs(copies, f"the arguments of {callee.name}"))
    g.append(calling)
    return _apart(g, [g.tensor(inner) for inner in callee.outputs.values()], node)


def _apart(g: Lowering, results: list[Tensor], node: Node) -> list[Tensor]:
    """The caller may overwrite any result, so no two can share storage."""
    taken: set[Variable] = set()
    for index, y in enumerate(node.outputs):
        if not taken.isdisjoint(results[index].variables()):
            with g.on_ipu(y.ipu or 0):
                results[index] = tilelib.copy(g, results[index], y.name, "two results share their storage")
        taken.update(results[index].variables())
    return results

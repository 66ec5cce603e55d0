"""The Opxs that write and copy a model's state."""

from collections.abc import Iterator
from functools import partial

from ipusim import ops, tile, tilelib
from ipusim.ir import Node
from ipusim.opx.core import scatter_target
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Tensor
from ipusim.tile.tensor import Concatenation
from ipusim.tilelib import rows
from ipusim.tilelib.gather import scatter, scatter_add


@opx(ops.Assign)
def assign(g: Lowering, node: Node, op: ops.Assign, state: Tensor, new: Tensor) -> Tensor:
    if pairs := list(_changes(new, state)):
        if not new.has_repeats:
            g.suggest(state, partial(g.layout, new))
        g.append(tile.Copy([x for x, _ in pairs], [y for _, y in pairs], "the state takes its next value"))
    return state


@opx(ops.ScatterIntoState)
def scatter_into_state(
    g: Lowering, node: Node, op: ops.ScatterIntoState, whole: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    table = whole = scatter_target(g, node, whole)
    for view in op.views:
        match view:
            case ops.Reshape(shape):
                table = table.reshape(shape)
            case ops.Transpose(perm):
                table = table.transpose(perm)
            case ops.Slice(ranges):
                table = table.slice(ranges)

    def write() -> None:
        match op.scatter:
            case ops.ScatterInRows(combiner):
                rows.scatter_in_rows(g, table, indices, updates, combiner, node.name, stays=True)
            case ops.Scatter(combiner):
                scatter(g, table, indices, updates, combiner, node.name, stays=True)
            case ops.ScatterAdd(axis):
                scatter_add(g, table, indices, updates, axis, node.name, stays=True)

    g.postpone(write)
    return whole


@opx(ops.Snapshot)
def snapshot(g: Lowering, node: Node, op: ops.Snapshot, x: Tensor) -> Tensor:
    return tilelib.copy(g, x, node.output.name, op.reason)


def _changes(new: Tensor, state: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The parts of `new` that are not in their places already, with those places.

    Writing a slice gives a concatenation, of which all the other parts are slices of the state itself.
    """
    if not new.size or new.key == state.key:
        return
    if not isinstance(joined := new.source, Concatenation) or not (places := new.rearranged_back(state)):
        yield new, state
        return
    start = 0
    for part in joined.parts:
        yield from _changes(part, places.along(joined.axis, start, start := start + part.shape[joined.axis]))

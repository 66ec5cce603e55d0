"""The Opxs that write and copy a model's state."""

from functools import partial, reduce

from ipusim import ops, tile, tilelib
from ipusim.ir import Node, Op
from ipusim.opx.core import scatter_target
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Tensor
from ipusim.tilelib.gather import scatter, scatter_add
from ipusim.tilelib.rows import scatter_in_rows


@opx(ops.Assign)
def assign(g: Lowering, node: Node, op: ops.Assign, state: Tensor, new: Tensor) -> Tensor:
    if not new.has_repeats:
        g.suggest(state, partial(g.layout, new))
    _copy(g, new, state)
    return state


@opx(ops.WriteIntoState)
def write_into_state(
    g: Lowering, node: Node, op: ops.WriteIntoState, whole: Tensor, *operands: Tensor
) -> Tensor:
    whole = scatter_target(g, node, whole)
    table = reduce(_viewed, op.views, whole)

    def write() -> None:
        match op.write, operands:
            case ops.Assign(), [new]:
                _copy(g, new, table)
            case ops.ScatterInRows(combiner), [indices, updates]:
                scatter_in_rows(g, table, indices, updates, combiner, node.name, stays=True)
            case ops.Scatter(combiner), [indices, updates]:
                scatter(g, table, indices, updates, combiner, node.name, stays=True)
            case ops.ScatterAdd(axis), [indices, updates]:
                scatter_add(g, table, indices, updates, axis, node.name, stays=True)

    g.postpone(write)
    return whole


@opx(ops.Snapshot)
def snapshot(g: Lowering, node: Node, op: ops.Snapshot, x: Tensor) -> Tensor:
    return tilelib.copy(g, x, node.output.name, op.reason)


def _copy(g: Lowering, new: Tensor, state: Tensor) -> None:
    if new.size:
        g.append(tile.Copy(new, state, "the state takes its next value"))


def _viewed(x: Tensor, view: Op) -> Tensor:
    match view:
        case ops.Reshape(shape):
            return x.reshape(shape)
        case ops.Transpose(perm):
            return x.transpose(perm)
        case ops.Slice(ranges):
            return x.slice(ranges)
    return x

"""The Opxs of loops and branches. A body is lowered once, whatever the number of its trips.

copy the first values in
repeat, or while:
    read this trip's row of each scanned tensor
    the body
    write this trip's row of each stack
    copy the next values over the carried ones, unless the body has made them there
    count the trip

All the rows of a stack lie on the same tiles, with at least 8 bytes of each row on a tile. So a tile needs at
least 8 bytes a trip for each stack that it shares in.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from ipusim import ops, tile, tilelib
from ipusim.ir import Graph, Node, Value
from ipusim.ops.pieces import InPieces
from ipusim.opx.lowering import Lowering, opx
from ipusim.opx.remote import load
from ipusim.opx.transfer import landing
from ipusim.tile import Tensor
from ipusim.tilelib.stash import Stacks, read_rows, restore, write_rows


@opx(ops.Loop)
def loop(g: Lowering, node: Node, op: ops.Loop, *operands: Tensor) -> list[Tensor]:
    return _loop(g, node, op, op.body, operands)


@opx(InPieces)
def in_pieces(g: Lowering, node: Node, op: InPieces, *operands: Tensor) -> list[Tensor]:
    """The body runs on the node's IPU, and is charged to it."""
    steps = [
        replace(each, origin=node.origin, settings=each.settings.but(ipu=node.settings.ipu))
        for each in op.loop.body
    ]
    return _loop(g, node, op.loop, steps, operands)


def _loop(
    g: Lowering, node: Node, op: ops.Loop, nodes: Iterable[Node], operands: Sequence[Tensor]
) -> list[Tensor]:
    varying, results = op.carried + op.scanned, list(op.body.outputs.values())
    # These get their layouts from the body, so a carried value keeps the one that suits its readers.
    trip, *own = (_variable(g, node, x) for x in op.body.inputs[: 1 + varying])
    carried = own[: op.carried]
    body, made = _lowered(g, op.body, nodes, [trip, *own, *operands[varying:]])
    nexts, stacks = made[: op.carried], Stacks(g, op.length or 0)
    for x, y in zip(carried, nexts, strict=True):
        _suggest_like(g, x, y)

    scanned, rows, remote, filled = [], [], [], []
    for index in range(op.carried, varying):
        if operands[index].source in g.remote:
            remote.append(index)
            continue
        rows.append(own[index])
        with g.on_ipu(_ipu(node, op.parameters[index])):
            scanned.append(stacks.holding(operands[index], own[index]))
    for index in range(op.carried, len(results)):
        with g.on_ipu(_ipu(node, results[index])):
            filled.append(stacks.empty(made[index], node.outputs[index].name))

    is_reversed = isinstance(op, ops.Scan) and op.reverse
    is_counted = bool(op.scanned or filled or op.body.inputs[0].consumers or op.body.inputs[0] in results)
    start = [(tile.full((), (op.length or 0) - 1 if is_reversed else 0, trip.dtype), trip)] * is_counted
    _copy(g, [*start, *zip(operands, carried, strict=False)], f"{node.name} starts from them")
    with g.sequence() as one_trip:
        read_rows(g, scanned, rows, trip, f"{node.name}/read")
        for index in remote:
            load(g, operands[index], own[index], trip)
        g.append(body)
        write_rows(g, made[op.carried :], filled, trip, f"{node.name}/write")
        _copy(g, zip(nexts, carried, strict=True), f"{node.name} carries them to its next trip")
        if is_counted:
            tilelib.map_in_place(
                g, lambda n: n - 1 if is_reversed else n + 1, trip, name=f"{node.name}/count"
            )
    if isinstance(op, ops.While):
        g.append(tile.While(carried[0], one_trip, op.trips))
    else:
        g.append(tile.Repeat(op.length or 0, one_trip))
    return [*carried, *filled]


@opx(ops.If)
def if_(g: Lowering, node: Node, op: ops.If, predicate: Tensor, *captured: Tensor) -> list[Tensor]:
    outputs = [_variable(g, node, y) for y in node.outputs]
    branches = [_lowered(g, region, region, captured) for region in (op.then, op.otherwise)]
    for steps, results in branches:
        for y, result in zip(outputs, results, strict=True):
            _suggest_like(g, y, result)
        with g.sequence() as ending:
            _copy(g, zip(results, outputs, strict=True), f"both branches of {node.name} end in one place")
        steps.programs.append(ending)
    g.append(tile.If(predicate, *(steps for steps, _ in branches)))
    return outputs


@opx(ops.Row)
def row(g: Lowering, node: Node, op: ops.Row, stack: Tensor, trip: Tensor) -> Tensor:
    return restore(g, stack, trip, node.output.name)


def _lowered(
    g: Lowering, region: Graph, nodes: Iterable[Node], arguments: Sequence[Tensor]
) -> tuple[tile.Sequence, list[Tensor]]:
    with g.sequence() as steps:
        for x, argument in zip(region.inputs, arguments, strict=True):
            g.tensors[x] = _where_read(g, x, argument)
        for node in nodes:
            g.grow(node)
    return steps, [g.tensor(y) for y in region.outputs.values()]


def _where_read(g: Lowering, parameter: Value, x: Tensor) -> Tensor:
    """An operand comes to the IPU on which one branch reads it, and the other may need it elsewhere."""
    source = next((variable.home.start // g.target.tiles for variable in x.variables()), None)
    if (
        source is None
        or parameter.is_remote
        or (destination := parameter.ipu) is None
        or destination == source
    ):
        return x
    landed, pairs = landing(g, x, parameter.name, source, destination)
    _copy(g, pairs, f"a branch reads {parameter.name} on IPU {destination}")
    return landed


def _ipu(node: Node, x: Value) -> int:
    return (node.settings.ipu or 0) if (own := x.ipu) is None else own


def _variable(g: Lowering, node: Node, x: Value) -> Tensor:
    with g.on_ipu(_ipu(node, x)):
        return g.variable(x.dtype, x.shape, x.name)


def _suggest_like(g: Lowering, x: Tensor, model: Tensor) -> None:
    """So that the copy between them needs no exchange, if both are on one IPU."""
    homes = {variable.home for each in (x, model) for variable in each.variables()}
    if len(homes) == 1 and model.size and not model.has_repeats:
        g.suggest(x, partial(g.layout, model))


def _copy(g: Lowering, pairs: Iterable[tuple[Tensor, Tensor]], reason: str) -> None:
    """All at once, so that two carried values may change places."""
    if needed := [(x, y) for x, y in pairs if y.size and x.key != y.key]:
        g.append(tile.Copy.of_pairs(needed, reason))

"""Drop the results of a closed region that nothing reads, and the operands that only they needed.

Recomputation lets two nodes share a region, so the region is copied, and never changed where it stands.
"""

from collections.abc import Collection

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Value
from ipusim.ir.walks import ancestors
from ipusim.ops.scopes import OpenIf, OpenLoop
from ipusim.passes.regions.copying import Copier


def trim(graph: Graph, node: Node) -> None:
    """If there is anything to drop, the node gives way to an open region without it."""
    read = [index for index, y in enumerate(node.outputs) if y.consumers or graph.is_output(y)]
    b = Builder(graph, added_by=node.origin.added_by).like(node)
    if _reopen_loop(b, node, node.op, read) if isinstance(node.op, ops.Loop) else _reopen_if(b, node, read):
        end = node.outputs[read[0]].producer
        assert end
        graph.move_constraints(node, end)
        graph.erase(node)


def _reopen_loop(b: Builder, node: Node, op: ops.Loop, read: list[int]) -> bool:
    results, kept = list(op.body.outputs.values()), {*read, *([0] if isinstance(op, ops.While) else [])}
    while True:
        used = _used([results[index] for index in kept])
        carried = {index for index in range(op.carried) if op.parameters[index] in used}
        if carried <= kept:
            break
        kept |= carried
    if len(kept) == len(results) and used.issuperset(op.parameters[op.carried :]):
        return False
    loop = OpenLoop(b)
    given = [(op.body.inputs[0], loop.trip)]
    for index, (x, operand) in enumerate(zip(op.parameters, node.inputs, strict=True)):
        if index < op.carried:
            given += [(x, loop.carry(operand))] if index in kept else []
        elif x in used:
            given.append((x, loop.scan(operand) if index < op.carried + op.scanned else operand))
    copies = Copier(loop.b, given).copy(results[index] for index in sorted(kept))
    loop.end_like(op, copies, [node.outputs[index] for index in sorted(kept)])
    return True


def _reopen_if(b: Builder, node: Node, read: list[int]) -> bool:
    regions, (predicate, *captured) = node.op.regions(), node.inputs
    results = [[list(region.outputs.values())[index] for index in read] for region in regions]
    used = _used([*results[0], *results[1]])
    pairs = zip(*(region.inputs for region in regions), strict=True)
    if len(read) == len(node.outputs) and not any(map(used.isdisjoint, pairs)):
        return False
    choice = OpenIf(b, predicate)
    then, otherwise = (
        Copier(inside, zip(region.inputs, captured, strict=True)).copy(own)
        for inside, region, own in zip(choice.branches, regions, results, strict=True)
    )
    choice.end(then, otherwise, [node.outputs[index] for index in read])
    return True


def _used(results: Collection[Value]) -> set[Value]:
    return {*results, *(x for node in ancestors(results) for x in node.inputs)}

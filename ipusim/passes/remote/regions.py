"""Decide which loops and branches load their own weights.

If a region's weights can be on the tiles together, they are loaded before it, once for all its trips.
Otherwise its parameters stand for the remote tensors, and each node inside loads what it reads.
"""

from ipusim import ops
from ipusim.ir import Graph, Node, Value, aliases
from ipusim.passes.remote.room import Room, remote_source


def lend_to_regions(graph: Graph, room: Room) -> None:
    """Sets `is_remote` on the regions' parameters. Pruning makes new regions, so it may be called again."""
    holders = graph.holders()
    for region in reversed(graph.subgraphs()):
        lent = set.intersection(*(_lent(node, room) for node in holders[region]))
        for index, x in _captured(holders[region][0], region).items():
            x.is_remote = index in lent


def takes_remote(node: Node, index: int) -> bool:
    """Whether a region loads this operand itself. A scan loads its stacks a row at a time."""
    if isinstance(node.op, ops.Loop) and 0 <= index - node.op.carried < node.op.scanned:
        return True
    parameters = (_captured(node, region).get(index) for region in node.op.regions())
    return any(x and x.is_remote for x in parameters)


def _lent(node: Node, room: Room) -> set[int]:
    """The indices of the operands. What a region returns must be on the tiles."""
    lent = {index for index, x in enumerate(node.inputs) if remote_source(x)}
    for region in node.op.regions():
        returned = {x for y in region.outputs.values() for x in aliases.owners(y)}
        lent &= {index for index, x in _captured(node, region).items() if x not in returned}
    return lent if sum(node.inputs[index].type.bytes for index in lent) > room.loaded else set()


def _captured(node: Node, region: Graph) -> dict[int, Value]:
    """The parameters, by the index of their operand."""
    if isinstance(node.op, ops.Loop):
        return dict(list(enumerate(node.op.parameters))[node.op.carried + node.op.scanned :])
    return dict(enumerate(region.inputs, 1))

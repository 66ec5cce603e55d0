"""Attention in pieces, so that its scores never exist whole.

    q @ k -> masks -> softmax -> dropout -> @ v          Each query's row of the scores depends on no other.

So a loop takes some rows a trip, and makes its own rows of the masks. The backward pass is a second loop. It
computes each piece again, and sums the gradients of k and v over its trips.

find.py says which nodes belong together, room.py whether memory needs it, and loop.py builds the loops.
"""

from collections.abc import Collection, Hashable

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Graph
from ipusim.ops.pieces import InPieces
from ipusim.passes.attention.find import attentions_in
from ipusim.passes.attention.loop import Loop
from ipusim.passes.attention.room import Memory, rows_that_fit
from ipusim.passes.prune import prune


def attention_in_pieces(graph: Graph, pieces: int | None, memory: Memory, anchored: Collection[str]) -> None:
    """Divide each attention into so many `pieces`, or if that is None, only those that lack the memory."""
    found = [x for each in (*graph.subgraphs(), graph) for x in attentions_in(each, anchored)]
    if pieces is None:
        chosen = rows_that_fit(graph, found, memory) if found else {}
    elif found:
        chosen = {x: -(-x.queries // pieces) for x in found}
    else:
        raise Error(
            "attention_pieces has nothing to work on: the model has no softmax of several rows between two "
            "matmuls, or it needs that result whole; leave the option out"
        )
    known: dict[Hashable, ops.Scan] = {}
    # All are built first, since one may copy nodes that another replaces.
    for loop in [Loop(x, part, rows) for x, rows in chosen.items() for part in x.parts]:
        loop.take_over(known)
    for each in {attention.graph: None for attention in chosen}:
        prune(each)


def pieces_by_node(graph: Graph) -> dict[str, int]:
    """For each loop of the forward pass, by its name, the number of its pieces."""
    nodes = (node for node in graph.all_nodes() if not node.settings.backward)
    return {node.name: node.op.loop.length for node in nodes if isinstance(node.op, InPieces)}

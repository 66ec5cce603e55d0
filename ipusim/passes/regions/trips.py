"""Where data decides what runs, the profile has to assume something, and says what."""

from collections.abc import Mapping

from ipusim import ops
from ipusim.errors import Error, listed
from ipusim.ir import Graph
from ipusim.ops.scopes import EndLoop
from ipusim.passes.globs import matches_node


def assume_trips(graph: Graph, trips: Mapping[str, int]) -> None:
    """For open loops. Of the globs that match one, the last counts. None is charged beyond its own limit."""
    loops = {node: node.op for node in graph if isinstance(node.op, EndLoop) and node.op.is_while}
    for glob, count in trips.items():
        if not (found := [end for node, end in loops.items() if matches_node(node, glob)]):
            known = listed(node.name for node in loops) if loops else "none"
            raise Error(f"trips {glob!r} matches no loop whose end depends on data; the model has {known}")
        for end in found:
            end.scopes[0].runs = count if end.length is None else min(count, end.length)


def assumptions(graph: Graph) -> list[str]:
    """A sentence for each loop that data ends, and one for all the branches."""
    nodes = [node for node in graph.all_nodes() if not node.settings.backward]
    sentences = {
        f"Data ends the loop {node.name!r}, which is charged {node.op.trips:,} trips (set with trips)": None
        for node in nodes
        if isinstance(node.op, ops.While)
    }
    if branches := {repr(node.name): None for node in nodes if isinstance(node.op, ops.If)}:
        sentences[f"Data chooses the branch of {listed(branches, 6)}, and the dearer one is charged"] = None
    return list(sentences)

"""Let the IPUs update their weights side by side, even though a joint norm passes between them.

    IPU 0   reduce, norms   <- copies   sum   copies ->   step
    IPU 1   reduce, norms                                 step

A copy holds up both its IPUs. So what leads up to any copy runs as early as it can, and the rest after all.
"""

import math

from ipusim import ops
from ipusim.ir import Context, Graph, Node


def overlap_updates(graph: Graph) -> None:
    """Between copies, each IPU's nodes come together, in the order in which they were scheduled."""
    update = [node for node in graph if node.settings.context is Context.ACCUMULATE_OUTER]
    if len({node.settings.ipu for node in update}) < 2:
        return
    turns: dict[Node, float] = {}  # copies have the odd ones
    for node in update:
        ready = max((turns[x] + turns[x] % 2 for x in node.predecessors() if x in turns), default=0)
        turns[node] = ready + isinstance(node.op, ops.IpuCopy)
    for node in reversed(update):
        if not turns[node] % 2 and all(turns.get(x, math.inf) == math.inf for x in node.successors()):
            turns[node] = math.inf
    ranks = {node: (turns[node], node.settings.ipu or 0) for node in update}
    graph.arrange(graph.sorted(key=lambda node: (*ranks.get(node, (-1, 0)), node.position)))

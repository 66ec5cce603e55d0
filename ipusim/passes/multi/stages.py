"""Number the stages of a pipeline.

IPU 0:  0 . . . 4        The loss is in stage L. The gradients of stage s are computed in
IPU 1:  . 1 . 3 .        stage 2L - s, on the same IPU.
IPU 2:  . . 2 . .
"""

from ipusim.ir import Graph, Node
from ipusim.passes.multi.placement import put


def stage_of(node: Node) -> int:
    return node.settings.stage or 0


def merge_stages(graph: Graph) -> None:
    """Number them from 0 without gaps. Consecutive stages on one IPU become one."""
    ipus = {stage_of(node): node.settings.ipu for node in graph}
    numbers: dict[int, int] = {}
    number, previous = -1, None
    for stage, ipu in sorted(ipus.items()):
        number += ipu != previous
        numbers[stage], previous = number, ipu
    for node in graph:
        if numbers[stage_of(node)] != node.settings.stage:
            put(node, node.settings.ipu, numbers[stage_of(node)])


def last_forward_stage(graph: Graph) -> int:
    return max(stage_of(node) for node in graph if not node.settings.backward)


def backward_stages(graph: Graph) -> None:
    last = last_forward_stage(graph)
    for node in graph.sorted():
        if node.settings.backward:
            put(node, node.settings.ipu, 2 * last - stage_of(node))
            # The parts of a gradient are summed where the last of them is made.
            latest = max([node, *node.predecessors()], key=stage_of)
            put(node, latest.settings.ipu, latest.settings.stage)

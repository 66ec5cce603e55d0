"""Run forward nodes again in the backward pass, so that their results need not be kept until then.

Each is cloned beside the first gradient that needs it. A clone reads the same random key, so dropout repeats
its mask. With `stochastic_rounding=True`, however, it rounds afresh.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import Literal, TypeAlias

from ipusim import ops
from ipusim.errors import Error, unknown
from ipusim.ir import Builder, Context, Graph, Kind, Node, Tag, Value
from ipusim.ir.walks import downstream
from ipusim.ops.projected_loss import ProjectedNll
from ipusim.passes.globs import matches
from ipusim.passes.multi.placement import crossing_bytes, streamed_nodes
from ipusim.passes.multi.stages import last_forward_stage, stage_of
from ipusim.passes.prune import erase_dead
from ipusim.passes.training.ordering import order_updates

Mode: TypeAlias = Literal["standard", "norms", "all", "pipeline"]


def recompute(graph: Graph, mode: Mode | None, pipelined: bool) -> None:
    """Without a mode, the nodes that the file marks."""
    forward = [node for node in graph.sorted() if not node.settings.backward and _is_repeatable(node)]
    if mode != "pipeline":  # autodiff has recomputed inside these
        forward = [node for node in forward if not node.op.regions()]
    marked = [node for node in forward if node.settings.recompute]
    if marked and (mode or pipelined):
        raise Error(
            f"the file marks {marked[0]} for recomputation, which cannot be combined with "
            f"{'the option recompute' if mode else 'pipeline'}; mark checkpoints instead"
        )
    if mode:
        marked = [node for node in _MODES[mode](graph, forward) if node.settings.recompute is None]
    if marked:
        _clone_for_gradients(graph, set(marked), 2 * last_forward_stage(graph))
        erase_dead(graph, marked)
        order_updates(graph)


def mark_checkpoints(graph: Graph, globs: Collection[str]) -> None:
    """Of the nodes that one of the model's has become, those whose results leave it are kept."""
    made_from: dict[str, dict[Node, None]] = {}
    for node in graph:
        for name in (node.name, *node.origin.sources):
            made_from.setdefault(name, {})[node] = None
    for glob in globs:
        if not (groups := [nodes for name, nodes in made_from.items() if matches(name, glob)]):
            raise unknown("node to checkpoint", glob, made_from)
        for nodes in groups:
            for node in nodes:
                if any(graph.is_output(y) or y.consumers.keys() - nodes.keys() for y in node.outputs):
                    node.settings = node.settings.but(recompute=False)


def inside_regions(mode: Mode | None) -> Callable[[Node], bool] | None:
    """What the mode recomputes in a loop or a branch. A pipeline's stage runs them again whole instead."""
    if mode in (None, "pipeline"):
        return None
    return lambda node: mode != "norms" or isinstance(node.op, ops.LayerNormalization)


def _is_repeatable(node: Node) -> bool:
    if isinstance(node.op, ProjectedNll):  # it keeps next to nothing, and its gradient repeats its work
        return False
    runs_once = isinstance(node.op, ops.ReplicatedAllReduce | ops.RunningAverage | ops.Assign)
    return node.op.updates is None and not runs_once


def _norms(graph: Graph, forward: list[Node]) -> list[Node]:
    return [node for node in forward if isinstance(node.op, ops.LayerNormalization)]


def _all(graph: Graph, forward: list[Node]) -> list[Node]:
    """What follows the last checkpoint is needed at once."""
    checkpoints = [node for node in forward if node.settings.recompute is False]
    final = downstream(checkpoints[-1:])
    return [node for node in forward if node not in final]


def _pipeline(graph: Graph, forward: list[Node]) -> list[Node]:
    last = last_forward_stage(graph)
    final = [node for node in forward if stage_of(node) == last]
    has_checkpoint = any(node.settings.recompute is False for node in final)
    return [node for node in forward if stage_of(node) < last] + (
        _all(graph, final) if has_checkpoint else []
    )


def _standard(graph: Graph, forward: list[Node]) -> list[Node]:
    """Cut the forward pass once in each interval, where the fewest bytes are live, and keep what crosses.

    The intervals shorten towards the end, since more of the earlier cuts are held by then.
    """
    streamed = set(streamed_nodes(graph))
    nodes = [node for node in forward if node in streamed]
    place = {node: index for index, node in enumerate(nodes)}
    lives = [
        (index, max((place.get(reader, index) for reader in y.consumers), default=index), y)
        for index, node in enumerate(nodes)
        for y in node.outputs
    ]
    live_after = crossing_bytes(nodes)[1:]
    steps = [index for index, node in enumerate(nodes) if not node.op.is_view]
    cuts = [min(reversed(interval), key=lambda index: live_after[index]) for interval in _intervals(steps)]
    kept = {y.producer for start, stop, y in lives if any(start <= cut < stop for cut in cuts)}
    return [node for node in forward if node not in kept]


def _intervals(places: Sequence[int]) -> list[Sequence[int]]:
    longest = math.ceil(math.sqrt(2 * len(places)))
    starts = [start for start in accumulate(range(longest, 0, -1), initial=0) if start < len(places)]
    return [places[start:stop] for start, stop in zip(starts, [*starts[1:], len(places)], strict=False)]


_MODES: dict[Mode, Callable[[Graph, list[Node]], list[Node]]] = {
    "standard": _standard,
    "norms": _norms,
    "all": _all,
    "pipeline": _pipeline,
}


def _clone_for_gradients(graph: Graph, marked: set[Node], mirror: int) -> None:
    """`mirror` is the sum of a forward stage and its backward stage."""
    twins: dict[Value, Value] = {}
    gradients: set[Node] = set()
    latest: Node | None = None

    def is_due(x: Value, reader: Node) -> bool:
        """A tensor from another IPU or stage is what enters this one, and so is kept."""
        if not (node := x.producer) or node not in marked or node.settings.ipu != reader.settings.ipu:
            return False
        return stage_of(node) + stage_of(reader) == mirror

    def clone(wanted: Value, reader: Node) -> None:
        stack = [wanted]
        while stack:
            node = stack[-1].producer
            assert node
            if missing := [x for x in node.inputs if x not in twins and is_due(x, reader)]:
                stack += missing
            elif stack.pop() not in twins:
                b = Builder(graph, added_by="Recompute").like(node, f"{node.name}_recomputed")
                b = b.with_settings(stage=reader.settings.stage, backward=True, recompute=None)
                inputs = [twins[x] if is_due(x, reader) else x for x in node.inputs]
                outputs = [Tag(Kind.RECOMPUTED, y, suffix="__re") for y in node.outputs]
                made = b.but(position=reader.position).node(node.op, *inputs, outputs=outputs)
                twins.update(zip(node.outputs, made.outputs, strict=True))
                waits = any(x.kind is Kind.RECOMPUTED for x in inputs)
                if latest and not waits:  # or it could run at once, and nothing would be saved
                    graph.constrain(latest, made)

    for node in graph.sorted(key=lambda node: (stage_of(node), node.position)):
        if node.settings.backward and node.settings.context is Context.NORMAL:
            for index, x in enumerate(node.inputs):
                if is_due(x, node):
                    clone(x, node)
                    graph.set_input(node, index, twins[x])
            if any(x.kind is Kind.GRADIENT or x.producer in gradients for x in node.inputs):
                gradients.add(node)
                latest = node if node.settings.priority == 0 and node.op.updates is None else latest

"""The program of a pipeline: each stage is a function, and each cycle calls the active ones, then the copies.

cycle     0 1 | 2 3 4 | 5 6
stage 0   a b | c d e |             Stage s handles micro-batch c - s in cycle c. The IPUs work side by
stage 1     a | b c d | e           side, and meet at the copies. The steady state is a loop, so the
stage 2       | a b c | d e         program's size does not depend on the number of micro-batches.
         fill  steady   drain
"""

from collections.abc import Iterable, Sequence
from itertools import groupby

from ipusim import ops, tile, tilelib
from ipusim.ir import Context, Graph, Node, Role, Value
from ipusim.opx.anchors import Anchor
from ipusim.opx.collective import grow_in_buckets
from ipusim.opx.lowering import Lowering
from ipusim.opx.transfer import landing
from ipusim.origin import Origin
from ipusim.passes.multi.pipeline import first_stage, stage_count
from ipusim.tile import Tensor

FILL, STEADY_STATE, DRAIN, UPDATE = "fill", "steady state", "drain", "update"


def lower_pipeline(g: Lowering, graph: Graph, anchors: Sequence[Anchor], depth: int) -> None:
    """Append the cycles that take `depth` micro-batches through the nodes of the normal context."""
    nodes = [node for node in graph if node.settings.context is Context.NORMAL]
    for node in nodes:
        if node.settings.stage is None:
            g.grow(node)
    builder = _Stages(g, graph, nodes, anchors)
    stages = [builder.stage(number) for number in range(stage_count(graph))]
    copies = builder.copies()

    def cycles(actives: Iterable[Sequence[tile.Call]]) -> list[tile.Program]:
        return [call for active in actives for call in (*active, copies)]

    for count, origin, ipu in g.counts.values():
        with g.working_for(origin, ipu):
            g.append(tile.Copy(tile.full((), 0, count.dtype), count, "the pipeline starts afresh"))
    ramp = range(1, len(stages))
    steady = tile.Repeat(depth - len(ramp), tile.Sequence(cycles([stages])))
    g.append(
        tile.Sequence(cycles(stages[:active] for active in ramp), phase=FILL),
        tile.Sequence([steady], phase=STEADY_STATE),
        tile.Sequence(cycles(stages[done:] for done in ramp), phase=DRAIN),
    )


class _Stages:
    def __init__(self, g: Lowering, graph: Graph, nodes: Sequence[Node], anchors: Sequence[Anchor]) -> None:
        self._g, self._graph, self._anchors = g, graph, anchors
        self._nodes: dict[int | None, list[Node]] = {}
        self._last_on: dict[int | None, int] = {}
        for node in nodes:
            self._nodes.setdefault(node.settings.stage, []).append(node)
            if node.settings.stage is not None:
                self._last_on[node.input_ipu(0) if node.inputs else node.settings.ipu] = node.settings.stage
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._reasons: list[str] = []

    def stage(self, number: int) -> tile.Call:
        g = self._g
        due = [anchor for anchor in self._anchors if self._stage_of(anchor.value) == number]
        with g.sequence() as body:
            for x in self._graph.inputs:
                if first_stage(x) == number:
                    g.stream_in(self._graph, x)
            for sends, nodes in groupby(self._nodes.get(number, ()), lambda x: isinstance(x.op, ops.IpuCopy)):
                if sends:
                    for node in nodes:
                        self._send(node)
                    continue
                for grown in grow_in_buckets(g, self._graph, nodes):
                    for anchor in [each for each in due if each.value.producer in grown]:
                        due.remove(anchor)
                        anchor.record()
            for anchor in due:
                anchor.record()
            if number in g.counts:
                count, origin, ipu = g.counts[number]
                with g.working_for(origin, ipu):
                    tilelib.map_in_place(g, lambda done: done + 1, count, name=count.name)
        return tile.Call(tile.Function(f"stage {number}", body, stage=number))

    def copies(self) -> tile.Call:
        """All at once, in every cycle. What an idle stage sends is never read."""
        steps: list[tile.Program] = [tile.Copy.of_pairs(self._pairs, "; ".join(self._reasons))]
        origin = Origin("stage copies", "IpuCopy", added_by="Pipeline")
        return tile.Call(tile.Function(origin.name, tile.Sequence(steps * bool(self._pairs), origin)))

    def _send(self, node: Node) -> None:
        g, op, x = self._g, node.op, self._g.tensor(node.inputs[0])
        assert isinstance(op, ops.IpuCopy)
        with g.working_for(node.origin, op.sources[0]):
            arriving = {variable for _, y in self._pairs for variable in y.variables()}
            if not arriving.isdisjoint(x.variables()):
                reason = "the exchange that sends it on also brings the next micro-batch's"
                x = tilelib.copy(g, x.before_broadcast(), f"{x.name}/out", reason).broadcast(x.shape)
            g.tensors[node.output], pairs = landing(g, x, node.output.name, op.sources[0], op.destination)
        self._pairs += pairs
        self._reasons += [op.reason] * len(pairs)

    def _stage_of(self, x: Value) -> int | None:
        """Where an anchor is recorded. A weight is recorded late, to show its update."""
        if x.producer and x.producer.settings.context is Context.ACCUMULATE_OUTER:
            return None
        in_loop = x.producer and x.producer.settings.context is Context.NORMAL
        if x.role is Role.INPUT or (in_loop and x.producer and x.producer.settings.stage is not None):
            return first_stage(x)
        return self._last_on.get(x.ipu, 0)

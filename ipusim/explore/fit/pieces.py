"""A model as a chain of pieces that cannot be split. Cut c lies before piece c."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ipusim import ops
from ipusim.compiler.compile import Compilation
from ipusim.compiler.options import Options
from ipusim.ir import Node, Role, Value
from ipusim.onnx_io import Source
from ipusim.origin import Origin
from ipusim.passes.multi.balance import Chain
from ipusim.passes.multi.estimate import size_bytes
from ipusim.passes.multi.placement import Placement, place_by_split, streamed_nodes
from ipusim.passes.multi.stages import stage_of


class Split(NamedTuple):
    stage_ipus: tuple[int, ...]
    cuts: tuple[int, ...]  # from 0 to the number of pieces


class Tie(NamedTuple):
    """A trained weight that several pieces read."""

    weight: Value
    pieces: list[int]


class Pieces:
    def __init__(self, model: Source, keywords: Mapping[str, Any]) -> None:
        job = Compilation(model, Options.of(keywords))
        job.run_passes(last="SetPrecision")
        graph, positions = job.graph, job.distribution.positions
        self.options, self.estimator = job.options, job.distribution.estimator()
        by_attributes = max((node.settings.ipu or 0 for node in graph), default=0) + 1
        self.ipus = job.options.ipus or max(job.distribution.ipus, by_attributes)
        self.node_count = len(graph)
        self._chain = cache(lambda pipelined: Chain(graph, positions, self.estimator, pipelined))
        streamed = streamed_nodes(graph)
        self.names = list(job.options.split or (self._chain(False).names if streamed else ()))
        """Of the node that starts each piece but the first."""
        if len(graph):
            place_by_split(graph, Placement(tuple(self.names), (0,) * len(self)), positions)

        nodes = graph.sorted()
        self._numbers = {name: stage_of(node) for node in nodes for name in (node.name, *node.origin.sources)}
        self._streams = {x.name: min(map(stage_of, x.consumers), default=0) for x in graph.inputs}
        self._streams |= {name: stage_of(y.producer) for name, y in graph.outputs.items() if y.producer}
        self.forward_names = {node.name for node in nodes}
        self.first_name = streamed[0].name if streamed else graph.name

        changes = np.zeros(len(self) + 1)
        for y in (y for node in streamed for y in node.outputs if y.consumers):
            assert y.producer
            changes[stage_of(y.producer) + 1] += size_bytes(y)
            changes[max(map(stage_of, y.consumers)) + 1] -= size_bytes(y)
        self.crossing_bytes = changes.cumsum()
        """At each cut."""
        varying = set(streamed)
        weights = (x for x in graph.values.values() if x.role is Role.VARIABLE)
        readers = {x: list(_readers(x, varying)) for x in weights}
        ties = (Tie(x, sorted(set(map(stage_of, nodes)))) for x, nodes in readers.items())
        self.ties = [tie for tie in ties if len(tie.pieces) > 1]
        groups = [*(_serializable([node]) for node in streamed), *map(_serializable, readers.values())]
        self.serializable = {name: group for group in groups for name in group}
        """Each matmul and gather, with all that read the same weight."""

    def __len__(self) -> int:
        return len(self.names) + 1

    def of(self, origin: Origin) -> int | None:
        """The piece that a step or a variable works for."""
        numbers = [self._numbers[name] for name in origin.sources if name in self._numbers]
        return max(numbers) if numbers else self._streams.get(origin.name, self._numbers.get(origin.name))

    def name(self, piece: int) -> str:
        return self.names[piece - 1] if piece else self.first_name

    def first_guesses(self, ipus: int, pipelined: bool) -> list[Split]:
        """For each order of IPUs that is worth trying, the automatic split. The best comes first."""
        options = self.options
        if options.split:
            stage_ipus = tuple(options.stage_ipus or range(len(self)))
            return [Split(stage_ipus, tuple(range(len(self) + 1)))]
        if options.stage_ipus:
            return self._guesses([tuple(options.stage_ipus)], pipelined)
        for count in range(min(ipus, len(self)), 1, -1):
            orders = [tuple(range(count)), (*range(count), 0)][: 1 + bool(self.ties)]
            usable = [order for order in orders if not pipelined or self.fills(len(order))]
            if guesses := self._guesses(usable, pipelined):
                return guesses
        return [] if pipelined else [Split((0,), (0, len(self)))]

    def fills(self, stages: int) -> bool:
        """Whether the micro-batches fill a pipeline of these forward stages."""
        options = self.options
        if not options.optimizer:
            return options.iterations >= stages
        stale_weights = options.stale_weights and options.accumulation == 1
        return (options.iterations if stale_weights else options.accumulation) >= 2 * stages - 1

    def keywords(self, split: Split) -> dict[str, Any]:
        if len(split.stage_ipus) == 1 and self.ipus == 1:
            return {}
        return {"split": [self.name(cut) for cut in split.cuts[1:-1]], "stage_ipus": list(split.stage_ipus)}

    def _guesses(self, orders: list[tuple[int, ...]], pipelined: bool) -> list[Split]:
        scored = sorted((*self._chain(pipelined).best_cuts(order), order) for order in orders)
        return [Split(order, tuple(cuts)) for score, cuts, order in scored if score < np.inf]


def _serializable(nodes: list[Node]) -> list[str]:
    chosen = (node for node in nodes if isinstance(node.op, ops.MatMul | ops.Gather))
    return [
        each.name if each.name in each.origin.sources else each.origin.sources[-1]
        for each in chosen
        if each.origin.sources
    ]


def _readers(weight: Value, streamed: set[Node]) -> Iterator[Node]:
    """Directly, or in another form such as its transpose."""
    stack, seen = list(weight.consumers), set()
    while stack:
        if (node := stack.pop()) in streamed:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += node.successors()

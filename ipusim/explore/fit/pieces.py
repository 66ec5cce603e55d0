"""A model's chain of pieces, as a search needs it: its IPUs, and the splits to start from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ipusim.compiler import pieces
from ipusim.compiler.distribution import Partition, estimator
from ipusim.compiler.options import Options
from ipusim.decoder.either import Subject, compilation_of
from ipusim.passes.multi.balance import balanced_splits
from ipusim.passes.multi.chain import Chain, Split
from ipusim.passes.multi.placement import Placement, place_by_split


class Pieces(pieces.Pieces):
    def __init__(self, model: Subject, keywords: Mapping[str, Any]) -> None:
        job = compilation_of(model, Options.of(keywords))
        job.run_passes(last="AssumeTrips")
        graph, positions = job.graph, job.graph.facts(Partition).positions
        self.options, self.estimator = job.options, estimator(job.options, job.target)
        by_attributes = max((node.settings.ipu or 0 for node in graph), default=0) + 1
        self.ipus = job.options.ipu_groups or max(graph.facts(Partition).ipus, by_attributes)
        """As placement counts them: each is a group of `tensor_parallel`."""

        if split := tuple(self.options.split):  # which refuses a bad one
            place_by_split(graph, Placement(split, (0,) * (len(split) + 1)), positions)
        chain = Chain(graph, positions, split, pipelined=keywords.get("pipeline") is not False)
        if len(chain) < self.ipus and not self.options.pipeline:  # its state may rule out a pipeline alone
            chain = Chain(graph, positions, split)
        super().__init__(chain)

    def name(self, piece: int) -> str:
        chain = self.chain
        return [chain.streamed[0].name if chain.streamed else chain.graph.name, *chain.names][piece]

    def first_guesses(self, pipelined: bool) -> list[Split]:
        """For each order of IPUs that is worth trying, the automatic split. The best comes first."""
        options, count = self.options, len(self.chain)
        if options.split:
            return [Split(tuple(options.stage_ipus or range(count)), tuple(range(count + 1)))]
        costs = self.estimator.costs(self.chain, pipelined)
        if options.stage_ipus:
            return balanced_splits(costs, [tuple(options.stage_ipus)])
        for ipus in range(min(self.ipus, count), 1, -1):
            usable = [order for order in self.chain.orders(ipus) if not pipelined or self.fills(len(order))]
            if guesses := balanced_splits(costs, usable):
                return guesses
        return [] if pipelined else [Split((0,), (0, count))]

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
        return {name: list(value) for name, value in vars(self.chain.placement(split)).items()}

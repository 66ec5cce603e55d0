"""The partitioner: the slowest IPU as fast as possible, with each IPU's memory in bounds.

chain       the graph as pieces that are never split
costs       what a stage, and a whole split, would cost, given the costs of the pieces
estimate    those costs from shapes alone. `ipusim.fit` measures them instead
balance     the best split by those costs: tables hold every run of pieces, and dynamic programming cuts
candidates  the runners-up, for a caller that can profile several splits
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error, listed
from ipusim.ir import Graph
from ipusim.passes.multi.chain import Chain, Split
from ipusim.passes.multi.costs import Costs
from ipusim.passes.multi.estimate import Estimator
from ipusim.passes.multi.placement import Placement


def balance(
    graph: Graph,
    positions: Mapping[str, int],
    estimator: Estimator,
    ipus: int,
    stage_ipus: Sequence[int] = (),
    pipelined: bool = False,
    most_stages: float = np.inf,
) -> Placement:
    """The automatic split. It has more than `most_stages` only if there is no other."""
    chain = Chain(graph, positions, pipelined=pipelined)
    orders = [tuple(stage_ipus)] if stage_ipus else chain.orders(ipus)
    if len(orders[0]) > len(chain):
        has_state = pipelined and any(x.is_state for x in graph.values.values())
        why = ", since a pipeline must read and update each state in one stage" if has_state else ""
        raise Error(
            f"the model can be cut into at most {len(chain)} stages, not {len(orders[0])}{why}; "
            "use fewer IPUs, or give the others to replicas"
        )
    if not (splits := balanced_splits(estimator.costs(chain, pipelined), orders)):
        tied = listed(repr(tie.weight.name) for tie in chain.ties if tie.is_trained)
        raise Error(
            f"no split over {ipus} IPUs keeps each of the tied weights {tied} on one IPU, as a pipeline "
            "needs; give split and stage_ipus, or turn pipeline off"
        )
    return chain.placement(min(splits, key=lambda split: len(split.stage_ipus) > most_stages))


def balanced_splits(costs: Costs, orders: Iterable[tuple[int, ...]], saved: float = 0) -> list[Split]:
    """One for each order of IPUs that is possible, best first, were each tile `saved` bytes emptier."""
    scored = sorted((*_Balancer(costs, order, saved).best_cuts(), order) for order in orders)
    return [Split(order, tuple(cuts)) for score, cuts, order in scored if score < np.inf]


class _Table(NamedTuple):
    """A stage's cycles for a micro-batch, and its bytes, by the two cuts round it."""

    cycles: Array
    bytes: Array


class _Balancer:
    def __init__(self, costs: Costs, stage_ipus: tuple[int, ...], saved: float) -> None:
        self._costs, self._stage_ipus = costs, stage_ipus
        self._taken = costs.reserved(max(stage_ipus) + 1) - saved
        pieces = costs.pieces
        self._whole = max(float((pieces.forward + pieces.again + pieces.backward).sum()), 1)

        cuts = np.arange(len(costs.chain) + 1)
        links = costs.link_cycles(costs.chain.crossing_bytes) / 2  # the neighbour bears the other half
        at_edges = np.where(cuts[:, None] < cuts, links[:, None] + links, np.inf)
        sharing = at_edges + costs.every_run.update / costs.regime.micro_batches
        alone = sharing + self._parting_cycles(cuts)

        @cache
        def table(number: int, is_alone: bool) -> _Table:
            stage = costs.stage(costs.every_run, number, len(stage_ipus))
            cycles = stage.forward + stage.backward + (alone if is_alone else sharing)
            return _Table(cycles, stage.held + stage.passing)

        self._tables = [
            table(number if costs.regime.stages_differ else 0, stage_ipus.count(ipu) == 1)
            for number, ipu in enumerate(stage_ipus)
        ]

    def best_cuts(self) -> tuple[float, list[int]]:
        """The score, lower for better, and the cuts from the start of the chain to its end."""
        order = self._stage_ipus
        # At first, the stages of one IPU get equal shares. Then each in turn adapts to what the others took.
        loads, known = [], dict[Hashable, Array]()
        for ipu, (cycles, size) in zip(order, self._tables, strict=True):
            if (key := (id(cycles), sharers := order.count(ipu), self._taken[ipu])) not in known:
                known[key] = self._load(ipu, cycles * sharers, size * sharers)
            loads.append(known[key])
        score, cuts = _cheapest(loads)
        sharing = [stage for stage, ipu in enumerate(order) if order.count(ipu) > 1]
        for free in sharing * 2 if score < np.inf else ():
            trial = list(loads)
            for stage in sharing:
                trial[stage] = self._shared_load(stage, free, cuts)
            score, cuts = _cheapest(trial)
        return score, cuts

    def _shared_load(self, stage: int, free: int, cuts: Sequence[int]) -> Array:
        """Of the stages that share an IPU, all but `free` keep their cuts. One bears the IPU's load."""
        ipu, table = self._stage_ipus[stage], self._tables[stage]
        sharers = [each for each, its_ipu in enumerate(self._stage_ipus) if its_ipu == ipu]
        fixed = [[x[cuts[i], cuts[i + 1]] for x in self._tables[i]] for i in sharers if i != free]
        cycles, size = np.sum(fixed, axis=0)
        if stage == free:
            return self._load(ipu, table.cycles + cycles, table.bytes + size)
        load = np.full_like(table.cycles, np.inf)
        bears = stage == sharers[0] and free not in sharers
        load[cuts[stage], cuts[stage + 1]] = self._load(ipu, cycles, size) if bears else 0
        return load

    def _load(self, ipu: int, cycles: Array, size: Array) -> Array:
        """Memory counts only once it is short, and then for far more than time."""
        costs = self._costs
        overflow = np.maximum(size - (costs.room - self._taken[ipu]), 0)
        penalty = overflow / (costs.room * costs.uncertainty) + 1
        load = cycles / self._whole * penalty * penalty * penalty
        for _ in range(3):  # the sum of the eighth powers stands for the largest, and still ranks the others
            load *= load
        return np.asarray(load)

    def _parting_cycles(self, cuts: Array) -> Array:
        """Of a stage that holds only some readers of a tied weight."""
        cycles = np.zeros((len(cuts), len(cuts)))
        for tie in self._costs.chain.ties:
            before = np.searchsorted(tie.pieces, cuts)
            inside = before - before[:, None]
            cycles[(inside > 0) & (inside < len(tie.pieces))] += self._costs.parting_cycles(tie)
        return cycles


def _cheapest(loads: Sequence[Array]) -> tuple[float, list[int]]:
    best, origins = loads[0][0], []
    for load in loads[1:]:
        totals = best[:, None] + load
        origins.append(totals.argmin(axis=0))
        best = totals[origins[-1], np.arange(len(best))]
    cuts = [len(best) - 1]
    for origin in reversed(origins):
        cuts.append(int(origin[cuts[-1]]))
    return float(best[-1]), [0, *reversed(cuts)]

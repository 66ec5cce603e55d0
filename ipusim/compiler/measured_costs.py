"""Share out one profile's cycles and bytes among the pieces, for the partitioner to weigh other splits."""

from collections import Counter

import numpy as np

from ipusim.compiler.options import Options
from ipusim.compiler.pieces import Pieces
from ipusim.passes.multi.chain import Split
from ipusim.passes.multi.costs import Costs, PieceCosts, Regime
from ipusim.profile import records
from ipusim.profile.figures import Figures

_GROWING_CODE = ("control code", "exchange code", "vertex state")  # vertex code is shared by equal layers
_UNCERTAINTY = 0.01  # of a tile


def measured_costs(pieces: Pieces, options: Options, split: Split, profile: Figures) -> Costs:
    """Exact at the split that was profiled."""
    shares, target = _Shares(pieces, options, split, profile), profile.target
    shares.add_cycles()
    for ipu in set(split.stage_ipus):
        shares.add_bytes(ipu)
    costs = Costs(pieces.chain, target, shares.regime, shares.costs, target.tile_bytes, _UNCERTAINTY)
    return costs.calibrated(split, profile.cycles.total, profile.peak_bytes.max(axis=1))


class _Shares:
    def __init__(self, pieces: Pieces, options: Options, split: Split, profile: Figures) -> None:
        self._pieces, self._profile, self._stage_count = pieces, profile, len(split.stage_ipus)
        accumulates = options.accumulation > 1
        micro_batches = options.accumulation if accumulates else options.iterations
        self._updates = options.iterations if accumulates else 1
        self.regime = Regime(
            bool(options.optimizer), options.pipeline, bool(options.recompute), micro_batches
        )
        self.costs = PieceCosts.zeros(len(pieces.chain))

        self._stages = np.repeat(np.arange(self._stage_count), np.diff(split.cuts))
        self._ipus = np.array(split.stage_ipus)[self._stages]
        self._owners = [pieces.of(x.origin) for x in profile.variables]
        steps = profile.steps
        self._read_backward = {n for s in steps if s.origin.added_by == "Autodiff" for n in s.variables}
        self._step_counts = Counter((pieces.of(step.origin), ipu) for step in steps for ipu in step.ipus)

    def add_cycles(self) -> None:
        costs, last = self.costs, self._stage_count - 1
        training, pipelined, recomputed, micro_batches = self.regime
        for step in self._profile.steps:
            if (piece := self._pieces.of(step.origin)) is None or step.links:
                continue
            cycles = step.executions * step.cycles.total / self._updates
            is_early = pipelined and (step.stage or 0) < last
            if step.executions < micro_batches * self._updates:
                costs.update[piece] += cycles
            elif step.origin.added_by == "Recompute":
                costs.again[piece] += cycles / micro_batches
            elif not training or is_early or step.origin.name in self._pieces.forward_names:
                costs.forward[piece] += cycles / micro_batches
            else:
                costs.backward[piece] += cycles / micro_batches
        if pipelined and recomputed:  # the last stage does not, but its pieces may move
            np.copyto(costs.again, costs.forward, where=self._stages == last)

    def add_bytes(self, ipu: int) -> None:
        costs, profile = self.costs, self._profile
        tile = profile.tile(ipu, int(profile.peak_bytes[ipu].argmax()))
        own = np.flatnonzero(self._ipus == ipu).tolist()
        counts = np.array([self._step_counts[piece, ipu] for piece in own])
        code = sum(tile.categories.get(name, 0) for name in _GROWING_CODE)
        costs.stored[own] += code * counts / max(counts.sum(), 1)

        stashed, changes, births = np.zeros_like(costs.kept), np.zeros(len(profile.moments) + 1), []
        for number in np.flatnonzero(tile.variable_bytes).tolist():
            x, piece, size = profile.variables[number], self._owners[number], tile.variable_bytes[number]
            if piece is None or self._ipus[piece] != ipu or x.origin.type == "IpuCopy":
                continue
            if x.category == records.STASHES:
                stashed[piece] += size / self.regime.slots(self._stages[piece], self._stage_count)
            elif x.always_live:
                costs.stored[piece] += size
            elif number in self._read_backward and self._waits(x):
                costs.kept[piece] += size
            else:
                changes[x.first] += size
                changes[x.last + 1] -= size
                births.append((piece, x.first))
        live = changes.cumsum()
        for piece, moment in births:
            costs.passing[piece] = max(costs.passing[piece], live[moment])
        if not self.regime.recomputed:
            np.maximum(costs.kept, stashed, out=costs.kept)

    def _waits(self, x: records.Variable) -> bool:
        if x.origin.added_by == "Recompute":
            return self.regime.pipelined  # a whole stage is computed again, before its first gradient
        return x.origin.name in self._pieces.forward_names and x.category == records.TEMPORARIES

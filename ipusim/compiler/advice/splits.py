"""Other places to cut a model, by the costs that its profile measured. `fit` searches with the same costs."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ipusim.compiler.distribution import Partition
from ipusim.compiler.measured_costs import measured_costs
from ipusim.compiler.options import Options
from ipusim.compiler.pieces import Pieces
from ipusim.passes.multi.balance import balanced_splits
from ipusim.passes.multi.candidates import Candidates
from ipusim.passes.multi.chain import Split
from ipusim.passes.multi.costs import Costs
from ipusim.profile.figures import Figures


class Forecast(NamedTuple):
    cycles: float  # of a run
    peak_bytes: float  # of the fullest tile


@dataclass(frozen=True)
class Splits:
    costs: Costs
    own: Split
    options: Options

    @staticmethod
    def of(pieces: Pieces, partition: Partition, options: Options, profile: Figures) -> Splits | None:
        """None if the file places its own nodes, or if a stage is less than one piece."""
        if partition.by_attributes:
            return None
        chain, positions = pieces.chain, partition.positions
        placement = partition.placement
        names, order = (placement.split, placement.stage_ipus) if placement else ((), (0,))
        starts = [positions[name] for name in chain.names]
        cuts = (0, *(bisect_left(starts, positions[name]) + 1 for name in names), len(chain))
        if min(np.diff(cuts)) < 1 or max(order) + 1 != profile.ipus:
            return None
        own = Split(tuple(order), cuts)
        return Splits(measured_costs(pieces, options, own, profile), own, options)

    @cached_property
    def best(self) -> tuple[dict[str, Any], Forecast] | None:
        """The fastest other split that fits, or else the one that comes closest."""
        if len(self.own.stage_ipus) == 1 or not (found := Candidates([self.costs], [self.own]).best()):
            return None
        if found.split == self.own:
            return None
        placement = self.costs.chain.placement(found.split)
        changes: dict[str, Any] = {"split": list(placement.split)}
        is_implied = placement.stage_ipus == tuple(self.options.stage_ipus or range(len(placement.split) + 1))
        if not is_implied:
            changes["stage_ipus"] = list(placement.stage_ipus)
        return changes, _forecast(self.costs, found.split)

    def pipelined(self, ipus: int, micro_batches: int, recomputed: bool) -> Forecast | None:
        """Of one update, or one run of inference. None if every split would part a tied weight."""
        regime = self.costs.regime._replace(
            pipelined=True, recomputed=recomputed, micro_batches=micro_batches
        )
        pieces = self.costs.pieces
        if recomputed and not self.options.recompute:
            pieces = replace(pieces, again=pieces.forward)
        costs = replace(self.costs, regime=regime, pieces=pieces)
        if ipus != max(self.own.stage_ipus) + 1:
            splits = balanced_splits(costs, costs.chain.orders(ipus))
        elif self.options.split:
            splits = [self.own]
        else:
            orders = [self.own.stage_ipus] if self.options.stage_ipus else costs.chain.orders(ipus)
            splits = balanced_splits(costs, orders)
        forecasts = (_forecast(costs, split) for split in splits)
        return next((each for each in forecasts if np.isfinite(each.cycles)), None)


def _forecast(costs: Costs, split: Split) -> Forecast:
    cycles, peak_bytes = costs.predict(split.stage_ipus, np.array([split.cuts]))
    return Forecast(float(cycles[0]), float(peak_bytes.max()))

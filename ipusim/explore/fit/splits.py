"""Find good splits by prediction alone: all of them where they are few, and else by evolving the best."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import combinations

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.explore.fit.costs import Costs, Prediction
from ipusim.explore.fit.pieces import Split

_FEW = 20_000  # splits; up to this many, all are predicted
_ROUNDS, _PARENTS, _CHILDREN = 24, 8, 320
_LATEST = 4  # profiles that predictions rest on
_OVERFLOW_WEIGHT = 100


class Candidates:
    """Splits with their predictions, each from the nearest profile of the same options."""

    def __init__(self, costs: Sequence[Costs], starts: Collection[Split], tile_bytes: int) -> None:
        self._costs, self._tile_bytes = costs[-_LATEST:], tile_bytes
        self._found: dict[tuple[int, ...], tuple[Ints, Prediction]] = {}
        for order in dict.fromkeys(start.stage_ipus for start in starts):
            seeds = np.array([start.cuts for start in starts if start.stage_ipus == order])
            cuts = self._promising(order, seeds)
            self._found[order] = cuts, self._predict(order, cuts)

    def best(self, saved: float = 0, tried: Collection[Split] = ()) -> tuple[Split, float, float] | None:
        """A split, its cycles and its overflow as a share of a tile, were each tile `saved` bytes emptier."""
        leaders = []
        for order, (cuts, prediction) in self._found.items():
            scores, overflow = self._scores(prediction, saved), self._overflow(prediction, saved)
            for row in np.argsort(scores, kind="stable")[: len(tried) + 1]:
                if (split := Split(order, tuple(cuts[row].tolist()))) not in tried and scores[row] < np.inf:
                    leaders.append((scores[row], split, float(prediction.cycles[row]), float(overflow[row])))
                    break
        return min(leaders)[1:] if leaders else None

    def _promising(self, order: tuple[int, ...], seeds: Ints) -> Ints:
        pieces, inner = int(seeds[0, -1]), len(order) - 1
        if math.comb(pieces - 1, inner) <= _FEW:
            return np.array([(0, *each, pieces) for each in combinations(range(1, pieces), inner)])
        # The fastest that fit, and the fastest of all, which some remedy may make fit.
        fitting = self._evolved(order, seeds, 0)
        return np.unique(np.vstack([fitting, self._evolved(order, fitting[:_PARENTS], np.inf)]), axis=0)

    def _evolved(self, order: tuple[int, ...], seeds: Ints, saved: float) -> Ints:
        """Best first. Moving a run of cuts together passes work between IPUs that are not neighbours."""
        random, stages, pieces = np.random.default_rng(0), len(order), seeds[0, -1]
        cuts, scores = seeds, self._scores(self._predict(order, seeds), saved)
        for _ in range(_ROUNDS):
            children = cuts[random.integers(min(len(cuts), _PARENTS), size=_CHILDREN)]
            for share in (1, 0.5, 0.25):  # of the children that get this move
                low, high = np.sort(random.integers(1, stages, size=(2, _CHILDREN, 1)), axis=0)
                reach = (pieces / stages) ** random.random((_CHILDREN, 1))
                distance = np.rint(reach * random.normal(size=reach.shape)) * (
                    random.random(reach.shape) < share
                )
                children += distance.astype(int) * (
                    (low <= np.arange(stages + 1)) & (np.arange(stages + 1) <= high)
                )
            children = children[(np.diff(children, axis=1) > 0).all(axis=1)]
            scores = np.append(scores, self._scores(self._predict(order, children), saved))
            cuts, firsts = np.unique(np.vstack([cuts, children]), axis=0, return_index=True)
            kept = np.argsort(scores[firsts], kind="stable")[:_CHILDREN]
            cuts, scores = cuts[kept], scores[firsts][kept]
        return cuts

    def _predict(self, order: tuple[int, ...], cuts: Ints) -> Prediction:
        costs = [each for each in self._costs if each.split.stage_ipus == order]
        if not costs:
            return self._costs[-1].predict(order, cuts)
        nearest = np.argmin([np.abs(cuts - each.split.cuts).sum(axis=1) for each in costs], axis=0)
        cycles, peak_bytes = np.empty(len(cuts)), np.empty((len(cuts), max(order) + 1))
        for number, each in enumerate(costs):
            if (rows := nearest == number).any():
                cycles[rows], peak_bytes[rows] = each.predict(order, cuts[rows])
        return Prediction(cycles, peak_bytes)

    def _overflow(self, prediction: Prediction, saved: float) -> Array:
        return np.asarray(np.maximum((prediction.peak_bytes.max(axis=1) - saved) / self._tile_bytes - 1, 0))

    def _scores(self, prediction: Prediction, saved: float) -> Array:
        """Whatever fits comes before whatever does not."""
        overflow = self._overflow(prediction, saved)
        return np.asarray(np.log1p(prediction.cycles) + _OVERFLOW_WEIGHT * (overflow + (overflow > 0)))

"""The splits worth profiling: all where they are few, and else the balanced ones and their neighbours.

Balancing sees one stage at a time. These are ranked by the prediction for the whole split, which also knows a
pipeline's fill and drain, and that IPUs without a pipeline take turns.
"""

import math
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.passes.multi.balance import balanced_splits
from ipusim.passes.multi.chain import Split
from ipusim.passes.multi.costs import Costs, Prediction

_FEW = 20_000  # splits; up to this many, all are predicted
_MOST_STEPS, _KEPT = 16, 100  # of a descent, and the neighbours that are kept from each step
_LONGEST_RUN = 4  # of cuts that move together
_SAMPLES = 4000
_OVERFLOW_WEIGHT = 100


class Candidate(NamedTuple):
    split: Split
    cycles: float
    overflow: float  # as a share of a tile


class Candidates:
    def __init__(self, costs: Sequence[Costs], starts: Collection[Split]) -> None:
        """The costs that are exact nearest to a split predict it. `starts` give the orders of IPUs."""
        self._costs = costs
        self._found: dict[tuple[int, ...], tuple[Ints, Prediction]] = {}
        for order in dict.fromkeys(start.stage_ipus for start in starts):
            cuts = self._promising(order, [start for start in starts if start.stage_ipus == order])
            self._found[order] = cuts, self._predict(order, cuts)

    def best(self, saved: float = 0, tried: Collection[Split] = ()) -> Candidate | None:
        """The best split that has not been `tried`, supposing that each tile needs `saved` bytes less."""
        leaders = []
        for order, (cuts, prediction) in self._found.items():
            scores, overflow = self._scores(prediction, saved), self._overflow(prediction, saved)
            for row in np.argsort(scores, kind="stable")[: len(tried) + 1]:
                if (split := Split(order, tuple(cuts[row].tolist()))) not in tried and scores[row] < np.inf:
                    leaders.append((scores[row], split, float(prediction.cycles[row]), float(overflow[row])))
                    break
        return Candidate(*min(leaders)[1:]) if leaders else None

    def _promising(self, order: tuple[int, ...], starts: Sequence[Split]) -> Ints:
        pieces, inner = len(self._costs[-1].chain), len(order) - 1
        if math.comb(pieces - 1, inner) <= _FEW:
            return np.array([(0, *each, pieces) for each in combinations(range(1, pieces), inner)])
        known, found = np.array([start.cuts for start in starts]), []
        for saved in (0, np.inf):  # the fastest that fit, and the fastest of all, which a remedy may make fit
            best_known = known[self._scores(self._predict(order, known), saved).argmin()]
            balanced = (np.array(x.cuts) for x in balanced_splits(self._costs[-1], [order], saved))
            found += [self._descent(order, cuts, saved) for cuts in (best_known, *balanced)]
        return np.unique(np.vstack(found), axis=0)

    def _descent(self, order: tuple[int, ...], cuts: Ints, saved: float) -> Ints:
        """Step to the best neighbour until there is no better. Returns the best that were seen on the way."""
        seen = []
        for _ in range(_MOST_STEPS):
            for neighbours in (_shifted, _recut):  # the second are many, so they wait until the first fail
                near = np.vstack([cuts, neighbours(cuts)])
                near = near[(np.diff(near, axis=1) > 0).all(axis=1)]
                ranking = np.argsort(self._scores(self._predict(order, near), saved), kind="stable")
                seen.append(near[ranking[:_KEPT]])
                if ranking[0] != 0:
                    cuts = near[ranking[0]]
                    break
            else:
                break
        return np.vstack(seen)

    def _predict(self, order: tuple[int, ...], cuts: Ints) -> Prediction:
        exact = [(x, x.exact_at.cuts) for x in self._costs if x.exact_at and x.exact_at.stage_ipus == order]
        if not exact:
            return self._costs[-1].predict(order, cuts)
        nearest = np.argmin([np.abs(cuts - at).sum(axis=1) for _, at in exact], axis=0)
        cycles, peak_bytes = np.empty(len(cuts)), np.empty((len(cuts), max(order) + 1))
        for number, (costs, _) in enumerate(exact):
            if (rows := nearest == number).any():
                cycles[rows], peak_bytes[rows] = costs.predict(order, cuts[rows])
        return Prediction(cycles, peak_bytes)

    def _overflow(self, prediction: Prediction, saved: float) -> Array:
        fullest = prediction.peak_bytes.max(axis=1) - saved
        return np.asarray(np.maximum(fullest / self._costs[-1].room - 1, 0))

    def _scores(self, prediction: Prediction, saved: float) -> Array:
        """Whatever fits comes before whatever does not."""
        overflow = self._overflow(prediction, saved)
        return np.asarray(np.log1p(prediction.cycles) + _OVERFLOW_WEIGHT * (overflow + (overflow > 0)))


def _shifted(cuts: Ints) -> Ints:
    """One cut moves anywhere. Or a run of cuts moves together, which passes work to a distant IPU."""
    numbers, last = np.arange(len(cuts)), len(cuts) - 1
    reach = int(cuts[-1]) // last
    strides = [sign << n for n in range(reach.bit_length()) for sign in (-1, 1)]
    moves = []
    for first in range(1, last):
        distances = np.arange(cuts[first - 1] + 1, cuts[first + 1]) - cuts[first]
        moves.append(np.outer(distances, numbers == first))
        for end in range(first + 2, min(first + _LONGEST_RUN, last) + 1):
            moves.append(np.outer(strides, (first <= numbers) & (numbers < end)))
    return np.asarray(cuts + np.vstack(moves))


def _recut(cuts: Ints) -> Ints:
    """A seeded sample in which every cut may move by its own distance, far or near."""
    random, inner = np.random.default_rng(0), len(cuts) - 2
    reach = (cuts[-1] / (inner + 1)) ** random.random((_SAMPLES, 1))
    moving = random.random((_SAMPLES, inner)) < _LONGEST_RUN / inner
    distances = np.rint(reach * random.normal(size=moving.shape)).astype(int) * moving
    return np.asarray(cuts + np.pad(distances, ((0, 0), (1, 1))))

"""Share out one profile's cycles and bytes among the pieces, and from those predict other splits."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.explore.fit.pieces import Pieces, Split
from ipusim.passes.multi.estimate import size_bytes
from ipusim.profile import Profile, records

_GROWING_CODE = ("control code", "exchange code", "vertex state")  # vertex code is shared by equal layers


class Prediction(NamedTuple):
    cycles: Array  # by candidate
    peak_bytes: Array  # by [candidate, ipu]


class Costs:
    """Exact at the split that was profiled. Bytes are those of each IPU's fullest tile."""

    def __init__(self, pieces: Pieces, profile: Profile, split: Split, pipelined: bool, recomputed: bool):
        self.split, self._pieces, self._pipelined, self._recomputed = split, pieces, pipelined, recomputed
        options = pieces.options
        self._training, self._tiles = options.optimizer is not None, profile.target.tiles
        accumulates = options.accumulation > 1
        self._depth = options.accumulation if accumulates else options.iterations
        self._updates = options.iterations if accumulates else 1
        self._stages = np.repeat(np.arange(len(split.stage_ipus)), np.diff(split.cuts))
        self._ipus = np.array(split.stage_ipus)[self._stages]

        # Cycles of a micro-batch, or of an update.
        self._forward, self._again, self._backward, self._update = np.zeros((4, len(pieces)))
        # Bytes that are always there, that wait for the backward pass, and that come and go.
        self.stored, self._kept, self.passing = np.zeros((3, len(pieces)))
        self._share_cycles(profile)
        self._share_bytes(profile)
        self._most_passing = np.maximum.accumulate(
            np.triu(np.tile(np.append(0, self.passing), (len(pieces) + 1, 1)), 1), axis=1
        )

        own = self._uncorrected(split.stage_ipus, np.array([split.cuts]))
        self._scale = profile.cycles.total / max(own.cycles[0], 1)
        self.unexplained = profile.peak_bytes.max(axis=1)[: own.peak_bytes.shape[1]] - own.peak_bytes[0]
        """By IPU: mostly stacks and vertex code."""

    def predict(self, stage_ipus: tuple[int, ...], cuts: Ints) -> Prediction:
        """For each row of cuts."""
        cycles, peak_bytes = self._uncorrected(stage_ipus, cuts)
        same_ipus = peak_bytes.shape[1] == len(self.unexplained)
        return Prediction(
            cycles * self._scale, peak_bytes + (self.unexplained if same_ipus else self.unexplained.mean())
        )

    def _share_cycles(self, profile: Profile) -> None:
        pieces, last = self._pieces, len(self.split.stage_ipus) - 1
        for step in profile.steps:
            if (piece := pieces.of(step.origin)) is None or step.links:
                continue
            cycles = step.executions * step.cycles.total / self._updates
            if step.executions < self._depth * self._updates:
                self._update[piece] += cycles
            elif step.origin.added_by == "Recompute":
                self._again[piece] += cycles / self._depth
            elif (
                not self._training
                or step.origin.name in pieces.forward_names
                or (step.stage or 0) < last * self._pipelined
            ):
                self._forward[piece] += cycles / self._depth
            else:
                self._backward[piece] += cycles / self._depth
        if self._pipelined and self._recomputed:  # the last stage does not, but its pieces may move
            self._again = np.where(self._stages == last, self._forward, self._again)

    def _share_bytes(self, profile: Profile) -> None:
        variables, owners = profile.variables, [self._pieces.of(x.origin) for x in profile.variables]
        read_backward = {n for s in profile.steps if s.origin.added_by == "Autodiff" for n in s.variables}
        steps = Counter((self._pieces.of(step.origin), ipu) for step in profile.steps for ipu in step.ipus)
        stashed = np.zeros_like(self._kept)
        for ipu in set(self.split.stage_ipus):
            tile = profile.tile(ipu, int(profile.peak_bytes[ipu].argmax()))
            own = np.flatnonzero(self._ipus == ipu).tolist()
            counts = np.array([steps[piece, ipu] for piece in own])
            code = sum(tile.categories.get(name, 0) for name in _GROWING_CODE)
            self.stored[own] += code * counts / max(counts.sum(), 1)

            changes, births = np.zeros(len(profile.moments) + 1), []
            for number in np.flatnonzero(tile.variable_bytes).tolist():
                x, piece, size = variables[number], owners[number], tile.variable_bytes[number]
                if piece is None or self._ipus[piece] != ipu or x.origin.type == "IpuCopy":
                    continue
                if x.category == records.STASHES:
                    stashed[piece] += size / self._slots(self._stages[piece], len(self.split.stage_ipus))
                elif x.always_live:
                    self.stored[piece] += size
                elif number in read_backward and self._waits(x):
                    self._kept[piece] += size
                else:
                    changes[x.first] += size
                    changes[x.last + 1] -= size
                    births.append((piece, x.first))
            live = changes.cumsum()
            for piece, moment in births:
                self.passing[piece] = max(self.passing[piece], live[moment])
        if not self._recomputed:
            self._kept = np.maximum(self._kept, stashed)

    def _waits(self, x: records.Variable) -> bool:
        if x.origin.added_by == "Recompute":
            return self._pipelined  # a whole stage is computed again, before its first gradient
        return x.origin.name in self._pieces.forward_names and x.category == records.TEMPORARIES

    def _slots(self, stage: int, stages: int) -> int:
        """The micro-batches between a stage and its gradients."""
        return 2 * (stages - 1 - stage) + 1 if self._pipelined and self._training else 1

    def _uncorrected(self, stage_ipus: tuple[int, ...], cuts: Ints) -> Prediction:
        def by_stage(costs: Array) -> Array:
            return np.diff(np.append(0, costs.cumsum())[cuts], axis=1)

        pieces, stages = self._pieces, len(stage_ipus)
        on = np.eye(max(stage_ipus) + 1)[list(stage_ipus)]  # [stage, ipu]
        crossing = pieces.crossing_bytes[cuts[:, :-1]]
        forward, again, backward = map(by_stage, (self._forward, self._again, self._backward))
        links = pieces.estimator.link_cycles(1) * crossing
        if self._pipelined:
            again[:, -1] = 0
            loop = self._pipeline_cycles(forward, again + backward, links.max(axis=1), stage_ipus)
        else:
            loop = self._depth * (forward + again + backward + links).sum(axis=1)
        for weight, readers in pieces.ties:
            holders = np.array(stage_ipus)[(cuts[:, 1:, None] <= readers).sum(axis=1)]
            cost = (
                np.inf if self._pipelined else self._depth * pieces.estimator.link_cycles(size_bytes(weight))
            )
            loop = loop + np.where((holders != holders[:, :1]).any(axis=1), cost, 0)
        cycles = loop + (by_stage(self._update) @ on).max(axis=1)

        slots = np.array([self._slots(stage, stages) for stage in range(stages)])
        kept, entering = by_stage(self._kept), crossing / self._tiles
        always = by_stage(self.stored) + (entering * (1 + self._training) if self._pipelined else 0)
        passing = self._most_passing[cuts[:, :-1], cuts[:, 1:]]
        if not self._pipelined:
            always = always + kept
        elif self._recomputed:
            always, passing = always + entering * slots, passing + kept
        else:
            always = always + kept * slots
        return Prediction(cycles, always @ on + (passing[:, :, None] * on).max(axis=1))

    def _pipeline_cycles(
        self, forward: Array, backward: Array, copies: Array, stage_ipus: tuple[int, ...]
    ) -> Array:
        """Each cycle lasts as long as its busiest IPU."""
        work, order = forward, list(stage_ipus)
        if self._training:
            turn = forward[:, -1:] + backward[:, -1:]
            work, order = np.hstack([forward[:, :-1], turn, backward[:, -2::-1]]), order + order[-2::-1]
        loads = np.zeros((len(order), max(order) + 1, len(work)))
        loads[np.arange(len(order)), order] = work.T
        filling = loads.cumsum(axis=0)
        steady = filling[-1].max(axis=0)
        ramps = filling[:-1].max(axis=1).sum(axis=0) + (filling[-1] - filling[:-1]).max(axis=1).sum(axis=0)
        return np.asarray(
            ramps + (self._depth - len(order) + 1) * steady + (self._depth + len(order) - 1) * copies
        )

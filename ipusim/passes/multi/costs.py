"""What any split of a chain would cost, from the costs of its pieces: estimated, or measured by a profile."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.passes.multi.chain import Chain, Split, Tie
from ipusim.target import Target


class Regime(NamedTuple):
    """How the stages run."""

    training: bool
    pipelined: bool
    recomputed: bool
    micro_batches: int = 1  # in an update, or in a run

    @property
    def stages_differ(self) -> bool:
        """Whether a run of pieces costs more as one stage than as another."""
        return self.pipelined and (self.training or self.recomputed)

    def slots(self, stage: int | Ints, stages: int) -> int | Ints:
        """The micro-batches between a stage and its gradients."""
        return 2 * (stages - 1 - stage) + 1 if self.pipelined and self.training else 1


@dataclass(frozen=True)
class PieceCosts:
    """Arrays by piece. Bytes are those of an IPU's fullest tile."""

    forward: Array  # cycles of a micro-batch
    again: Array  # to recompute it
    backward: Array
    update: Array  # cycles of an update
    stored: Array  # bytes that are always there
    kept: Array  # that wait for the backward pass of a micro-batch
    passing: Array  # that come and go

    @staticmethod
    def zeros(pieces: int) -> PieceCosts:
        return PieceCosts(*np.zeros((7, pieces)))


class Runs(NamedTuple):
    """The costs of runs of pieces: as for one piece, and the bytes that enter."""

    forward: Array
    again: Array
    backward: Array
    update: Array
    stored: Array
    kept: Array
    passing: Array
    entering: Array


class Stage(NamedTuple):
    forward: Array
    backward: Array  # with any recomputation
    update: Array
    held: Array  # bytes, which add up over the stages of an IPU
    passing: Array  # bytes, of which only an IPU's largest count


class Prediction(NamedTuple):
    cycles: Array  # by candidate
    peak_bytes: Array  # by [candidate, ipu]


@dataclass(frozen=True, eq=False)
class Costs:
    chain: Chain
    target: Target
    regime: Regime
    pieces: PieceCosts
    room: float  # bytes of a tile that these costs may fill
    uncertainty: float  # of their bytes, as a share of that room

    exact_at: Split | None = None
    scale: float = 1  # of the cycles
    unexplained: Array = field(default_factory=lambda: np.zeros(1))  # bytes by IPU: stacks and vertex code

    def calibrated(self, split: Split, cycles: int, peak_bytes: Array) -> Costs:
        """Corrected so that they predict what this split was measured to cost."""
        own = self.predict(split.stage_ipus, np.array([split.cuts]))
        unexplained = peak_bytes[: own.peak_bytes.shape[1]] - own.peak_bytes[0]
        return replace(self, exact_at=split, scale=cycles / max(own.cycles[0], 1), unexplained=unexplained)

    def runs(self, first: Ints, last: Ints) -> Runs:
        """Of the pieces between two cuts. The arguments broadcast."""

        def total(by_piece: Array) -> Array:
            before = np.append(0, by_piece.cumsum())
            return np.asarray(before[last] - before[first])

        x = self.pieces
        cycles = total(x.forward), total(x.again), total(x.backward), total(x.update)
        sums = *cycles, total(x.stored), total(x.kept)
        return Runs(
            *sums, self._most_passing[first, last], self.chain.crossing_bytes[first] / self.target.tiles
        )

    @cached_property
    def every_run(self) -> Runs:
        """Tables by the two cuts."""
        cuts = np.arange(len(self.chain) + 1)
        return self.runs(cuts[:, None], cuts[None])

    def stage(self, runs: Runs, number: int | Ints, stages: int) -> Stage:
        """What the runs cost as stage `number`."""
        training, pipelined, recomputed, _ = self.regime
        slots, passing = self.regime.slots(number, stages), runs.passing
        if not pipelined:
            held = runs.kept
        elif recomputed:  # only the stage's inputs are stashed
            held, passing = runs.entering * (2 + slots), passing + runs.kept
        else:
            held = runs.entering * (1 + training) + runs.kept * slots
        recomputes = (number < stages - 1) | (not pipelined)  # a pipeline's last stage has no wait to bridge
        backward = runs.backward + runs.again * recomputes if recomputed else runs.backward
        return Stage(runs.forward, backward, runs.update, runs.stored + held, passing)

    def link_cycles(self, size: Array | int) -> Array:
        """Of passing these bytes to the next stage, and in training their gradient back."""
        target = self.target
        return np.asarray((1 + self.regime.training) * size / target.link_bytes_per_second * target.clock_hz)

    def parting_cycles(self, tie: Tie) -> float:
        """For a micro-batch, if its readers are on several IPUs. A pipeline cannot train such a weight."""
        is_refused = self.regime.pipelined and tie.is_trained
        return np.inf if is_refused else float(self.link_cycles(tie.weight.type.bytes))

    def reserved(self, ipus: int) -> Array:
        """The bytes on each IPU that no piece accounts for."""
        return self.unexplained if len(self.unexplained) == ipus else np.full(ipus, self.unexplained.mean())

    def predict(self, stage_ipus: tuple[int, ...], cuts: Ints) -> Prediction:
        """For each row of cuts."""
        stages, ipus, micro_batches = len(stage_ipus), max(stage_ipus) + 1, self.regime.micro_batches
        on = np.eye(ipus)[list(stage_ipus)]  # [stage, ipu]
        stage = self.stage(self.runs(cuts[:, :-1], cuts[:, 1:]), np.arange(stages), stages)
        links = self.link_cycles(self.chain.crossing_bytes[cuts[:, :-1]])
        if self.regime.pipelined:
            cycles = self._pipeline_cycles(stage, links.max(axis=1), stage_ipus)
        else:
            cycles = micro_batches * (stage.forward + stage.backward + links).sum(axis=1)
        for tie in self.chain.ties:
            holders = np.array(stage_ipus)[(cuts[:, 1:, None] <= tie.pieces).sum(axis=1)]
            is_parted = (holders != holders[:, :1]).any(axis=1)
            cycles += np.where(is_parted, micro_batches * self.parting_cycles(tie), 0)
        cycles += (stage.update @ on).max(axis=1)
        passing = [stage.passing[:, own > 0].max(axis=1, initial=0) for own in on.T]
        peak_bytes = stage.held @ on + np.stack(passing, axis=1)
        return Prediction(cycles * self.scale, peak_bytes + self.reserved(ipus))

    @cached_property
    def _most_passing(self) -> Array:
        """By the two cuts round a stage."""
        ending_at = np.append(0, self.pieces.passing)
        return np.maximum.accumulate(np.triu(np.tile(ending_at, (len(ending_at), 1)), 1), axis=1)

    def _pipeline_cycles(self, stage: Stage, copies: Array, stage_ipus: tuple[int, ...]) -> Array:
        """Each round of the pipeline lasts as long as its busiest IPU."""
        work, order, depth = stage.forward, list(stage_ipus), self.regime.micro_batches
        if self.regime.training:
            turn = stage.forward[:, -1:] + stage.backward[:, -1:]
            work, order = np.hstack([work[:, :-1], turn, stage.backward[:, -2::-1]]), order + order[-2::-1]
        same_ipu = np.equal.outer(order, order)
        filling = np.maximum.accumulate(work @ np.triu(same_ipu), axis=1)  # as the stages start, one by one
        draining = np.maximum.accumulate((work @ np.tril(same_ipu))[:, ::-1], axis=1)
        steady, ramps = filling[:, -1], (filling + draining)[:, :-1].sum(axis=1)
        return np.asarray(ramps + (depth - len(order) + 1) * steady + (depth + len(order) - 1) * copies)

"""The best mix of stages, tensor parallelism and replicas, by branch and bound.

It goes in rounds. First the most promising mixes get one profile each, and every profile tightens the bounds
on the rest. Then their searches go on, the likeliest first, and each only while it might still win.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ipusim.compiler.plan import Mix
from ipusim.decoder.either import Subject
from ipusim.errors import Error
from ipusim.explore.fit.bounds import Bounds
from ipusim.explore.fit.mixes import Job
from ipusim.explore.fit.pieces import Pieces
from ipusim.explore.fit.search import Clock, Search, Trial

_ROUND = 6  # mixes; a round that gains nothing is the last


class Outcome(NamedTuple):
    job: Job
    pieces: Pieces
    trial: Trial
    mixes: tuple[Mix, ...] = ()
    memory_cost: float = 0
    """The share of its time that the fastest profile, which did not fit, would save."""

    @property
    def cycles(self) -> float:
        """From one micro-batch to the next, over all replicas, and with the trial's caution."""
        return self.trial.caution * self.trial.profile.cycles.total / self.job.micro_batches

    @property
    def rank(self) -> tuple[float, float, int]:
        return self.trial.overflow, self.cycles, self.job.ipus * self.job.options.replicas


@dataclass(eq=False)
class _Entry:
    job: Job
    mix: Mix | None = None  # once it has been profiled, or refused
    has_failed: bool = False  # its whole search found nothing that fits


class Contest:
    def __init__(self, model: Subject, jobs: Sequence[Job], clock: Clock) -> None:
        self._model, self._clock, self._bounds = model, clock, Bounds()
        self._entries = [_Entry(job) for job in jobs]
        self._roomiest = (
            max(self._entries, key=lambda each: (each.job.ipus, each.job.stages, each.job.parts)),
            max(self._entries, key=lambda each: (each.job.ipus, each.job.shards, each.job.parts)),
        )
        self._best: Outcome | None = None
        self._least_unfit_cycles = self._most_stages = math.inf
        self._refusals: list[Error] = []

    def winner(self) -> Outcome:
        """The fastest that fits, or else the one that comes closest."""
        while self._gains_in_a_round():
            pass
        if not (best := self._best):
            raise self._refusals[0]
        entries = sorted(self._entries, key=lambda each: each.job is not best.job)
        mixes = [each.mix or _mix(each.job, self._objection(each) or "not reached") for each in entries]
        mixes[1:] = sorted(mixes[1:], key=lambda mix: (not mix.fits, -(mix.throughput or 0)))
        saved = 1 - self._least_unfit_cycles * best.trial.caution / (best.cycles or 1)
        return best._replace(mixes=tuple(mixes), memory_cost=0 if best.trial.overflow else max(saved, 0))

    def _gains_in_a_round(self) -> bool:
        begun: dict[_Entry, Search] = {}
        before = self._best
        wants_room = before is not None and before.trial.overflow > 0
        while len(begun) < _ROUND and (entry := self._next(wants_room)) and self._may_go_on():
            try:
                begun[entry] = search = Search(self._model, entry.job.keywords, self._clock)
            except Error as error:  # not every mix suits every model
                entry.mix = _mix(entry.job, f"refused: {error}")
                self._refusals.append(error)
            else:
                self._record(entry, search)
        for entry in sorted(begun, key=lambda each: begun[each].promise / each.job.micro_batches):
            search, rival = begun.pop(entry), self._cycles_to_beat
            if search.best.overflow and self._cannot_fit(entry):
                continue
            search.improve(rival * entry.job.micro_batches, self._is_last_resort(entry))
            entry.has_failed = search.best.overflow > 0 and rival == math.inf
            self._record(entry, search)
        return self._best is not before

    def _may_go_on(self) -> bool:
        """Before any profile, a whole round of refusals means that the fault is not in the mix."""
        return self._clock.allows_another() if self._best else len(self._refusals) < _ROUND

    def _next(self, wants_room: bool) -> _Entry | None:
        """The one that might be fastest, or after a round in which nothing fitted, the largest replica."""

        def order(entry: _Entry) -> tuple[float, ...]:
            job = entry.job
            speed = job.concurrency * job.shards
            return -job.ipus * wants_room, self._bounds.least_cycles(job), -speed, job.ipus

        waiting = (each for each in self._entries if not each.mix and not self._objection(each))
        return min(waiting, key=order, default=None)

    def _objection(self, entry: _Entry) -> str | None:
        if entry.job.stages > self._most_stages:
            return "more stages than the model has parts"
        if self._cannot_fit(entry):
            return "cannot fit"
        return "cannot be faster" if self._bounds.least_cycles(entry.job) >= self._cycles_to_beat else None

    def _is_last_resort(self, entry: _Entry) -> bool:
        """Until something fits, the largest replicas get a whole search, so that a plan comes close."""
        return entry in self._roomiest and self._cycles_to_beat == math.inf

    def _cannot_fit(self, entry: _Entry) -> bool:
        if self._is_last_resort(entry):
            return False
        job, failures = entry.job, (each.job for each in self._entries if each.has_failed)
        return self._bounds.is_too_small(job) or any(_has_more_room(each, job) for each in failures)

    @property
    def _cycles_to_beat(self) -> float:
        return self._best.cycles if self._best and not self._best.trial.overflow else math.inf

    def _record(self, entry: _Entry, search: Search) -> None:
        job, best, quickest = entry.job, search.best, search.quickest
        entry.mix = _mix(job, best.profile.verdict, best)
        outcome = Outcome(job, search.pieces, best)
        if not self._best or outcome.rank < self._best.rank:
            self._best = outcome
        if quickest.overflow:
            cycles = quickest.profile.cycles.total / job.micro_batches
            self._least_unfit_cycles = min(self._least_unfit_cycles, cycles)
        if job.stages > len(search.pieces.chain):
            self._most_stages = len(search.pieces.chain)
        if len(self._entries) > 1:
            self._bounds.learn(job, quickest.profile, search.pieces.forward_names)


def _has_more_room(job: Job, other: Job) -> bool:
    """In training, replicas can divide the optimiser's state, and accumulation takes memory of its own."""
    is_alike = not job.options.optimizer or job.options.replicas == other.options.replicas
    return is_alike and (job.shards, job.parts) == (other.shards, other.parts) and job.stages > other.stages


def _mix(job: Job, verdict: str, trial: Trial | None = None) -> Mix:
    ipus = trial.profile.ipus if trial else job.ipus
    fits, throughput = (trial.profile.fits, trial.profile.throughput) if trial else (None, None)
    return Mix(ipus, job.options.replicas, job.shards, verdict, fits, throughput, job.options.accumulation)

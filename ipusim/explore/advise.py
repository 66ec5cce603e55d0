"""Simulate a profile's first pieces of advice, within a bound on their number and on their time."""

from __future__ import annotations

import math
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import repeat
from typing import Any, TypeAlias

from ipusim.compiler.advice.effort import THOROUGH, Effort
from ipusim.compiler.plan import with_plan
from ipusim.compiler.sources import Given
from ipusim.decoder.either import Subject, has_lengths, main_program, open_subject, profile_of
from ipusim.decoder.source import DecoderSource
from ipusim.errors import Error
from ipusim.profile import Advice, DecoderProfile, Finding, Outcome, Profile
from ipusim.profile.findings.advice import best_first

Whole: TypeAlias = Profile | DecoderProfile

_LEAST_SPEEDUP = 1.005
_REMINDER_SECONDS = 0.1  # in case the first alarm comes where exceptions are ignored, as in a finaliser


def advise(
    model: Given | DecoderSource,
    inputs: object = None,
    *,
    trials: int | None = None,
    budget: float | None = None,
    **options: Any,
) -> Whole:
    """The model's profile, with its first pieces of advice simulated. Those that did not help are left out.

    It simulates at most `trials` (8), within `budget` seconds of CPU time (60, or 5 times the profile's own).
    The other arguments are those of `compile`. With `max_length` or `prompt_length`, the model is a decoder.
    """
    effort, keywords = THOROUGH.limited(trials, budget), with_plan(options)
    subject, start = open_subject(model, has_lengths(keywords), inputs), time.process_time()
    simulation = Simulation(subject, keywords, profile_of(subject, keywords))
    simulation.run(effort, time.process_time() - start)
    return simulation.profile


class Simulation:
    """A model's profile, whose advice gains an outcome, or is dropped, with each trial."""

    def __init__(self, model: Subject, keywords: Mapping[str, Any], profile: Whole) -> None:
        self._model, self._keywords, self.profile = model, keywords, profile
        self.tried: list[str] = []
        """The flags of each change that was simulated, whether or not it helped."""

    def run(self, effort: Effort, own_seconds: float) -> None:
        """The first profile took `own_seconds`. A trial starts only if the quickest would end in time."""
        seconds = max(effort.seconds, effort.profiles * own_seconds)
        end, quickest = time.process_time() + seconds, 0.0
        while len(self.tried) < effort.trials and (advice := self._next()):
            if (left := end - (start := time.process_time())) <= quickest:
                return
            try:
                with _alarm(left):
                    after = self._profile_with(advice)
            except _OutOfTime:
                return
            self._record(advice.flags, after)
            quickest = min(quickest or math.inf, time.process_time() - start)

    def _next(self) -> Advice | None:
        """Each finding's first, then each one's second, and so on. Speed waits until the model fits."""
        waiting = [
            (place, advice)
            for finding in main_program(self.profile).findings
            for place, advice in enumerate(finding.advice)
            if not advice.outcome and (self.profile.fits or advice.promise != "speed")
        ]
        return min(waiting, key=lambda each: each[0])[1] if waiting else None

    def _profile_with(self, advice: Advice) -> Whole | None:
        """None if it is refused, as when the host has too little memory."""
        with suppress(Error), warnings.catch_warnings(action="ignore"):
            return profile_of(self._model, {**self._keywords, **advice.changes})
        return None

    def _record(self, flags: str, after: Whole | None) -> None:
        before = self.profile
        outcome = _outcome(before, after) if after else None
        trials = _programs(after) if after else repeat(None)
        programs = [_revised(x, flags, y, outcome) for x, y in zip(_programs(before), trials, strict=False)]
        self.profile = DecoderProfile(*programs) if isinstance(before, DecoderProfile) else programs[0]
        self.tried.append(flags)


def _programs(whole: Whole) -> list[Profile]:
    return [whole.prefill, whole.decode] if isinstance(whole, DecoderProfile) else [whole]


def _revised(before: Profile, flags: str, after: Profile | None, outcome: Outcome | None) -> Profile:
    """Several findings may give the same advice, each for its own reason."""

    def kept(finding: Finding) -> Iterator[Advice]:
        for advice in finding.advice:
            if advice.flags != flags:
                yield advice
            elif after and _helps(finding, advice, before, after):
                yield replace(advice, outcome=outcome)

    findings = [x.with_advice(best_first(kept(x)), x.by_hand) if x.advice else x for x in before.findings]
    return before.with_findings(findings)


def _helps(finding: Finding, advice: Advice, before: Profile, after: Profile) -> bool:
    """No change may make a model cease to fit."""
    if before.fits and not after.fits:
        return False
    if advice.promise == "speed":
        return _cycles(before, after) * _LEAST_SPEEDUP <= before.cycles.total
    if advice.promise == "code":
        return after.code_need.bytes < before.code_need.bytes
    if finding.ipu is None or after.ipus != before.ipus or finding.ipu == before.memory_need.ipu:
        return after.memory_need.bytes < before.memory_need.bytes
    relieves = after.peak_bytes[finding.ipu].max() < before.peak_bytes[finding.ipu].max()
    return bool(relieves) and after.memory_need.bytes <= before.memory_need.bytes


def _cycles(before: Profile, after: Profile) -> int:
    """For as many samples as before."""
    return round(after.cycles.total * (before.setup.samples or 1) / (after.setup.samples or 1))


def _outcome(whole_before: Whole, whole: Whole) -> Outcome:
    before, after = main_program(whole_before), main_program(whole)
    cycles, throughput = _cycles(before, after), after.throughput or 0.0
    return Outcome(
        fits=after.fits,
        marginal=after.marginal,
        peak_bytes=after.memory_need.bytes,
        saved_bytes=before.memory_need.bytes - after.memory_need.bytes,
        cycles=cycles,
        added_cycles=cycles - before.cycles.total,
        throughput=throughput,
        speedup=throughput / before.throughput if before.throughput else 1.0,
        ipus=after.ipus * after.replicas,
        first_token_seconds=whole.first_token_seconds if isinstance(whole, DecoderProfile) else None,
    )


class _OutOfTime(BaseException):
    """Like Ctrl-C, it passes through the code that catches errors."""


@contextmanager
def _alarm(cpu_seconds: float) -> Iterator[None]:
    """Only the main thread takes signals, and not on Windows. Elsewhere, a trial runs to its end."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def ring(*_: object) -> None:
        raise _OutOfTime

    handler = signal.signal(signal.SIGPROF, ring)
    timer = signal.setitimer(signal.ITIMER_PROF, cpu_seconds, _REMINDER_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, *timer)
        signal.signal(signal.SIGPROF, handler)

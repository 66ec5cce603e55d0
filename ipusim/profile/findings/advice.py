"""Advice as plain records. The compiler makes them, since the profiler knows no options."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ipusim.profile.words import counted, duration

Promise: TypeAlias = Literal["memory", "code", "speed"]


@dataclass(frozen=True)
class Outcome:
    """What a piece of advice did when the model was profiled with it."""

    fits: bool
    """Whether the model fits with the change."""
    marginal: bool
    """Whether the error of the prediction could turn that verdict."""
    peak_bytes: int
    """What the fullest tile needs with the change."""
    saved_bytes: int
    """How much less that is than before."""
    cycles: int
    """The cycles for as many samples as before."""
    added_cycles: int
    """How many more those are than before."""
    throughput: float
    """Samples a second with the change, or a decoder's tokens."""
    speedup: float
    """That throughput, as a multiple of the one before."""
    ipus: int
    """The IPUs that it takes, over all replicas."""
    first_token_seconds: float | None = None
    """A decoder's time to its first token, with the change."""

    @property
    def unit(self) -> str:
        """The unit of the throughput."""
        return "samples/s" if self.first_token_seconds is None else "tokens/s"

    def __str__(self) -> str:
        verdict = ("fits" if self.fits else "does not fit") + " (marginal)" * self.marginal
        growth = -self.saved_bytes / (self.peak_bytes + self.saved_bytes)
        first = self.first_token_seconds
        return (
            f"{verdict}, {self.peak_bytes:,} bytes ({growth:+.1%}), "
            f"{self.throughput:,.1f} {self.unit} ({self.speedup - 1:+.1%}), "
            + (f"first token after {duration(first)}, " if first is not None else "")
            + counted(self.ipus, "IPU")
        )


@dataclass(frozen=True)
class Advice:
    """A complete change of options."""

    changes: dict[str, Any] = field(hash=False)
    """Keywords of `compile`, each in place of the one given."""
    flags: str
    """The same change, to paste after the command."""
    promise: Promise
    """What it should improve: `memory`, `code` or `speed`."""
    caveat: str = ""
    """What else it changes, such as "rounds more"."""
    outcome: Outcome | None = None
    """What simulating it gave, or None if it was not simulated."""

    @property
    def comment(self) -> str:
        """The outcome and the caveat, in words."""
        result = f"Simulated: {self.outcome}." if self.outcome else "Not simulated."
        return f"{result} It {self.caveat}." if self.caveat else result

    def __str__(self) -> str:
        return f"{self.flags}  ({self.comment})"


def best_first(advice: Iterable[Advice]) -> list[Advice]:
    """Those that fit, by speed; those that do not, by memory; and in their own order those not simulated.

    More IPUs are nearly always faster, so advice for speed that takes them comes after the rest that fits.
    """
    advice = list(advice)
    fewest_ipus = min((each.outcome.ipus for each in advice if each.outcome), default=0)

    def rank(each: Advice) -> tuple[int, int]:
        if not (outcome := each.outcome):
            return 3, 0
        if not outcome.fits:
            return 2, outcome.peak_bytes
        return each.promise == "speed" and outcome.ipus > fewest_ipus, outcome.cycles

    distinct: dict[str, Advice] = {}
    for each in sorted(advice, key=rank):
        distinct.setdefault(each.flags, each)
    return list(distinct.values())

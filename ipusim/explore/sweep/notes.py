"""Say which varied names changed nothing, and why.

A cause is found by experiment, so it holds for whatever the cost model does. A probe is one more profile, of
a point of the sweep with some fields far higher or lower. One rate caps another if raising it makes the other
matter again: that finds the slower of two links in a row, and transfers that hide behind the computation.
A probe that fails proves nothing, so its note gives no cause.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.explore.sweep.grid import Grid, Label, Point
from ipusim.explore.sweep.plateaus import Plateau, difference, joined, plateaus, shown
from ipusim.explore.sweep.point import Result
from ipusim.explore.sweep.quantities import FACTOR, is_capacity, is_speed, phase_of, rival_rates, scaled
from ipusim.profile.phases import STREAMING
from ipusim.profile.words import duration, size
from ipusim.target import Target

Probe: TypeAlias = Callable[[Sequence[Options]], list[Result]]
"""Profiles the sweep's model with each of these."""

_MOST_PROBED = 3  # plateaus of one axis
_LEAST_GAIN = 0.001  # of the time; less may be the rounding to whole cycles


@dataclass(frozen=True)
class Note:
    """A varied name that changed nothing. `str(note)` says so, with the cause if one was found."""

    name: str
    values: tuple[Label, ...]
    """Those that gave the same figures."""
    bound_by: tuple[str, ...]
    """The target fields that must all rise before it matters."""
    text: str

    def __str__(self) -> str:
        return self.text


class _Cause(NamedTuple):
    text: str = ""
    bound_by: tuple[str, ...] = ()


def notes_on(grid: Grid, results: Mapping[Point, Result], probe: Probe | None) -> list[Note]:
    """Without `probe`, they give no causes."""
    notes = []
    for index, axis in enumerate(grid.axes):
        for rank, plateau in enumerate(plateaus(grid, index, results)):
            cause = _Inquiry(plateau, results, probe).cause() if probe and rank < _MOST_PROBED else _Cause()
            text = _observation(plateau, results)
            if cause.text:
                checked = plateau.where(plateau.settings[:1]) if len(plateau.settings) > 1 else ""
                text += f" {cause.text}" + f" That was checked where {checked}." * bool(checked)
            notes.append(Note(axis.name, plateau.labels, cause.bound_by, text))
    return notes


def _observation(plateau: Plateau, results: Mapping[Point, Result]) -> str:
    name, labels = plateau.axis.name, plateau.labels
    change = max(difference(*(results[end] for end in plateau.ends(x))) for x in plateau.settings)
    what = f"almost nothing ({max(change, 0.0001):.2%} at most)" if change else "nothing"
    span = (
        f"from {shown(labels[0])} to {shown(labels[-1])}"
        if plateau.numbers
        else f"between {joined(labels, 'and')}"
    )
    where = plateau.where(plateau.settings)
    return f"{name} changed {what} {span}" + f", where {where}" * bool(where) + "."


class _Inquiry:
    """Into one plateau, at the first of its settings."""

    def __init__(self, plateau: Plateau, results: Mapping[Point, Result], probe: Probe) -> None:
        ends = plateau.ends(plateau.settings[0])
        self._plateau, self._key, self._probe = plateau, plateau.axis.key, probe
        self._low, self._high = map(plateau.grid.options, ends)
        self._results = [results[end] for end in ends]

    def cause(self) -> _Cause:
        axis = self._plateau.axis
        if not self._plateau.numbers:
            return _Cause()
        if is_capacity(axis):
            return self._spare_room()
        if is_speed(axis) and (cap := self._cap()):
            return cap
        if axis.kind == "target" and self._plateau.is_whole and not difference(*self._results):
            return self._use()
        return _Cause()

    def _cap(self) -> _Cause | None:
        """The fewest other rates that, once raised, make this speed matter."""
        phases = {"host" if x.bottleneck == STREAMING else x.bottleneck or "" for x in self._results}
        rivals = rival_rates(self._key, phases)
        if not self._gain_with(rivals):
            return None
        needed = next(([each] for each in rivals if self._gain_with([each])), rivals)
        for each in reversed(needed):
            if (fewer := [other for other in needed if other != each]) and self._gain_with(fewer):
                needed = fewer
        constants = Target.load(self._low.target).constants
        rates = " and by ".join(
            f"{x} = {shown(constants[x])}, a rate of the {phase_of(x)} phase" for x in needed
        )
        raised = f"With {'that' if len(needed) == 1 else 'those'} {FACTOR:,} times as high"
        return _Cause(f"It is capped by {rates}. {raised}, {self._gain_with(needed)}.", tuple(needed))

    def _gain_with(self, rates: Sequence[str]) -> str:
        """How the time follows the varied speed once these are raised. Empty if it does so no more than now.

        It compares seconds saved and not shares, since speeding up any other work raises this one's share.
        """
        constants = Target.load(self._low.target).constants
        raised = {name: scaled(name, constants[name], FACTOR) for name in rates}
        probed = self._probe([_changed(each, raised) for each in (self._low, self._high)])
        if any(each.error for each in probed):
            return ""
        low, high, new_low, new_high = map(_times, (*self._results, *probed))
        for name in low:
            gain = abs(new_low[name] - new_high[name])
            if gain > max(2 * abs(low[name] - high[name]), _LEAST_GAIN * new_low[name]):
                before, after = duration(new_low[name]), duration(new_high[name])
                return f"the same range takes {name} from {before} to {after}"
        return ""

    def _spare_room(self) -> _Cause:
        """Only more is tried, since a plan for far too little memory takes long to compile."""
        if self._plateau.axis.kind == "option":
            more, options = 1.0, replace(self._high, memory_proportion=1.0)
        else:
            more = scaled(self._key, self._plateau.numbers[-1], FACTOR)
            options = _changed(self._high, {self._key: more})
        [roomy], last = self._probe([options]), self._results[-1]
        if roomy.error:
            return _Cause()
        if difference(roomy, last):
            return _Cause(f"More than that does matter: at {shown(more)}, {_outcome(roomy)}.")
        return _Cause(
            "This memory was never the limit. " * bool(last.fits)
            + f"Even {shown(more)} gives the same figures."
        )

    def _use(self) -> _Cause:
        """Whether the field matters anywhere."""
        least, *_, most = self._plateau.numbers
        values = scaled(self._key, least, 1 / FACTOR), scaled(self._key, most, FACTOR)
        try:
            extremes = [_changed(self._low, {self._key: value}) for value in values]
        except Error:  # the field has a rule besides its range
            return _Cause()
        probed = self._probe(extremes)
        if any(each.error for each in probed):
            return _Cause()
        for value, result in zip(values, probed, strict=True):
            if difference(result, self._results[0]):
                return _Cause(f"It matters only further out: at {shown(value)}, {_outcome(result)}.")
        lowest, highest = map(shown, values)
        return _Cause(f"This job does not depend on it: even {lowest} and {highest} give the same figures.")


def _changed(options: Options, fields: Mapping[str, float]) -> Options:
    return replace(options, target=Target.load(options.target, **fields))


def _times(x: Result) -> dict[str, float]:
    if x.first_token_seconds is None:
        return {"the time": x.seconds or 0}
    return {"the time for a token": x.seconds or 0, "the time to the first token": x.first_token_seconds}


def _outcome(x: Result) -> str:
    times = ", ".join(f"{name} is {duration(seconds)}" for name, seconds in _times(x).items())
    verdict = "fits" if x.fits else "does not fit"
    return f"{times} and the job {verdict}, with {size(x.peak_tile_bytes or 0)} on its fullest tile"

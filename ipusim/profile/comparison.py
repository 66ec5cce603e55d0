"""What changed between two profiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ipusim.profile.profile import Profile
from ipusim.profile.records import Move
from ipusim.profile.words import quoted

_DEFAULT = "(default)"
_PIPELINED = "Cycles are those of the critical path. In a pipeline, an op that leaves it still takes as long."


@dataclass(frozen=True)
class Change:
    """One figure in both profiles."""

    name: str
    """What is counted."""
    before: int
    """The first profile's figure, or 0 if it has none."""
    after: int
    """The second profile's figure, or 0 if it has none."""

    @property
    def delta(self) -> int:
        """`after` less `before`."""
        return self.after - self.before


@dataclass(frozen=True)
class Diff:
    """What changed in one run, and in its critical path. Each list has the largest change first."""

    cycles: Change
    """The cycles of the critical path."""
    peak_bytes: Change
    """What each side's fullest tile needs."""
    cycles_by_phase: list[Change]
    """The cycles of each phase."""
    cycles_by_type: list[Change]
    """The cycles of each type of op."""
    cycles_by_op: list[Change]
    """The cycles of each op, matched by name and type."""
    cycles_by_rearrangement: list[Change]
    """The cycles of each rearrangement, named by its reason."""
    peak_bytes_by_category: list[Change]
    """The bytes of each category on each side's fullest tile."""
    bytes_by_op: list[Change]
    """The memory of each op, over all tiles."""
    findings_gone: list[str]
    """The titles of blockers and faults that only the first has."""
    findings_new: list[str]
    """The titles of blockers and faults that only the second has."""
    cycles_by_layer: list[Change]
    """The cycles of each layer, if both record modules."""
    cycles_by_traffic: list[Change]
    """The cycles of each kind of traffic."""
    settings: dict[str, tuple[str, str]]
    """The model, options and chip's constants that differ."""
    caveats: list[str]
    """A sentence for each reason why cycles alone would mislead."""


def diff(before: Profile, after: Profile) -> Diff:
    """What changed from one profile to another. `save_diff` shows it as a page."""
    old, new = _tallies(before), _tallies(after)
    if not (old["cycles_by_layer"] and new["cycles_by_layer"]):
        old["cycles_by_layer"] = new["cycles_by_layer"] = {}
    return Diff(
        Change("cycles", before.cycles.total, after.cycles.total),
        Change("peak bytes", int(before.peak_bytes.max()), int(after.peak_bytes.max())),
        findings_gone=_faults_only_in(before, after),
        findings_new=_faults_only_in(after, before),
        settings=_settings(before, after),
        caveats=_caveats(before, after),
        **{name: _changes(old[name], new[name]) for name in old},
    )


def _tallies(profile: Profile) -> dict[str, Mapping[str, int]]:
    """By the field of `Diff` that compares them."""
    ops, traffic = profile.ops, profile.traffic
    moves = ((step, move) for step in profile.steps for move in step.moves)
    return {
        "cycles_by_phase": profile.cycles._asdict(),
        "cycles_by_type": _added((op.type, op.cycles.total) for op in ops),
        "cycles_by_op": _added((f"{op.name} ({op.type})", op.cycles.total) for op in ops),
        "cycles_by_layer": _added((op.layer, op.cycles.total) for op in ops if op.module),
        "cycles_by_traffic": _added((each.kind, each.cycles.total) for each in traffic),
        "cycles_by_rearrangement": _added(
            (_with_tensor(move), step.critical_executions * move.cycles)
            for step, move in moves
            if move.cause in ("layout", "view", "copy")
        ),
        "peak_bytes_by_category": profile.worst_tile.categories,
        "bytes_by_op": _added((f"{op.name} ({op.type})", op.memory_bytes) for op in ops),
    }


def _with_tensor(move: Move) -> str:
    """A reason that says only "its rows" cannot stand alone."""
    return move.reason if move.tensor in move.reason else f"{quoted(move.tensor)}: {move.reason}"


def _added(terms: Iterable[tuple[str, int]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, count in terms:
        totals[name] += count
    return totals


def _changes(before: Mapping[str, int], after: Mapping[str, int]) -> list[Change]:
    changes = (Change(name, before.get(name, 0), after.get(name, 0)) for name in {**before, **after})
    return sorted((each for each in changes if each.delta), key=lambda each: -abs(each.delta))


def _faults_only_in(one: Profile, other: Profile) -> list[str]:
    shared = {x.title for x in other.findings}
    return [x.title for x in one.findings if x.severity != "cost" and x.title not in shared]


def _settings(before: Profile, after: Profile) -> dict[str, tuple[str, str]]:
    """Two chips differ in dozens of constants, so those are listed only for chips of one name."""

    def of(profile: Profile) -> dict[str, str]:
        constants = profile.target.constants if before.target.name == after.target.name else {}
        named = {"model": profile.setup.model, "target": profile.target.name, **profile.setup.options}
        return named | {name: f"{value:.12g}" for name, value in constants.items()}

    old, new = of(before), of(after)
    pairs = {name: (old.get(name, _DEFAULT), new.get(name, _DEFAULT)) for name in old | new}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _caveats(before: Profile, after: Profile) -> list[str]:
    def if_unlike(figure: Callable[[Profile], float | None], sentence: str) -> list[str]:
        old, new = figure(before), figure(after)
        return [sentence.format(f"{old:,} and {new:,}")] if old and new and old != new else []

    return [
        *if_unlike(lambda x: x.setup.samples, "The samples in a run differ, {}, so compare the throughput."),
        *if_unlike(lambda x: x.target.clock_hz / 1e9, "The clocks differ, {} GHz, so compare times."),
        *if_unlike(lambda x: x.ipus * x.replicas, "The numbers of IPUs differ, {}."),
        *([_PIPELINED] if before.pipeline_cycles or after.pipeline_cycles else []),
    ]

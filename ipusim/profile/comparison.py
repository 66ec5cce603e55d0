"""What changed between two profiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ipusim.profile.profile import Profile


@dataclass(frozen=True)
class Change:
    name: str
    before: int
    after: int

    @property
    def delta(self) -> int:
        return self.after - self.before


@dataclass(frozen=True)
class Diff:
    """Each list holds what changed, the largest change first. What one side lacks counts as 0 there."""

    cycles: Change
    peak_bytes: Change  # of each side's fullest tile
    cycles_by_phase: list[Change]
    cycles_by_type: list[Change]
    cycles_by_op: list[Change]
    cycles_by_rearrangement: list[Change]  # named by their reasons
    peak_bytes_by_category: list[Change]
    bytes_by_op: list[Change]  # over all tiles
    findings_gone: list[str]
    findings_new: list[str]


def diff(before: Profile, after: Profile) -> Diff:
    sides = zip(_tallies(before), _tallies(after), strict=True)
    phases, types, ops, rearrangements, categories, held = (_changes(*each) for each in sides)
    old, new = ([x.title for x in side.findings if x.severity != "cost"] for side in (before, after))
    titles_before, titles_after = ({x.title for x in side.findings} for side in (before, after))
    return Diff(
        Change("cycles", before.cycles.total, after.cycles.total),
        Change("peak bytes", int(before.peak_bytes.max()), int(after.peak_bytes.max())),
        phases,
        types,
        ops,
        rearrangements,
        categories,
        held,
        findings_gone=[title for title in old if title not in titles_after],
        findings_new=[title for title in new if title not in titles_before],
    )


def _tallies(profile: Profile) -> list[Mapping[str, int]]:
    types: Counter[str] = Counter()
    ops: Counter[str] = Counter()
    held: Counter[str] = Counter()
    rearrangements: Counter[str] = Counter()
    for op in profile.ops:
        types[op.type] += op.cycles.total
        ops[f"{op.name} ({op.type})"] += op.cycles.total
        held[f"{op.name} ({op.type})"] += op.memory_bytes
    for step in profile.steps:
        for move in step.moves:
            if move.cause in ("layout", "view", "copy"):
                rearrangements[move.reason] += step.critical_executions * move.cycles
    return [profile.cycles._asdict(), types, ops, rearrangements, profile.worst_tile.categories, held]


def _changes(before: Mapping[str, int], after: Mapping[str, int]) -> list[Change]:
    changes = (Change(name, before.get(name, 0), after.get(name, 0)) for name in {**before, **after})
    return sorted((each for each in changes if each.delta), key=lambda each: -abs(each.delta))

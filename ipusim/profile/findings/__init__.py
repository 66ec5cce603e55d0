"""What is most worth acting on in a profile.

Blockers come first: the model does not fit. Then faults, which a change of mapping, graph or placement would
remove, and then costs, which are the price of the work itself. Within each, the largest stake comes first.
"""

from ipusim.profile.findings import balance, memory, movement, system
from ipusim.profile.findings.advice import Advice, Outcome
from ipusim.profile.findings.finding import Evidence, Finding

__all__ = ["Advice", "Evidence", "Finding", "Outcome", "findings_of"]

_DETECTORS = (
    memory.overflow,
    memory.too_much_code,
    memory.little_headroom,
    balance.uneven_tiles,
    movement.rearrangements,
    movement.matmuls,
    movement.bfloat16_matmuls,
    movement.other_ops,
    system.host,
    system.streaming_memory,
    system.uneven_ipus,
    system.fill_and_drain,
    system.links,
    system.shard_collectives,
)
_SEVERITIES = ("blocker", "fault", "cost")
_LEAST_STAKE = 0.005
_MOST = 12


def findings_of(evidence: Evidence) -> list[Finding]:
    def stake(finding: Finding) -> float:
        return max(finding.cycles / (evidence.cycles.total or 1), finding.bytes / evidence.target.tile_bytes)

    found = [each for detect in _DETECTORS for each in detect(evidence)]
    found = [each for each in found if each.severity != "cost" or stake(each) >= _LEAST_STAKE]
    blockers = tuple(each.title for each in found if each.severity == "blocker")
    # A blocker may extend another finding's title, which is then said already.
    found = [each for each in found if not any(x.startswith(f"{each.title},") for x in blockers)]
    return sorted(found, key=lambda each: (_SEVERITIES.index(each.severity), -stake(each)))[:_MOST]

"""Advice for a model's findings. The profiler gives the causes, and this gives the changes of options.

job       what was compiled, which changes it would accept, and their flags
forecast  what a tile would need after a change
memory    the remedies for a tile that is too full
doses     how much of each it needs, and their order
speed     those for each kind of finding about time
caveats   what a change may alter besides time and memory
splits    other places to cut the model, from the costs that this profile measured
effort    the bounds on simulating advice

Nothing here compiles, so the order is a forecast. `ipusim.advise` simulates the first few.
"""

from collections.abc import Iterable

from ipusim.compiler.advice import doses, memory, speed
from ipusim.compiler.advice.job import Job
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.compiler.remedies import Remedy
from ipusim.profile import Advice, Finding
from ipusim.profile.figures import Figures
from ipusim.profile.findings.advice import Promise

_MOST = {"memory": 5, "code": 3, "speed": 3}  # pieces of advice for one finding


def advised(
    model: Model, options: Options, program: str, profile: Figures, findings: list[Finding]
) -> list[Finding]:
    job = Job(model, options, program, profile)
    return [_advised(job, finding) for finding in findings]


def _advised(job: Job, finding: Finding) -> Finding:
    if finding.kind == "code":
        advice, by_hand = _first(job, memory.for_code(job), "code"), ""
    elif finding.severity == "blocker" or finding.kind == "headroom":
        tile = job.tile(finding.ipu)
        advice, by_hand = _first(job, doses.for_tile(job, tile), "memory"), memory.by_hand(job, finding)
    else:
        advice, by_hand = _first(job, speed.for_finding(job, finding), "speed"), speed.by_hand(job, finding)
    return finding.with_advice(advice, by_hand)


def _first(job: Job, remedies: Iterable[Remedy], promise: Promise) -> list[Advice]:
    """Of those that differ only in their values, one is enough."""
    by_options: dict[frozenset[str], Remedy] = {}
    for remedy in remedies:
        if job.accepts(remedy.changes):
            by_options.setdefault(frozenset(remedy.changes), remedy)
    return [job.advice(remedy, promise) for remedy in list(by_options.values())[: _MOST[promise]]]

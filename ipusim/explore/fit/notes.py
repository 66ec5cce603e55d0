"""What limits a plan that fits, and which freedom would let `fit` do better."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ipusim.compiler.batch import normalises_batches
from ipusim.compiler.options import SCHEMA, as_flags
from ipusim.errors import listed
from ipusim.explore.fit.contest import Outcome
from ipusim.profile.limits import COLLECTIVES, LINKS, RAMP, UNEVEN, WAITING, limits
from ipusim.profile.words import counted, percent

_NOTICEABLE, _LARGE = 0.02, 0.1  # of a run
_FINDINGS = (
    "host",
    "streaming memory",
    "links",
    "all-reduce",
    "shard collectives",
    "pipeline balance",
    "pipeline ramp",
)
_OF_A_DIVIDED_MODEL = (LINKS, COLLECTIVES, RAMP, UNEVEN, WAITING)
_OF_A_MIX = ("ipus", "tensor_parallel", "split", "stage_ipus")


def limiting_factors(outcome: Outcome) -> Iterator[str]:
    """The shares of its time, the profile's own finding on the largest overhead, and the price of fitting."""
    profile = outcome.trial.profile
    shares = [f"{name} {percent(x, 1)}" for name, x in limits(profile).items() if x >= _NOTICEABLE]
    if shares:
        yield f"The plan is limited by {', '.join(shares)}."
    kinds = _FINDINGS if profile.setup.decoder else (*_FINDINGS, "serial IPUs")  # a decoder's always are
    overheads = [each for each in profile.findings if each.kind in kinds]
    largest = max(overheads, key=lambda each: each.cycles, default=None)
    if largest and largest.cycles >= _LARGE * profile.cycles.total:
        yield f"{largest.title}. {largest.evidence}"
    if outcome.memory_cost >= _NOTICEABLE:
        savings = {name: x for name, x in outcome.trial.recipe.items() if name != "pipeline"}
        yield (
            f"Memory costs {percent(outcome.memory_cost, 1)} of the time, since the fastest set-up that was "
            "profiled did not fit." + (f" To fit, the plan has {as_flags(savings)}." if savings else "")
        )


def other_mixes(outcome: Outcome, given: Mapping[str, Any]) -> Iterator[str]:
    """For a plan whose IPUs were given, if they spend much of their time on each other."""
    options, profile = outcome.job.options, outcome.trial.profile
    lost = sum(share for name, share in limits(profile).items() if name in _OF_A_DIVIDED_MODEL)
    if (
        profile.ipus == 1
        or lost < _LARGE
        or not (fixed := [x for x in (*_OF_A_MIX, "replicas") if x in given])
    ):
        return
    flags = f"--total-ipus {profile.ipus * profile.replicas}"
    if options.optimizer and options.replicas > 1:
        flags += f" --accumulation {options.accumulation * options.replicas}"
    yield (
        f"Sharing the work among IPUs costs {percent(lost, 1)} of the time. To weigh other mixes of "
        f"replicas, stages and tensor parallelism, give {flags} and leave out "
        f"{listed(str(SCHEMA[name].flag) for name in fixed)}."
    )


def idle_ipus(outcome: Outcome) -> Iterator[str]:
    """Why some of the IPUs that were given wait, or have no work."""
    pieces, keywords, profile = outcome.pieces, outcome.trial.keywords, outcome.trial.profile
    if pieces.options.split or pieces.options.stage_ipus or pieces.ipus == 1:
        return
    used = len(set(keywords.get("stage_ipus", [0])))
    if used < pieces.ipus:
        yield f"Only {profile.shards * used} of the {profile.ipus} IPUs have work."
    stages = pieces.ipus + any(x.is_trained for x in pieces.chain.ties)
    is_full = keywords.get("pipeline") and used == pieces.ipus
    if not is_full and not pieces.fills(stages) and outcome.job.keywords.get("pipeline") is not False:
        name, least = ("accumulation", 2 * stages - 1) if pieces.options.optimizer else ("iterations", stages)
        yield f"A pipeline over all {profile.ipus} IPUs needs {name} of {least} or more; fit never raises it."


def within_total(outcome: Outcome, given: Mapping[str, Any], total_ipus: int) -> Iterator[str]:
    """What changed besides the mix, and what kept other mixes out."""
    options, profile = outcome.job.options, outcome.trial.profile
    if options.iterations != given.get("iterations", 1):
        yield f"A run takes {options.iterations} batches for each replica, so that their work overlaps."
    if (used := profile.ipus * profile.replicas) < total_ipus:
        yield f"The plan takes {used} of the {total_ipus} IPUs; no mix with more was found to be faster."
    if options.optimizer and "replicas" not in given:
        yield from _shared_update(outcome)
        if given.keys().isdisjoint((*_OF_A_MIX, "pipeline", "norm_replicas")):
            yield from _missing_replicas(outcome, total_ipus)


def _shared_update(outcome: Outcome) -> Iterator[str]:
    options, parts, samples = outcome.job.options, outcome.job.parts, _update_samples(outcome)
    batch = samples // (options.replicas * options.accumulation)
    if options.replicas > 1 or parts > 1:
        yield (
            f"An update keeps its {samples:,} samples: {counted(options.replicas, 'replica')}, with a "
            f"batch of {batch:,} and an accumulation of {options.accumulation}."
        )
    if parts > options.norm_replicas and normalises_batches(outcome.pieces.chain.graph):
        cure = f" To keep them as they were, at some cost in time, use the plan with --norm-replicas {parts}."
        yield (
            f"Each batch norm takes its statistics over {counted(batch * options.norm_replicas, 'sample')} "
            f"in place of {batch * parts:,}." + cure * (options.replicas % parts == 0)
        )


def _missing_replicas(outcome: Outcome, total_ipus: int) -> Iterator[str]:
    if any(mix.replicas == total_ipus for mix in outcome.mixes):
        return
    start = f"{total_ipus} replicas were not weighed, since"
    if (samples := _update_samples(outcome)) % total_ipus:
        yield f"{start} they cannot share an update of {counted(samples, 'sample')} equally."
    else:
        yield (
            f"{start} this model's batch is fixed. Build it with a smaller batch, and give an accumulation "
            f"that is a multiple of {total_ipus}."
        )


def _update_samples(outcome: Outcome) -> int:
    return (outcome.trial.profile.setup.samples or 0) // outcome.job.options.iterations

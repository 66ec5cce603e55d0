"""What limits a plan that fits, and which freedom would let `fit` do better."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ipusim.compiler.options import SCHEMA, as_flags
from ipusim.errors import listed
from ipusim.explore.fit.contest import Outcome
from ipusim.profile.limits import COLLECTIVES, LINKS, RAMP, UNEVEN, WAITING, limits
from ipusim.profile.words import percent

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
    if not options.optimizer or "replicas" in given:
        return
    micro_batches = options.accumulation * options.replicas
    if options.replicas > 1:
        yield (
            f"An update keeps its samples: each of the {options.replicas} replicas takes "
            f"{options.accumulation} of its {micro_batches} micro-batches."
        )
    if micro_batches % total_ipus and given.keys().isdisjoint(_OF_A_MIX):
        yield (
            f"{total_ipus} replicas were not weighed, since they cannot share an accumulation of "
            f"{micro_batches} equally. Give a multiple of {total_ipus}, with a smaller batch if need be. "
            "Where the batch is a named dimension, --allow batch tries that."
        )

"""Where the time of a run goes, in the terms in which one would shorten it."""

from collections import Counter
from dataclasses import dataclass

from ipusim.profile.figures import Figures
from ipusim.profile.phases import STREAMING
from ipusim.profile.records import Step

COMPUTE, EXCHANGE, COLLECTIVES, LINKS = "compute", "exchange", "collectives", "links"
HOST, WAITING = "host", "IPUs waiting for each other"
RAMP, UNEVEN = "pipeline ramp", "pipeline imbalance"

_BY_KIND = {
    **dict.fromkeys(("all-reduce", "reduce-scatter", "all-gather"), COLLECTIVES),
    **dict.fromkeys(("remote load", "remote store"), STREAMING),
    **dict.fromkeys(("stream in", "stream out"), HOST),
}


@dataclass(frozen=True)
class Decoding:
    """A decoder's speed."""

    first_token_seconds: float
    """From a batch of prompts to their first new tokens."""
    tokens_per_second: float
    """After the first token, over the batch and the replicas."""
    token_seconds: float
    """The time of one further token for each prompt."""
    prefill_limit: str
    """The largest of `prefill_limits`."""
    decode_limit: str
    """The largest of `decode_limits`."""
    prefill_limits: dict[str, float]
    """Shares of the first token's time, such as compute, links and waiting."""
    decode_limits: dict[str, float]
    """The same shares for each further token, the largest first."""
    max_length: int
    """The positions in the cache."""
    prompt_length: int
    """The most tokens in a prompt."""
    batch: int
    """The prompts that each replica takes."""


def limits(profile: Figures) -> dict[str, float]:
    """Shares of a run, the largest first. They add up to 1.

    Work on the tiles that occupies one IPU of four counts for a quarter. Where the IPUs take turns, as a
    decoder's do, the rest of its time is waiting.
    """
    cycles = _side_by_side(profile) if profile.pipeline_cycles else _in_turn(profile)
    total = cycles.total()
    return {limit: count / total for limit, count in cycles.most_common() if count > 0}


def _in_turn(profile: Figures) -> Counter[str]:
    """In cycles of one IPU, over them all. A transfer holds every IPU up."""
    cycles: Counter[str] = Counter()
    for step in profile.steps:
        for limit, count in _parts(step).items():
            working = len(step.ipus) if limit in (COMPUTE, EXCHANGE) else profile.ipus
            cycles[limit] += step.critical_executions * count * working
            cycles[WAITING] += step.critical_executions * count * (profile.ipus - working)
    return cycles


def _side_by_side(profile: Figures) -> Counter[str]:
    """Even the busiest IPU waits while the pipeline fills and drains. The others wait for it too."""
    cycles: Counter[str] = Counter()
    for step in profile.steps:
        for limit, count in _parts(step).items():
            cycles[limit] += step.executions * count * len(step.ipus)
    idle = profile.idle_cycles.clip(0)
    cycles[RAMP] = int(idle.min()) * profile.ipus
    cycles[UNEVEN] = int(idle.sum()) - cycles[RAMP]
    return cycles


def _parts(step: Step) -> dict[str, int]:
    """The cycles of one execution."""
    if step.kind in _BY_KIND:
        return {_BY_KIND[step.kind]: step.cycles.total}
    compute, exchange, sync, link, host = step.cycles
    on_tiles, beyond = (exchange, link + sync) if link else (exchange + sync, 0)
    return {COMPUTE: compute, EXCHANGE: on_tiles, LINKS: beyond, HOST: host}

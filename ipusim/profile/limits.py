"""Where a decoder's time goes, in the terms in which one would shorten it."""

from collections import Counter
from dataclasses import dataclass

from ipusim.profile.figures import Figures
from ipusim.profile.phases import STREAMING
from ipusim.profile.records import Step

COMPUTE, EXCHANGE, COLLECTIVES, LINKS = "compute", "exchange", "collectives", "links"
HOST, WAITING = "host", "IPUs waiting for each other"

_BY_KIND = {
    **dict.fromkeys(("all-reduce", "reduce-scatter", "all-gather"), COLLECTIVES),
    **dict.fromkeys(("remote load", "remote store"), STREAMING),
    **dict.fromkeys(("stream in", "stream out"), HOST),
}


@dataclass(frozen=True)
class Decoding:
    """A decoder's speed. docs/guides/profiling.md defines every field."""

    first_token_seconds: float
    tokens_per_second: float
    token_seconds: float
    prefill_limit: str
    decode_limit: str
    prefill_limits: dict[str, float]
    decode_limits: dict[str, float]
    max_length: int
    prompt_length: int
    batch: int


def limits(profile: Figures) -> dict[str, float]:
    """Shares of the critical path, the largest first. They add up to 1.

    The IPUs are taken to work in turn, as a decoder's do. Work on the tiles that occupies one of four
    counts for a quarter, and the rest of its time is waiting.
    """
    cycles: Counter[str] = Counter()
    for step in profile.steps:
        for limit, count in _parts(step, profile.ipus).items():
            cycles[limit] += step.critical_executions * count
    total = cycles.total()
    return {limit: count / total for limit, count in cycles.most_common() if count}


def _parts(step: Step, ipus: int) -> dict[str, int]:
    """In cycles of one IPU, over them all."""
    if step.kind in _BY_KIND:
        return {_BY_KIND[step.kind]: step.cycles.total * ipus}
    compute, exchange, sync, link, host = step.cycles
    working = len(step.ipus)
    on_tiles, beyond = (compute + exchange, link + sync) if link else (compute + exchange + sync, 0)
    return {
        COMPUTE: compute * working,
        EXCHANGE: (on_tiles - compute) * working,
        WAITING: on_tiles * (ipus - working),
        LINKS: beyond * ipus,
        HOST: host * ipus,
    }

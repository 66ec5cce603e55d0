"""Each op against the chip's limits. The limit that binds it is the one that alone would take longest.

All rates are those of one IPU, and an op's time is summed over its IPUs. So one set of roofs serves whatever
the number of stages and shards.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import TypeVar

from ipusim.dtypes import F143, FLOAT, HALF, INT32
from ipusim.origin import Origin
from ipusim.profile.collector import collector_paused
from ipusim.profile.execution import peak_flops
from ipusim.profile.figures import Figures
from ipusim.profile.limits import COLLECTIVES, COMPUTE, EXCHANGE, HOST, LINKS
from ipusim.profile.phases import STREAMING, Cycles
from ipusim.profile.records import Step
from ipusim.profile.traffic import Transfer, clients
from ipusim.target import Target
from ipusim.target.links import host_seconds
from ipusim.tile.system import System

KeyT = TypeVar("KeyT")

_RAILS = 2  # that meet at an IPU, beside its rung
_RUN = Origin("the whole run", "")


@dataclass(frozen=True)
class OpBound:
    """One op in one run, with the loads and stores of streaming memory that it needs."""

    name: str
    """The op's name."""
    type: str
    """The op's type."""
    step: int
    """The number of its longest step in `steps`."""
    precision: str
    """The precision of most of its FLOPs; empty without any."""
    flops: int
    """Its floating-point operations."""
    bytes: dict[str, int]
    """What it moves, by the way that the bytes take."""
    seconds: float
    """Its time, summed over its IPUs.

    A transfer that hides behind other work still counts for as long as its bytes take.
    """
    least_seconds: dict[str, float]
    """The time that each limit alone would allow it."""
    limit: str | None
    """The limit that binds it, if any applies."""
    share: float
    """The share of that limit's rate that it reaches."""
    phase: str
    """The phase in which it spends most time.

    Far below its roof, that may differ from its limit: exchange also pays for short messages and reordering.
    """


@dataclass(frozen=True)
class Roofline:
    """What one IPU can do at best, and how near each op comes."""

    flops_per_second: dict[str, float]
    """One IPU's peak rate in each precision."""
    bytes_per_second: dict[str, float]
    """One IPU's bandwidth for exchange, links, host and streaming memory.

    The last two are what is left to it while its fellow replicas and shards use the same machine's.
    """
    ops: list[OpBound]
    """The ops, in the order in which they start."""
    run: OpBound
    """All the ops as one, without the time that IPUs idle."""


@collector_paused()
def roofline_of(profile: Figures, traffic: list[Transfer]) -> Roofline:
    peaks, bandwidths = _peaks(profile.target), _bandwidths(profile)
    moved: dict[int, Counter[str]] = {number: Counter() for number in range(len(profile.steps))}
    for transfer in traffic:
        moved[transfer.step].update(_bytes(transfer))
    by_op: defaultdict[Origin, dict[int, Counter[str]]] = defaultdict(dict)
    for number, client in enumerate(clients(profile.steps)):
        by_op[client][number] = moved[number]
    bound = partial(_bound, profile, peaks, bandwidths)
    return Roofline(peaks, bandwidths, list(starmap(bound, by_op.items())), bound(_RUN, moved))


def _peaks(target: Target) -> dict[str, float]:
    types = {"float": (FLOAT, FLOAT), "half": (HALF, FLOAT), "half with half partials": (HALF, HALF)}
    types |= {"FP8": (F143, HALF)} if target.amp_units_fp8 else {}
    types |= {"integer": (INT32, INT32)}
    return {name: peak_flops(target, *each) * target.clock_hz for name, each in types.items()}


def _bandwidths(profile: Figures) -> dict[str, float]:
    target = profile.target
    replicas = min(profile.replicas, target.machine_ipus)  # further ones lie in their machines as these do
    system = System(profile.one_shard.ipus, replicas, profile.shards)

    def off_chip(is_remote: bool) -> float:
        a_byte_each = (dict.fromkeys(system.all_real(ipu), 1) for ipu in range(system.ipus))
        return 1 / min(host_seconds(target, loads, is_remote) for loads in a_byte_each)

    # A multicast to both tiles of a pair arrives through the ports of both, and nothing is faster.
    port = target.exchange_bytes_per_cycle * target.exchange_pair_speedup
    rates = {
        EXCHANGE: target.tiles * port * target.clock_hz,
        LINKS: (_RAILS + target.rung_links) * target.link_bytes_per_second,
        HOST: off_chip(is_remote=False),
    }
    has_memory = target.streaming_bytes or any(step.is_remote for step in profile.steps)
    return rates | ({STREAMING: off_chip(is_remote=True)} if has_memory else {})


def _bytes(transfer: Transfer) -> dict[str, int]:
    """What crosses a link reaches its tiles through the exchange, like all else."""
    if transfer.kind in (HOST, STREAMING):
        return {transfer.kind: transfer.bytes}
    crossing = {LINKS: transfer.bytes, COLLECTIVES: transfer.received_bytes}.get(transfer.kind, 0)
    return {EXCHANGE: transfer.received_bytes, LINKS: crossing}


def _bound(
    profile: Figures,
    peaks: dict[str, float],
    bandwidths: dict[str, float],
    origin: Origin,
    by_step: dict[int, Counter[str]],
) -> OpBound:
    """`by_step` has the bytes that each of the op's steps moves, by the step's number."""
    clock_hz = profile.target.clock_hz
    moved: Counter[str] = Counter()
    flops: Counter[str] = Counter()
    phases: Counter[str] = Counter()
    seconds, at_peak = {}, 0.0
    for number, sizes in by_step.items():
        step = profile.steps[number]
        way, a_cycle = STREAMING if step.is_remote else HOST, step.executions * len(step.ipus) / clock_hz
        hidden = max(sizes[way] / bandwidths[way] - a_cycle * step.cycles.host, 0)
        seconds[number] = a_cycle * step.cycles.total + hidden
        moved += sizes
        for phase, cycles in zip(Cycles._fields, step.cycles, strict=True):
            phases[way if phase == HOST else phase] += step.executions * len(step.ipus) * cycles
        if step.cycles_at_peak:
            flops[_precision(step, clock_hz, peaks)] += step.executions * step.flops
            at_peak += step.executions * step.cycles_at_peak / clock_hz
    least = {COMPUTE: at_peak} if at_peak else {}
    least |= {way: size / bandwidths[way] for way, size in moved.items()}
    limit, total = _largest(least), sum(seconds.values())
    return OpBound(
        origin.name,
        origin.type,
        step=_largest(seconds) or 0,
        precision=_largest(flops) or "",
        flops=flops.total(),
        bytes=dict(moved),
        seconds=total,
        least_seconds=least,
        limit=limit,
        share=least[limit] / total if limit and total else 0.0,
        phase=_largest(phases) or "",
    )


def _precision(step: Step, clock_hz: float, peaks: dict[str, float]) -> str:
    """A step records only its peak rate. Precisions that have the same one go by the first's name."""
    rate = step.flops / step.cycles_at_peak * clock_hz
    return min(peaks, key=lambda name: abs(peaks[name] - rate))


def _largest(amounts: Mapping[KeyT, float]) -> KeyT | None:
    return max(amounts, key=amounts.__getitem__, default=None)

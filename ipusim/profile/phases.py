"""The cycles of one step. It goes in phases, and each lasts as long as its slowest tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ipusim.target import Target
from ipusim.target.links import Load, channel, host_seconds, transfer_seconds
from ipusim.tile.pertile import PerTile
from ipusim.tile.system import System
from ipusim.tile.traffic import Traffic
from ipusim.tile.work import Work

STREAMING = "streaming memory"
"""The part of the phase `host` that goes no further than that memory."""


class Cycles(NamedTuple):
    """Cycles by phase."""

    compute: int = 0
    """Running vertices, until the slowest tile ends."""
    exchange: int = 0
    """Moving data between an IPU's tiles, or within a tile."""
    sync: int = 0
    """Waiting at barriers."""
    link: int = 0
    """Moving data between IPUs, collectives included."""
    host: int = 0
    """Streaming inputs and outputs, and waiting for streaming memory."""

    @property
    def total(self) -> int:
        """The sum of the five phases."""
        return sum(self)

    def to_dict(self) -> dict[str, int]:
        """The total and the phases, by name."""
        return {"total": self.total, **self._asdict()}


def added(*terms: Cycles) -> Cycles:
    return Cycles(*map(sum, zip(*terms, strict=True)))


def apportioned(total: int, weights: Sequence[int]) -> list[int]:
    """Whole shares that add up to the total. They are equal if the weights say nothing."""
    if not (whole := sum(weights)):
        weights, whole = [1] * len(weights), len(weights)
    ends = (total * each // whole for each in accumulate(weights))
    return [end - start for start, end in pairwise([0, *ends])]


def guessed_constants(target: Target, cycles: Cycles) -> dict[str, str]:
    """The basis of each guessed constant on which a run with these cycles, and its memory, rest."""
    return target.guessed(["memory", *(phase for phase, count in cycles._asdict().items() if count)])


@lru_cache(4096)
def step_cycles(work: Work, target: Target, system: System) -> Cycles:
    return added(
        Cycles(compute=work.compute_cycles.max(), exchange=_on_tile(work, target)),
        _exchange(work.inbound, target, system),
        _exchange(work.outbound, target, system),
        _off_chip(work, target, system),
        _collective(work),
    )


def barrier(target: Target, ipus: int) -> Cycles:
    return Cycles(sync=target.sync_cycles if ipus == 1 else target.external_sync_cycles)


def _on_tile(work: Work, target: Target) -> int:
    """Copies and padding, which vertices of their own do."""
    cycles = (work.copied_bytes * (1 / target.vector_bytes) + work.preparing_cycles).max()
    return target.copy_setup_cycles + cycles if cycles else 0


def _exchange(traffic: Sequence[Traffic], target: Target, system: System) -> Cycles:
    if not traffic:
        return Cycles()
    if reordering := PerTile.sum(each.reordering_cycles for each in traffic).max():
        reordering += target.copy_setup_cycles
    if not (arriving := PerTile.sum(each.received.bytes for each in traffic)):
        return Cycles(exchange=reordering)
    sending = PerTile.sum(each.sent.cycles for each in traffic)
    receiving = PerTile.sum(each.received.cycles for each in traffic)
    busy = max(sending.max(), receiving.max())
    # The die is flat, so distance grows as the root of the tiles spanned. Far messages are scheduled to
    # travel while a port is busy with near ones.
    spanned = np.concatenate([sending.tiles(), arriving.tiles()]) % target.tiles
    distance = math.ceil(target.exchange_crossing_cycles * math.sqrt(np.ptp(spanned) / target.tiles))

    loads: dict[tuple[int, int], Load] = {}
    for each in traffic:
        for pair, (size, senders) in each.links.items():
            before = loads.get(pair, Load(0, 0))
            loads[pair] = Load(before.bytes + size, min(before.senders + senders, target.tiles))
    if not loads:
        both_ways = bool((sending.dense(receiving.first, receiving.end) * receiving.counts).any())
        moving = max(busy + both_ways * target.exchange_turnaround_cycles, distance)
        return Cycles(exchange=reordering + target.exchange_latency_cycles + moving, sync=target.sync_cycles)
    # An IPU finishes its own exchange before it turns to the links.
    port_bytes = max(
        PerTile.sum(each.sent.link_bytes for each in traffic).max(),
        PerTile.sum(each.received.link_bytes for each in traffic).max(),
    )
    # All shards copy at once, each to its like. Replicas share no rail, so the first stands for them all.
    real = {
        (system.real(source, 0, shard), system.real(destination, 0, shard)): load
        for (source, destination), load in loads.items()
        for shard in range(system.shards)
    }
    link = _over_links(target, system.size, real, port_bytes, distance)
    return Cycles(exchange=reordering + busy, sync=target.external_sync_cycles, link=link)


def _over_links(
    target: Target, system_ipus: int, loads: dict[tuple[int, int], Load], port_bytes: float, least: int = 0
) -> int:
    latency, flowing = transfer_seconds(target, system_ipus, loads)
    port = math.ceil(port_bytes / (target.exchange_bytes_per_cycle * target.link_payload_share))
    return target.cycles(latency) + max(target.cycles(flowing), port, least)


def host_loads(work: Work, target: Target, system: System, shift: int = 0) -> dict[int, float]:
    """The bytes of each IPU of the system. Every replica and shard transfers at the same moment."""
    own, stride = _per_ipu(work.host_bytes.shifted(shift), target), system.shards if work.is_output else 1
    return {real: size for ipu, size in own.items() for real in system.all_real(ipu)[::stride]}


def _off_chip(work: Work, target: Target, system: System) -> Cycles:
    """The latency, and then the slower of the wire and the fullest tile's port."""
    if not (held := work.host_bytes):
        return Cycles()
    latency = target.cycles(channel(target, work.is_remote).latency_seconds)
    wire = target.cycles(host_seconds(target, host_loads(work, target, system), work.is_remote))
    port = math.ceil(held.max() / target.exchange_bytes_per_cycle)
    return Cycles(sync=target.sync_cycles, host=latency + max(wire, port))


def _collective(work: Work) -> Cycles:
    """Its adds are among the work's compute cycles."""
    phases = work.collective.phases if work.collective else ()
    return Cycles(sync=sum(x.sync_cycles for x in phases), link=sum(x.link_cycles for x in phases))


def _per_ipu(counts: PerTile, target: Target) -> dict[int, float]:
    totals = np.bincount(np.arange(counts.first, counts.end) // target.tiles, counts.counts)
    return {ipu: total for ipu, total in enumerate(totals.tolist()) if total}

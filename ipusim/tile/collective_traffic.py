"""What a collective asks of each tile of the first replica and shard: its plan, bytes and buffers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import product

import numpy as np

from ipusim.dtypes import Ints, device_bytes
from ipusim.errors import Error
from ipusim.target import Target
from ipusim.tile.collective_plan import Kind, Members, Phase, plan
from ipusim.tile.groups import Group, Replicas, Shards
from ipusim.tile.layout import Layout
from ipusim.tile.mapping import shifted
from ipusim.tile.pertile import NOTHING, PerTile
from ipusim.tile.program import Collective
from ipusim.tile.shares import Shares, share
from ipusim.tile.system import System


@dataclass(frozen=True, eq=False)
class CollectiveTraffic:
    phases: tuple[Phase, ...]
    held_bytes: PerTile  # of the whole tensors, if any of them cross a link
    sent_bytes: PerTile
    received_bytes: PerTile
    adding_cycles: PerTile
    copied_bytes: PerTile  # between a member's shard and its part of the whole
    buffer_bytes: PerTile
    _member_bytes: Callable[[], Ints]

    @cached_property
    def member_bytes(self) -> Ints:
        """What the members of a group send each other, by [sender, receiver]."""
        return self._member_bytes()

    def __str__(self) -> str:
        return "; ".join(map(str, self.phases))


def collective_traffic(step: Collective, target: Target, system: System) -> CollectiveTraffic:
    """For a step whose tensors are mapped."""
    wholes, shards = (tuple(x.layout for x in each) for each in (step.wholes, step.shards))
    kind, item_bytes = None if step.op == "local" else step.kind, device_bytes(step.wholes[0].dtype)
    try:
        return _traffic(kind, step.group, wholes, shards, item_bytes, target, system)
    except Error as error:
        raise Error(f"in the {step.kind} of {step.wholes[0]}: {error}") from None


def phases_for(
    kind: Kind, group: Replicas | Shards, whole: Layout, item_bytes: int, target: Target, system: System
) -> list[Phase]:
    """The phases that a collective would take on this layout, before there is a step for it."""
    members, _ = _members(group, (whole,), target, system)
    return plan(kind, Shares([whole], item_bytes), members, system.size, target)


@lru_cache(1024)
def _traffic(
    kind: Kind | None,
    group: Group,
    wholes: tuple[Layout, ...],
    shards: tuple[Layout, ...],
    item_bytes: int,
    target: Target,
    system: System,
) -> CollectiveTraffic:
    members, shifts = _members(group, wholes, target, system)
    size, shares = len(members[0]), Shares(wholes[:: len(shifts)], item_bytes)
    for whole, shard in zip(wholes, shards, strict=False):
        if shard.elements + share(whole.elements, 0, size) * -1:
            raise Error(f"on each tile, a shard must hold one of {size} shares of what the whole has there")
    phases = plan(kind, shares, members, system.size, target) if kind else []
    ports = [[_ports(phase, member, shares, target) for phase in phases] for member in range(len(shifts))]
    sent, received = (
        PerTile.sum(
            port[way].shifted(shift) for shift, own in zip(shifts, ports, strict=True) for port in own
        )
        for way in (0, 1)
    )

    def on_each(counts: PerTile) -> PerTile:
        return PerTile.sum(counts.shifted(shift) for shift in shifts)

    ends_in_a_sum = kind == "reduce-scatter" and phases
    return CollectiveTraffic(
        tuple(phases),
        on_each(shares.held) if phases else NOTHING,
        sent,
        received,
        on_each(PerTile.sum(phase.adding_cycles for phase in phases)),
        NOTHING if ends_in_a_sum else PerTile.sum(x.elements * item_bytes for x in shards),
        on_each(_buffer(kind, phases, shares)),
        partial(_member_bytes, phases, size, shares, target),
    )


def _members(
    group: Group, wholes: tuple[Layout, ...], target: Target, system: System
) -> tuple[Members, list[int]]:
    """The real IPUs of each group, and the shift in tiles from its first member to each in one replica.

    Every replica and shard runs the same program, so its group is on the links at the same time. A replica's
    IPUs work side by side, so each is taken to be in a like group of replicas or of shards.
    """
    ipus, replicas, shards = map(range, system)
    if isinstance(group, Replicas):
        teams = product(group.groups(system.replicas), ipus, shards)
        return tuple(tuple(system.real(ipu, x, shard) for x in each) for each, ipu, shard in teams), [0]
    if isinstance(group, Shards):
        places = product(replicas, ipus)
        return tuple(tuple(system.real(ipu, x, each) for each in shards) for x, ipu in places), [0]
    runs = [wholes[first : first + group.size] for first in range(0, len(wholes), group.size)]
    if not (runs := [run for run in runs if run[0].elements]):
        return (tuple(range(group.size)),), [0] * group.size
    homes = [layout.elements.first // target.tiles for layout in runs[0]]
    shifts = [(home - homes[0]) * target.tiles for home in homes]
    for run in runs:
        on_one = np.all(run[0].elements.tiles() // target.tiles == homes[0])
        alike = all(x is shifted(run[0], shift) for x, shift in zip(run, shifts, strict=True))
        if not (on_one and alike and len(set(homes)) == group.size):
            raise Error(f"each of its {group} must hold one tensor whole, on the same tiles as the others")
    return tuple(zip(*map(system.all_real, homes), strict=True)), shifts


def _ports(phase: Phase, member: int, shares: Shares, target: Target) -> tuple[PerTile, PerTile]:
    """The bytes that the member sends and receives."""
    level = phase.level
    if phase.kind == "all-reduce":
        each_way = shares.bytes(member % phase.parts, phase.parts) * (level.size - 1)
        return each_way, each_way

    def part(place: int) -> PerTile:
        return shares.bytes(member % level.stride + place * level.stride, level.shares)

    place, whole = level.place(member), shares.bytes(member % level.stride, level.stride)
    spread = whole + part(place) * -1
    if phase.ring is None:
        collected = part(place) * (level.size - 1)
    else:  # all pass through it, except the share that starts from it, or that ends with it
        onwards = 1 if phase.kind == "all-gather" else -1
        at = phase.ring.index(place)
        even, odd = (part(phase.ring[(at + way) % level.size]) for way in (onwards, -onwards))
        is_odd = np.arange(whole.first, whole.end) % target.tiles % 2
        collected = PerTile(whole.first, whole.counts - np.where(is_odd, odd.counts, even.counts))
    return (spread, collected) if phase.kind == "reduce-scatter" else (collected, spread)


def _member_bytes(phases: list[Phase], size: int, shares: Shares, target: Target) -> Ints:
    matrix = np.zeros((size, size), np.int64)
    for phase, member in product(phases, range(size)):
        peers = phase.level.peers(member)
        if phase.ring:
            sent, at = _ports(phase, member, shares, target)[0], phase.ring.index(phase.level.place(member))
            is_odd = np.arange(sent.first, sent.end) % target.tiles % 2
            for parity, way in enumerate((1, -1)):
                matrix[member, peers[phase.ring[(at + way) % len(peers)]]] += sent.counts[
                    is_odd == parity
                ].sum()
        else:
            for peer in set(peers) - {member}:
                owner = peer if phase.kind == "reduce-scatter" else member
                matrix[member, peer] += shares.bytes(owner % phase.parts, phase.parts).total()
    return matrix


def _buffer(kind: Kind | None, phases: list[Phase], shares: Shares) -> PerTile:
    """An all-reduce keeps its partial sums in its tensors. A reduce-scatter must leave those as they were."""
    landings = [phase.landing_bytes.counts for phase in phases if phase.landing_bytes]
    if not landings:
        return NOTHING
    landing = PerTile(shares.held.first, np.max(landings, axis=0))
    has_partial_sums = kind == "reduce-scatter" and (len(phases) > 1 or phases[0].ring)
    return landing + shares.most_bytes(phases[0].parts) if has_partial_sums else landing

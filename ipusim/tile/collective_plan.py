"""The phases of a collective, chosen by cost.

A group divides into levels as the pod does: the members in one machine, in one rack, and in different racks.
A reduce-scatter goes up the levels, so that each passes on only the share that the one below has left to it.
An all-gather comes back down, and an all-reduce does both:

    machine    reduce-scatter                                       all-gather      all the bytes
    rack            reduce-scatter                             all-gather           a quarter of them
    gateways             reduce-scatter, all-gather; or an all-reduce               a 64th

A ring uses the links best, but takes a round for each further member. A direct phase takes one round, in
which everyone sends to everyone. A direct all-reduce sends whole tensors, and saves the way back as well.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations, groupby, pairwise, permutations
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ipusim.target import Target
from ipusim.target.links import Pattern, pattern
from ipusim.tile.pertile import NOTHING, PerTile
from ipusim.tile.shares import Shares

Kind: TypeAlias = Literal["reduce-scatter", "all-gather", "all-reduce"]
Members: TypeAlias = tuple[tuple[int, ...], ...]
"""The IPUs of each group that takes the step at the same time."""

_MOST_DIRECT = 16  # members; the routes to weigh are their square, and more are quicker in two levels
_MOST_UNDIVIDED = 64  # the same, for members that do not divide into machines
_DIRECT_SHARE = 1 / 128  # of a tile's memory, which the terms of a direct sum may take to save rounds


class Level(NamedTuple):
    """Members whose numbers differ by multiples of `stride`, in runs of `size`, work together."""

    size: int
    stride: int

    @property
    def shares(self) -> int:
        """Into which the tensors are divided, at this level and those below together."""
        return self.size * self.stride

    def place(self, member: int) -> int:
        return member // self.stride % self.size

    def peers(self, member: int) -> range:
        first = member - self.place(member) * self.stride
        return range(first, first + self.shares, self.stride)


class Phase(NamedTuple):
    kind: Kind
    level: Level
    parts: int  # of the tensors, of which a message is one
    where: str
    ring: tuple[int, ...] | None
    """The places in the order in which even tiles pass shares on. Odd ones go backwards. None is direct."""
    sync_cycles: int
    link_cycles: int
    adding_cycles: PerTile
    landing_bytes: PerTile
    """Terms of a sum wait in a buffer, whereas results land in their place."""

    @property
    def cycles(self) -> int:
        return self.sync_cycles + self.link_cycles + self.adding_cycles.max()

    def __str__(self) -> str:
        size = self.level.size
        how = f"a ring of {size}, both ways" if self.ring else f"directly among {size}"
        return f"{self.kind} {self.where} [{how}]"


def plan(kind: Kind, shares: Shares, members: Members, system_ipus: int, target: Target) -> list[Phase]:
    if not shares.held:
        return []
    planner = _Planner(shares, members, system_ipus, target)
    plans = (each for levels in _divisions(members, target) for each in planner.plans(kind, levels))
    return min(plans, key=lambda phases: sum(phase.cycles for phase in phases))


@lru_cache(256)
def _divisions(members: Members, target: Target) -> list[list[Level]]:
    """Each way to stop at the machine and at the rack, or not to."""
    size = len(members[0])
    stops = sorted({_together(members, ipus) for ipus in (target.machine_ipus, target.rack_ipus) if ipus})
    stops = [stop for stop in stops if 1 < stop < size]
    ways = ([1, *some, size] for count in range(len(stops) + 1) for some in combinations(stops, count))
    return [
        [Level(above // below, below) for below, above in pairwise(way) if above > below]
        for way in ways
        if all(above % below == 0 for below, above in pairwise(way))
    ]


def _together(members: Members, ipus: int) -> int:
    """The longest equal runs into which the groups divide, so that each lies in one unit of so many IPUs."""
    return math.gcd(*(len(list(run)) for group in members for _, run in groupby(x // ipus for x in group)))


class _Planner:
    def __init__(self, shares: Shares, members: Members, system_ipus: int, target: Target) -> None:
        self._shares, self._members, self._system_ipus, self._target = shares, members, system_ipus, target
        self._best: dict[tuple[Kind, Level], Phase] = {}

    def plans(self, kind: Kind, levels: Sequence[Level]) -> Iterator[list[Phase]]:
        if kind != "all-reduce":
            yield [self._phase(kind, level) for level in (levels[::-1] if kind == "all-gather" else levels)]
            return
        for count in range(len(levels) + 1):
            below, above = levels[:count], levels[count:]
            if all(self._suits_direct(level, above[0].stride) for level in above):
                yield [
                    *(self._phase("reduce-scatter", level) for level in below),
                    *(self._costed("all-reduce", level, None, above[0].stride) for level in above),
                    *(self._phase("all-gather", level) for level in reversed(below)),
                ]

    def _phase(self, kind: Kind, level: Level) -> Phase:
        """A ring goes straight along a loop, and on an open ladder up one rail and back down the other."""
        if (kind, level) not in self._best:
            places = range(level.size)
            may_be_direct = level.size == 2 or self._suits_direct(level, level.shares)
            rings: list[tuple[int, ...] | None] = [None] * may_be_direct
            rings += [tuple(places), (*places[::2], *reversed(places[1::2]))] * (level.size > 2)
            choices = (self._costed(kind, level, ring, level.shares) for ring in rings)
            self._best[kind, level] = min(choices, key=lambda phase: phase.cycles)
        return self._best[kind, level]

    def _suits_direct(self, level: Level, parts: int) -> bool:
        landing = (level.size - 1) * self._shares.most_bytes(parts).max()
        most = _MOST_UNDIVIDED if level.size % self._target.machine_ipus else _MOST_DIRECT
        return level.size <= most and landing <= _DIRECT_SHARE * self._target.tile_bytes

    def _costed(self, kind: Kind, level: Level, ring: tuple[int, ...] | None, parts: int) -> Phase:
        target, message = self._target, self._shares.bytes(0, parts)
        rounds, peers = (level.size - 1, 1) if ring else (1, level.size - 1)
        ways = [message.counts[::2], message.counts[1::2]] if ring else [message.counts]
        routes, where = _wiring(self._members, level, ring, self._system_ipus, target)
        flowing = routes.seconds(max(int(x.sum()) for x in ways), int(max(map(np.count_nonzero, ways))))
        port = peers * message.max() / (target.exchange_bytes_per_cycle * target.link_payload_share)
        link = target.cycles(routes.latency_seconds) + max(target.cycles(flowing), math.ceil(port))
        landing = NOTHING if kind == "all-gather" else self._shares.most_bytes(parts) * peers
        adding = landing * (target.collective_add_cycles / target.vector_bytes)
        adding += PerTile.tally(landing.tiles(), target.launch_cycles + target.collective_round_cycles)
        sync = target.external_sync_cycles
        return Phase(kind, level, parts, where, ring, rounds * sync, rounds * link, adding * rounds, landing)


@lru_cache(1024)
def _wiring(
    members: Members, level: Level, ring: tuple[int, ...] | None, system_ipus: int, target: Target
) -> tuple[Pattern, str]:
    """The routes of one round in all the groups, and how far they reach."""
    firsts = [member for member in range(len(members[0])) if not level.place(member)]
    teams = [[group[peer] for peer in level.peers(first)] for group in members for first in firsts]
    if ring:
        steps = [pair for one, other in pairwise([*ring, ring[0]]) for pair in ((one, other), (other, one))]
    else:
        steps = list(permutations(range(level.size), 2))
    pairs = [(team[one], team[other]) for team in teams for one, other in steps]

    def within(ipus: int) -> bool:
        return not ipus or all(one // ipus == other // ipus for one, other in pairs)

    where = "between machines" if within(target.rack_ipus) else "between racks"
    return pattern(target, system_ipus, pairs), "in a machine" if within(target.machine_ipus) else where

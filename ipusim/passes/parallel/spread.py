"""Put to work the shards that a family has no units for, as when there are few key-value heads.

Each unit goes to a team of neighbouring shards. The product that ends the family cuts the unit's share of its
sum among the team, and that cut is followed back through what the product reads. What it does not reach is
repeated. For 2 key-value heads and 4 query heads, on 4 shards:

    shard               0    1    2    3
    output's rows       o0   o1   o2   o3
    queries             q0   q1   q2   q3
    keys, and cache     k0   k0   k1   k1

A family that cannot be cut like this keeps its padding. So does one that is trained, since the gradients of
what is repeated would need a sum within each team.
"""

from dataclasses import replace
from itertools import zip_longest

from ipusim import ops
from ipusim.ir import Value
from ipusim.passes.parallel.division import Division
from ipusim.passes.parallel.families import Dealt, Family
from ipusim.passes.parallel.flow import Flow
from ipusim.passes.parallel.sites import Site
from ipusim.passes.parallel.ways import Port, Way

Cuts = list[int | None]
"""For each segment of a value: the axis along which a team cuts its unit, or None if it repeats it."""


class _UncuttableError(Exception):
    """Teams of this size do not suit the family."""


def spread(family: Family, dealt: Dealt, flow: Flow, shards: int) -> Dealt:
    """Deal the family out again, to the largest teams that suit it. If none do, it stays as `dealt`."""
    teams, ways = range(shards // family.units, 1, -1), family.ways
    if teams and any(way.sums for way in ways.values()) and all(map(_allows_teams, ways, ways.values())):
        for team in teams:
            try:
                return _Spreader(family, dealt, flow, team).spread()
            except _UncuttableError:
                continue
    return dealt


def _allows_teams(site: Site, way: Way) -> bool:
    """Not if it finds its place in the whole from the shard's number, or would sum what is repeated."""
    if site.node.settings.backward or site.is_a(ops.LogSoftmax, ops.ScatterAdd, ops.Conv):
        return False
    if isinstance(op := site.node.op, ops.Elementwise | ops.Formula):
        return not op.expression([x.dtype for x in site.node.inputs]).random_keys()
    return not way.sums or site.is_a(ops.MatMul, ops.QuantizedMatMul)


class _Spreader:
    def __init__(self, family: Family, dealt: Dealt, flow: Flow, team: int) -> None:
        self._family, self._dealt, self._flow, self._team = family, dealt, flow, team
        self._wanted: dict[tuple[Value, int], int | None] = {}  # the cut of each segment of a value

    def spread(self) -> Dealt:
        cuts = {site: self._follow(site, way) for site, way in reversed(self._family.ways.items())}
        return {
            site: [self._divided(*each) for each in zip(site.values, dealt, cuts[site], strict=True)]
            for site, dealt in self._dealt.items()
        }

    def _follow(self, site: Site, way: Way) -> list[Cuts]:
        """How its operands and results are cut, given what its readers want."""
        cuts = self._along_own_way(site, way) or self._along_another_way(site)
        kept = way.results[0] and way.results[0].window  # a slice has no say in what it leaves out
        for x, port, own in zip(site.values, way.ports, cuts, strict=True):
            if port and self._family.binds(x, port):
                for index, piece in enumerate(self._family.pieces(site, port)):
                    if not kept or piece.start in kept:
                        _require(self._wanted.setdefault((x, index), own[index]) == own[index])
        return cuts

    def _along_own_way(self, site: Site, way: Way) -> list[Cuts] | None:
        """Cut the axis that is divided already, if its units are made of smaller ones, as of heads."""
        pieces = self._family.pieces
        cut = set(pieces(site, Port(0)) if way.sums else ())
        for y, port in zip(site.results, way.results, strict=True):
            for index, piece in enumerate(pieces(site, port) if port else ()):
                if port and (axis := self._wanted.get((y, index))) is not None:
                    if axis != port.axis:
                        return None
                    cut.add(piece)
        if any(len(piece) % (self._family.units * self._team) for piece in cut):
            return None
        return [[p.axis if each in cut else None for each in pieces(site, p)] if p else [] for p in way.ports]

    def _along_another_way(self, site: Site) -> list[Cuts]:
        """Cut a second axis, as where the heads of a group have become the rows of one product."""
        divisions, axis = self._dealt[site], self._wanted.get((site.results[0], 0))
        if axis is None or site.results[1:] or site.is_a(ops.Slice, ops.Gather):
            raise _UncuttableError
        for way in site.ways:
            if (port := way.results[0]) and port.axis == axis:
                laps, rest = divmod(_laps(divisions[-1], axis), port.laps)
                if not rest and way.extent % (laps * self._team) == 0:
                    pairs = list(zip(way.ports, divisions, strict=True))
                    _require(all(not p.window and p.laps * laps == _laps(d, p.axis) for p, d in pairs if p))
                    return [[p.axis if p else None] * len(d.segments) if d else [] for p, d in pairs]
        raise _UncuttableError

    def _divided(self, x: Value, division: Division | None, cuts: Cuts) -> Division | None:
        if not division:
            return None
        if self._family.binds(x, Port(division.axis)):
            cuts = [self._wanted.get((x, index)) for index in range(len(cuts))]
        inner = None if cuts[0] == division.axis else cuts[0]
        _require(inner is None or self._stays_inside(x, division.axis))
        copies = tuple(1 if axis == division.axis else self._team for axis in cuts)
        units = division.units * self._team
        return replace(division, units=units, copies=copies if max(copies) > 1 else (), inner_axis=inner)

    def _stays_inside(self, x: Value, axis: int) -> bool:
        """What is divided along two axes can be neither stored nor converted."""
        wanted = (
            division and division.axis
            for reader in self._flow.readers[x]
            for each, division in zip_longest(reader.values, self._dealt.get(reader, ()))
            if each is x
        )
        is_computed = self._family.binds(x, Port(axis)) and not x.data
        return is_computed and x not in self._flow.returned and set(wanted) == {axis}


def _laps(division: Division | None, axis: int) -> int:
    """How many runs of the axis a team cuts, each by itself."""
    if division is None or len(set(division.segments)) > 1:
        raise _UncuttableError
    return len(division.segments) * division.units if axis == division.axis else 1


def _require(condition: bool) -> None:
    if not condition:
        raise _UncuttableError

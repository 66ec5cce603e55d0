"""From the axes that are divided, to the indices that each shard has.

The ways that a divided value joins are one family, and must agree. A slice or a concatenation cuts the
family's axes into segments, each of which is divided by itself. The family has as many units as go into
every segment. So a reshape into heads makes whole heads the units, from the projections to the cache.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from ipusim.ir import Value
from ipusim.passes.parallel.choose import Choice
from ipusim.passes.parallel.division import Division
from ipusim.passes.parallel.sites import Site
from ipusim.passes.parallel.ways import Port, Way

Dealt = dict[Site, list[Division | None]]
"""How each site has its operands and its results."""


class Family:
    def __init__(self, choice: Choice, sites: list[Site], joined: dict[Value, list[Site]]) -> None:
        self.ways = {site: choice.ways[site] for site in sites}
        self._axes, self._joined = choice.axes, joined
        self._cuts = {site: _own_cuts(way) for site, way in self.ways.items()}
        self.units = math.gcd(*(cut for cuts in self._cuts.values() for cut in cuts))
        """If it is 1, there is nothing to deal out."""
        self._spread_cuts()

    def deal(self, shards: int) -> Dealt:
        return {
            site: [
                port and self._division(site, x, port, shards)
                for x, port in zip(site.values, way.ports, strict=True)
            ]
            for site, way in self.ways.items()
        }

    def binds(self, x: Value, port: Port) -> bool:
        """Whether the value is divided as the port wants, and so is not converted."""
        return self._axes.get(x) == port.axis

    def pieces(self, site: Site, port: Port) -> list[range]:
        """For each segment at a port: its part of the way's range."""
        pieces = (range(*ends) for ends in pairwise(sorted(self._cuts[site])))
        return [each for each in pieces if not port.window or each.start in port.window] * port.laps

    def _division(self, site: Site, x: Value, port: Port, shards: int) -> Division:
        cuts = sorted(self._cuts_of(site, x, port))
        return Division(port.axis, tuple(stop - start for start, stop in pairwise(cuts)), self.units, shards)

    def culprits(self) -> list[tuple[Site, Way]]:
        """Of a family without units: ways that it might have some without."""
        found, units = [], 0
        for site, way in self.ways.items():
            if (shared := math.gcd(units, way.extent)) > 1:
                units = shared
            else:
                found.append((site, way))
        cutting = [each for each in self.ways.items() if any(port and port.window for port in each[1].ports)]
        lapping = [
            each for each in self.ways.items() if any(port and port.laps > 1 for port in each[1].ports)
        ]
        return cutting or found or lapping

    def _spread_cuts(self) -> None:
        """Until the sites on either side of each value cut it alike."""
        waiting, seen = list(self.ways), defaultdict[Value, set[int]](set)
        while waiting and self.units > 1:
            site = waiting.pop()
            for x, port in _matched(site, self.ways[site], self._axes):
                if not (cuts := self._cuts_of(site, x, port)) <= seen[x]:
                    seen[x] |= cuts
                    waiting += [other for other in self._joined[x] if self._take_cuts(other, x, cuts)]

    def _cuts_of(self, site: Site, x: Value, port: Port) -> set[int]:
        window, step = _reach(self.ways[site], x, port)
        own = [cut - window.start for cut in self._cuts[site] if window.start <= cut <= window.stop]
        return {(lap * len(window) + cut) * step for lap in range(port.laps) for cut in own}

    def _take_cuts(self, site: Site, x: Value, cuts: set[int]) -> bool:
        """Returns whether any was new."""
        own, before = self._cuts[site], len(self._cuts[site])
        for each, port in _matched(site, self.ways[site], self._axes):
            if each is x:
                window, step = _reach(self.ways[site], x, port)
                own.update(window.start + cut // step % len(window) for cut in cuts)
                self.units = 1 if any(cut % step for cut in cuts) else math.gcd(self.units, *own)
        return len(own) > before


def families(choice: Choice, order: list[Site]) -> Iterator[Family]:
    places = {site: place for place, site in enumerate(order) if site in choice.ways}
    joined: defaultdict[Value, list[Site]] = defaultdict(list)
    for site in places:
        for x, _ in _matched(site, choice.ways[site], choice.axes):
            joined[x].append(site)
    seen: set[Site] = set()
    for first in (site for site in places if site not in seen):
        members = [first]
        seen.add(first)
        for site in members:
            for x, _ in _matched(site, choice.ways[site], choice.axes):
                new = dict.fromkeys(other for other in joined[x] if other not in seen)
                seen.update(new)
                members += new
        yield Family(choice, sorted(members, key=places.__getitem__), joined)


def _matched(site: Site, way: Way, axes: dict[Value, int | None]) -> list[tuple[Value, Port]]:
    """The values that are divided as the way wants. The others are converted, and so bind nobody."""
    return [(x, port) for x, port in site.ports(way) if axes.get(x) == port.axis]


def _own_cuts(way: Way) -> set[int]:
    windows = (port.window for port in way.ports if port and port.window)
    return {0, way.extent, *(end for window in windows for end in (window.start, window.stop))}


def _reach(way: Way, x: Value, port: Port) -> tuple[range, int]:
    """The part of the way's range that the axis has, and the elements in each step of that."""
    window = port.window or range(way.extent)
    return window, x.shape[port.axis] // (port.laps * len(window))

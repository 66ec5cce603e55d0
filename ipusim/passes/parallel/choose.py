"""Choose a way for each site, and so the axis along which each value is divided.

Any choice is correct, since the rewrite converts an operand that is not as its reader wants it. A good one
needs few conversions. The sites are visited in order:

    - A site follows an operand that is divided already, if it has a way to.
    - If not, a product divides its weight by columns, and a look-up its table by rows.
    - A stored value is divided as its first reader wants, back through any views.

So the next product finds its operand divided along the contraction, and divides its weight by rows. That is
Megatron's layout, and in the backward pass the weights lead to its mirror image.
"""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from ipusim import ops
from ipusim.ir import Role, Value
from ipusim.passes.parallel.flow import Flow
from ipusim.passes.parallel.sites import Site
from ipusim.passes.parallel.ways import Port, Way


@dataclass
class Choice:
    ways: dict[Site, Way] = field(default_factory=dict)  # the other sites compute everything on every shard
    axes: dict[Value, int | None] = field(default_factory=dict)  # None if it is not divided
    outvoted: set[tuple[Site, Way]] = field(default_factory=set)  # ways that an operand wanted in vain
    wishes: dict[Value, int] = field(default_factory=dict)  # whole state, of which a reader wants only a part


def choose(flow: Flow, banned: Container[tuple[Site, Way]], given: Mapping[Value, int]) -> Choice:
    """`given` has the axes of some stored values."""
    chooser = _Chooser(flow, banned, given)
    for site in flow.sites:
        if site not in flow.forms:
            chooser.decide(site)
    for site in flow.sites:
        if site in chooser.open:
            chooser.decide(site)
    for site in reversed(flow.sites):
        chooser.serve_readers(site)
    chooser.note_wishes()
    return chooser.choice


class _Chooser:
    def __init__(self, flow: Flow, banned: Container[tuple[Site, Way]], given: Mapping[Value, int]) -> None:
        self._flow, self.choice = flow, Choice(axes={**given, **dict.fromkeys(flow.indivisible())})
        self._axes = self.choice.axes
        self._ways = {site: [way for way in site.ways if (site, way) not in banned] for site in flow.sites}
        self.open = set(flow.sites)
        self._served: dict[Site, int] = {}  # the units that its readers' part is made of
        self._debts: dict[tuple[Value, int], int] = {}
        """The bytes that dividing a value along an axis will put through a collective, at the least."""
        self._gathered: set[tuple[Value, int]] = set()
        """Where one reader needs the whole, so that the others may as well use that."""
        for site in reversed(flow.sites):
            self._look_ahead(site)

    def decide(self, site: Site) -> None:
        leader = self._flow.leader(site)
        for x in (*site.operands, *([leader] if leader else [])):
            self._catch_up(x)
        way = self._way_giving(site, self._axes[leader]) if leader in self._axes else self._following(site)
        if leader and not (way and (port := way.results[0]) and self._pull(leader, port.axis)):
            self._keep_whole(leader, even_matrices=True)
            way = None
        self._adopt(site, way)

    def serve_readers(self, site: Site) -> None:
        """If they all want the same part of its result, it computes just that.

        Not if that would cut the part anew. Nor if it would take a part of something larger, unless that is
        state, or the site is a product, whose work outweighs the copy.
        """
        if site in self.choice.ways or len(site.results) != 1 or self._flow.leader(site):
            return
        [y] = site.results
        wanted = {axis for reader in self._flow.readers[y] for axis in self._wanted(reader, y)}
        if len(wanted) != 1 or y.data or y in self._flow.returned:
            return
        if way := self._way_giving(site, wanted.pop()):
            readers = self._flow.readers[y]
            units = math.gcd(*(self._served.get(each) or self.choice.ways[each].extent for each in readers))
            is_plain = way.extent % units == 0 and all(port == Port(port.axis) for _, port in site.ports(way))
            larger = (x for x, _ in site.ports(way) if x.type.size > y.type.size)
            if is_plain and (site.is_a(*ops.PRODUCTS) or self._flow.versions.issuperset(larger)):
                self._served[site] = units
                self._adopt(site, way)

    def note_wishes(self) -> None:
        for site, way in self.choice.ways.items():
            for state, axis in self._states(site, way):
                if self._axes.get(state) is None and not self._is_read_whole(state, axis):
                    self.choice.wishes.setdefault(state, axis)

    def _states(self, site: Site, way: Way) -> Iterable[tuple[Value, int]]:
        """The state that its divided operands are views or new versions of, each with its own axis."""
        for x, port in zip(site.operands, way.operands, strict=True):
            while port and x in self._flow.versions and (maker := self._flow.makers.get(x)):
                earlier = self._way_giving(maker, port.axis)
                x, port = maker.operands[0], earlier.operands[0] if earlier else None
            if port and x.is_state:
                yield x, port.axis

    def _look_ahead(self, site: Site) -> None:
        owed = [(way, self._debt(site, way)) for way in self._ways[site]]
        for index, x in enumerate(site.operands):
            for axis in range(x.type.rank):
                options = [each for each in owed if (port := each[0].operands[index]) and port.axis == axis]
                debt = min([x.type.bytes, *(debt for _, debt in options)])
                self._debts[x, axis] = max(debt, self._debts.get((x, axis), 0))
                is_shared = len(self._flow.readers[x]) > 1
                if all(is_shared and _takes_statistics(site, way) for way, _ in options):
                    self._gathered.add((x, axis))

    def _debt(self, site: Site, way: Way) -> int:
        """The all-reduce after a weight's rows is the price of dividing the weight, and no debt."""
        sum_costs = site not in self._flow.weights
        return max(
            self._debts.get((y, port.axis), 0) if port else y.type.bytes * sum_costs
            for y, port in zip(site.results, way.results, strict=True)
        )

    def _pays(self, site: Site, way: Way, leading: list[Value]) -> bool:
        """Whether to stay divided. Gathering now may move less, or another reader may need state whole."""
        if any(x not in self._axes and self._is_read_whole(x, axis) for x, axis in self._states(site, way)):
            return False
        return self._debt(site, way) <= sum(x.type.bytes for x in leading)

    def _is_read_whole(self, x: Value, axis: int) -> bool:
        return self._debts[x, axis] == x.type.bytes

    def _following(self, site: Site) -> Way | None:
        """The way that its operands suggest."""
        weights = self._flow.weights.get(site, [])
        led = {way: leading for way in self._ways[site] if (leading := self._leading(site, way))}
        if site in self._flow.forms:
            options = list(led)
        elif not weights:
            options = [way for way in led if self._pays(site, way, led[way])]
        elif self._axes.get(weights[0]) is not None:
            options = [way for way in led if weights[0] in led[way]]
        else:
            dividing = [way for way in self._ways[site] if way.operands[site.operands.index(weights[0])]]
            first = [way for way in dividing if way.sums == isinstance(site.node.op, ops.Gather)][:1]
            options = [way for way in dividing if way in led] or first
        if not options:
            return None
        best = min(options, key=lambda way: self._debt(site, way))
        self.choice.outvoted.update((site, way) for way in led if not set(led[way]) & set(led.get(best, ())))
        return best

    def _leading(self, site: Site, way: Way) -> list[Value]:
        """The operands that are divided as the way wants, and that it would cost something to have whole."""
        pairs = zip(site.operands, way.operands, strict=True)
        return [
            x
            for x, port in pairs
            if port and self._axes.get(x) == port.axis and self._leads(site, x, port.axis)
        ]

    def _leads(self, site: Site, x: Value, axis: int) -> bool:
        if source := self._flow.sources.get(x):  # a plain constant can be stored twice
            return x.role is not Role.CONSTANT or source in self._flow.matrices
        return site in self._flow.weights or (x, axis) not in self._gathered

    def _adopt(self, site: Site, way: Way | None) -> None:
        self.open.discard(site)
        if way:
            self.choice.ways[site] = way
        for index, y in enumerate(site.results):
            self._axes[y] = port.axis if way and (port := way.results[index]) else None
        for index, x in enumerate(site.operands):
            if way and (port := way.operands[index]):
                self._pull(x, port.axis)
            else:
                self._keep_whole(x)

    def _catch_up(self, x: Value) -> None:
        """A form is left open until it is read, or until what it is made of has been divided."""
        if (maker := self._flow.makers.get(x)) in self.open and maker:
            for operand in maker.operands:
                self._catch_up(operand)
            if way := self._following(maker):
                self._adopt(maker, way)

    def _pull(self, x: Value, axis: int) -> bool:
        """Have a stored value, or a form of one, divided like this if that is still open."""
        maker = self._flow.makers.get(x)
        if x.data and not maker:
            self._axes.setdefault(x, axis)
        elif maker and maker in self.open and (way := self._way_giving(maker, axis)):
            pairs = zip(maker.operands, way.operands, strict=True)
            if any(port and self._pull(operand, port.axis) for operand, port in pairs):
                self._adopt(maker, way)
        return self._axes.get(x) == axis

    def _keep_whole(self, x: Value, even_matrices: bool = False) -> None:
        """A matrix stays open, for the sake of a product that comes later."""
        if maker := self._flow.makers.get(x):
            for operand in maker.operands if maker in self.open else ():
                self._keep_whole(operand, even_matrices)
        elif even_matrices or x not in self._flow.matrices:
            self._axes.setdefault(x, None)

    def _way_giving(self, site: Site, axis: int | None) -> Way | None:
        return next((way for way in self._ways[site] if (port := way.results[0]) and port.axis == axis), None)

    def _wanted(self, reader: Site, x: Value) -> Iterable[int | None]:
        way = self.choice.ways.get(reader)
        for index, operand in enumerate(reader.operands):
            if operand is x:
                yield port.axis if way and (port := way.operands[index]) else None


def _takes_statistics(site: Site, way: Way) -> bool:
    """Whether the way sums a statistic of each row, as in a norm that is spelt out, and not a loss."""
    is_forward = not site.node.settings.backward
    return is_forward and way.sums and site.is_a(ops.Reduce) and site.results[0].type.size > 1

"""What the planner knows of the sites before it chooses: who reads what, and which operands are weights."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median

from ipusim import ops
from ipusim.ir import Context, Kind, Op, Value, aliases
from ipusim.passes.parallel.sites import Site

_LONGEST_FORM = 8  # sites between a stored value and a form of it


class Flow:
    """A form of a stored value is made of stored values alone, as a weight's transpose or cast is."""

    def __init__(self, sites: list[Site], returned: Iterable[Value]) -> None:
        self.sites, self.returned = sites, set(returned)
        self.makers = {y: site for site in sites for y in site.results}
        self.readers: defaultdict[Value, list[Site]] = defaultdict(list)
        self.sources: dict[Value, Value] = {}
        """For each stored value and each form: the largest stored value that it is made of."""
        self.forms: set[Site] = set()
        self.versions: set[Value] = set()
        """State, what views it, and what it becomes when part of it is written."""
        self._depths: dict[Value, int] = {}
        self._reworked: set[Value] = set()  # trained, and with a form that is more than a view or a cast
        for site in sites:
            self._enter(site)

        products = (site for site in sites if site.is_a(*ops.PRODUCTS))
        self.weights = {site: found for site in products if (found := self._factors(site))}
        """For the products and look-ups that are worth dividing: the operands that make them so."""
        self.matrices = {self.sources[x] for found in self.weights.values() for x in found}
        typical = median(x.type.bytes for x in self.matrices) if self.matrices else 0
        tables = {site: site.operands[0] for site in sites if site.is_a(ops.Gather)}
        for site, table in tables.items():
            if self._is_matrix(table) and (
                self.sources[table] in self.matrices or table.type.bytes >= typical
            ):
                self.weights[site] = [table]
                self.matrices.add(self.sources[table])

    def plain_weights(self, site: Site) -> list[Value]:
        """The site's weights whose padding stays finite. A weight norm would make NaN of padding at zero."""
        return [x for x in self.weights.get(site, []) if self.sources[x] not in self._reworked]

    def leader(self, site: Site) -> Value | None:
        """What the site's result must be divided like: the variable that it writes, or is about to."""
        node = site.node
        if not site.is_a(Op):
            return None
        if isinstance(node.op, ops.Assign):
            return site.operands[0]
        if node.overwrites is not None:
            return site.operands[node.overwrites]
        return node.output.of if node.output.kind is Kind.WHOLE_GRADIENT else None

    def indivisible(self) -> Iterable[Value]:
        """What is overwritten through a view, or by an op without a rule."""
        for site in self.sites:
            x = aliases.written(site.node) if site.is_a(Op) else None
            if x and (not site.ways or (x.producer and x.producer.op.is_view)):
                yield from aliases.owners(x)

    def _enter(self, site: Site) -> None:
        for x in site.operands:
            self.readers[x].append(site)
            if x.data and x not in self.sources:
                self.sources[x], self._depths[x] = x, 0
        self.versions.update(x for x in site.operands if x.is_state)
        if site.is_a(ops.View, ops.Scatter, ops.ScatterAdd) and site.operands[0] in self.versions:
            self.versions.update(site.results)
        if not site.operands or not all(x in self.sources for x in site.operands):
            return
        depth = 1 + max(self._depths[x] for x in site.operands)
        if depth <= _LONGEST_FORM and not site.is_a(*ops.PRODUCTS, ops.Gather) and not self.leader(site):
            self.forms.add(site)
            source = max((self.sources[x] for x in site.operands), key=lambda x: x.type.size)
            self.sources |= dict.fromkeys(site.results, source)
            self._depths |= dict.fromkeys(site.results, depth)
            is_forward = site.node.settings.context is Context.NORMAL and not site.node.settings.backward
            if source.is_trained and is_forward and site.is_a(Op) and not site.is_a(ops.View, ops.Cast):
                self._reworked.add(source)

    def _factors(self, site: Site) -> list[Value]:
        if isinstance(site.node.op, ops.QuantizedMatMul):
            return [x for x in site.operands[1:] if x in self.sources]
        return sorted(filter(self._is_matrix, site.operands), key=lambda x: x.type.size)[-1:]

    def _is_matrix(self, x: Value) -> bool:
        source = self.sources.get(x)
        return bool(source and not source.is_state and sum(extent > 1 for extent in source.shape) > 1)

"""How every value is shared: whole on each shard, divided along an axis, or as the terms of a sum."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ipusim import ops
from ipusim.ir import Value
from ipusim.passes.parallel.choose import choose
from ipusim.passes.parallel.division import Division
from ipusim.passes.parallel.families import Dealt, Family, families
from ipusim.passes.parallel.flow import Flow
from ipusim.passes.parallel.sites import Site
from ipusim.passes.parallel.spread import spread
from ipusim.passes.parallel.ways import Way

_ROUNDS = 4  # each learns from the ways that went wrong in the last
_LINEAR = (ops.Add, ops.Concat, ops.Identity, ops.ReduceSum, ops.Reshape, ops.Transpose)


@dataclass
class Plan:
    shards: int
    ways: dict[Site, Way] = field(default_factory=dict)
    wanted: dict[Site, list[Division | None]] = field(default_factory=dict)  # for each operand
    divisions: dict[Value, Division] = field(default_factory=dict)
    partial: set[Value] = field(default_factory=set)
    terms: dict[Site, list[Value]] = field(default_factory=dict)  # operands that it takes unsummed


def plan(flow: Flow, shards: int) -> Plan:
    banned: set[tuple[Site, Way]] = set()
    given: dict[Value, int] = {}
    for _ in range(_ROUNDS):
        choice = choose(flow, banned, given)
        found = list(families(choice, flow.sites))
        wrong = choice.outvoted.union(*(family.culprits() for family in found if family.units == 1))
        wrong = {(site, way) for site, way in wrong if not flow.leader(site)}
        if not wrong and not choice.wishes:
            break
        banned, given = banned | wrong, given | choice.wishes
    made = Plan(shards)
    for family in (each for each in found if each.units > 1):
        _enter(made, family, spread(family, family.deal(shards), flow, shards))
    _delay_sums(made, flow)
    return made


def _enter(made: Plan, family: Family, dealt: Dealt) -> None:
    for site, way in family.ways.items():
        made.ways[site], made.wanted[site] = way, dealt[site][: len(site.operands)]
        for x, port, division in zip(site.values, way.ports, dealt[site], strict=True):
            if port and division and family.binds(x, port):
                made.divisions[x] = division
        made.partial.update(y for y, port in zip(site.results, way.results, strict=True) if not port)


def _delay_sums(made: Plan, flow: Flow) -> None:
    """Partial sums that are added together need one all-reduce between them, after that addition."""
    reached = set(made.partial)
    feeding: dict[Site, list[Value]] = {}
    for site in flow.sites:
        is_linear = type(site.node.op) in _LINEAR and site.is_a(*_LINEAR) and site not in made.ways
        if is_linear and (terms := list(_passed_on(flow, site, reached))):
            feeding[site] = terms
            reached.update(site.results)
    for site, terms in reversed(feeding.items()):
        if len(terms) > 1 or site.node.output in made.partial:
            made.terms[site] = terms
            made.partial.update([*terms, site.node.output])


def _passed_on(flow: Flow, site: Site, terms: set[Value]) -> Iterable[Value]:
    """Those that nothing else needs summed, and that are made where and when the site runs.

    One number may go into several sums, as a gradient's norm does for clipping and for the loss scale.
    """
    here = site.node.settings
    for x in site.operands:
        if x in terms and (len(flow.readers[x]) == 1 or x.type.size == 1) and x not in flow.returned:
            there = flow.makers[x].node.settings
            if (there.ipu, there.stage, there.context) == (here.ipu, here.stage, here.context):
                yield x

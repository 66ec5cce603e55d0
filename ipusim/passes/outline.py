"""Find what repeats in the scheduled graph, and mark each repeat as a call of one function.

Nodes are compared by structure alone. There are two sizes of function, and the larger calls the smaller:

    q k s v c o n e f n   q k s v c o n e f n   q k s v c o n e f n   h
    `------layer0-----'   `------layer0-----'   `------layer0-----'       runs that follow one another
    q, k, v, o: MatMul0                                                   an op, wherever it comes again

A layer's call stands for all the calls inside it, and an op's function serves the part of a layer that a
pipeline's cut leaves over, and recomputation. The nodes stay in the graph, as each call's provenance.

Results are the same bit for bit without this pass. The one exception is `stochastic_rounding=True` together
with dropout, where the roundings outside the updates draw other random numbers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

import numpy as np

from ipusim import ops
from ipusim.dtypes import Ints
from ipusim.ir import Graph, Node, Op, Span, Value, aliases
from ipusim.ops.few_rows import GatherWhereHeld
from ipusim.ops.remote import RemoteLoad

_LEAST_CALLS = 3  # in a layer; with fewer, passing its arguments takes as much code as the calls would
_ODD = 2  # appearances at most: a node, and its recomputation
_PERIODS_TRIED = 32


def outline(graph: Graph) -> None:
    graphs = [*graph.subgraphs(), graph]
    kinds = _kinds(graph.all_nodes())
    counts = Counter(kinds.values())
    repeated = {node: kind for node, kind in kinds.items() if counts[kind] > 1}
    names = _Names()
    for each in graphs:
        sections = [_odd_scalars_first(list(nodes), kinds) for _, nodes in groupby(each, _section)]
        each.arrange([node for section in sections for node in section])
        # An anchor is recorded straight after its producer, so no layer can hold that.
        enclosable = (repeated.keys() & each) - {y.producer for y in each.outputs.values()}
        for section in sections:
            for node in section:
                node.spans = ()
            delays = dict(zip(section, _delays(section).tolist(), strict=False))
            for is_inside, nodes in groupby(section, enclosable.__contains__):
                if is_inside:
                    _mark_layers(list(nodes), repeated, delays, names)
    for node, kind in repeated.items():
        if not (node.op.is_view or _leaves_layout(node.op) or isinstance(node.op, GatherWhereHeld)):
            node.spans += (Span(names.of(node.op.type, kind), (node,)),)


class _Names:
    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._taken: Counter[str] = Counter()

    def of(self, stem: str, structure: Hashable) -> str:
        if structure not in self._names:
            self._names[structure] = f"{stem}_{self._taken[stem]}"
            self._taken[stem] += 1
        return self._names[structure]


def _kinds(nodes: Sequence[Node]) -> dict[Node, int]:
    """A number for each node that a function can hold. Nodes with one number lower alike."""
    numbers: dict[Hashable, int] = {}
    kinds = {}
    attributes: dict[int, object] = {}  # by the op's id; the updates of all weights share a few
    for node in nodes:
        if _stays_outside(node.op):
            continue
        if id(node.op) not in attributes:
            attributes[id(node.op)] = _exact(node.op)
        operands = [(x.type, node.inputs.index(x)) for x in node.inputs]
        own = node.overwrites, node.settings.partials, node.settings.memory_proportion, node.origin.type
        try:
            kinds[node] = numbers.setdefault((attributes[id(node.op)], own, *operands), len(numbers))
        except TypeError:  # a user's op may hold an array, which has no hash
            continue
    return kinds


def _stays_outside(op: Op) -> bool:
    """A collective over shards is part of every layer, and on one of the graph's IPUs. Others are not."""
    is_apart = isinstance(op, ops.IpuCopy | ops.Collective) and not isinstance(op, ops.AcrossShards)
    return is_apart or bool(op.regions())


def _leaves_layout(op: Op) -> bool:
    """Whether the first reader of its result lays that out, which a function of its own would prevent."""
    return isinstance(op, ops.WriteIntoState) or (isinstance(op, RemoteLoad) and not op.for_update)


def _exact(attribute: object) -> object:
    """Unlike ==, it tells 0.0 from -0.0, and 1 from 1.0."""
    if isinstance(attribute, (float, np.generic)):
        return type(attribute), repr(attribute)
    if isinstance(attribute, tuple):
        parts: Sequence[object] = attribute
    elif (fields := getattr(attribute, "__dataclass_fields__", None)) is not None:
        parts = [getattr(attribute, name, None) for name in fields]
    else:
        return attribute
    return type(attribute), *[x if type(x) is int else _exact(x) for x in parts]


def _section(node: Node) -> Hashable:
    """A call stays within one."""
    return node.settings.program, node.settings.context, node.settings.stage, node.settings.ipu


def _odd_scalars_first(nodes: list[Node], kinds: dict[Node, int]) -> list[Node]:
    """A scalar that each layer makes in its own way, such as a dropout's key, is made before them all."""
    counts = Counter(map(kinds.get, nodes))
    section, movable, first = set(nodes), set[Node](), set[Node]()
    for node in nodes:
        is_free = node.overwrites is None and _is_scalar(node)
        if is_free and movable.issuperset(section.intersection(node.predecessors())):
            movable.add(node)
            if counts[kinds.get(node)] <= _ODD and isinstance(node.op, ops.Elementwise):
                first.add(node)
    for node in reversed(nodes):
        if node in first:
            first.update(section.intersection(node.predecessors()))
    return sorted(nodes, key=lambda node: node not in first)


def _is_scalar(node: Node) -> bool:
    """It makes scalars from scalars, or from a stash of them."""
    touched = node.outputs if isinstance(node.op, ops.Restore) else node.outputs + node.inputs
    return not any(x.shape for x in touched)


def _mark_layers(nodes: list[Node], kinds: dict[Node, int], delays: dict[Node, int], names: _Names) -> None:
    tokens = np.array([kinds[node] for node in nodes])
    is_call = np.array([not node.op.is_view for node in nodes])
    for start, period, count in _tandem_repeats(tokens, is_call, np.array([delays[node] for node in nodes])):
        for first in range(start, start + count * period, period):
            layer = tuple(nodes[first : first + period])
            structure = tuple(kinds[node] for node in layer), _wiring(layer)
            span = Span(names.of("layer", structure), layer)
            for node in layer:
                node.spans = (span,)


def _delays(nodes: list[Node]) -> Ints:
    """How far after each node a layer can next begin.

    A load, or a write into state, stays with the first node to read the result, which chooses its layout.
    """
    place, delays = {node: index for index, node in enumerate(nodes)}, np.zeros(len(nodes) + 1, np.int64)
    for index, node in reversed(list(enumerate(nodes))):
        if _leaves_layout(node.op):
            readers = aliases.readers(aliases.views(node.output))
            last = min((place[each] for each in readers if each in place), default=index)
            delays[index + 1 : last + 1] = np.arange(last - index, 0, -1) + delays[last + 1]
    return delays


def _wiring(nodes: Sequence[Node]) -> tuple[int, ...]:
    """Which value each operand and result is, counting the values in the order in which they appear."""
    numbers: dict[Value, int] = {}
    return tuple([numbers.setdefault(x, len(numbers)) for node in nodes for x in node.inputs + node.outputs])


def _tandem_repeats(tokens: Ints, is_call: Ints, delays: Ints) -> Iterator[tuple[int, int, int]]:
    """The start, period and count of each. The one that saves most calls goes first, and splits the rest."""
    pending = [(0, len(tokens))]
    while pending:
        low, high = pending.pop()
        if high - low >= 2 * _LEAST_CALLS and (
            best := _best_repeat(tokens[low:high], is_call[low:high], delays[low:high])
        ):
            start, period, count = best
            yield low + start, period, count
            pending += [(low, low + start), (low + start + period * count, high)]


def _best_repeat(tokens: Ints, is_call: Ints, delays: Ints) -> tuple[int, int, int] | None:
    calls_before = np.append(0, np.cumsum(is_call))
    best, most = None, 0
    for period in _likely_periods(tokens):
        breaks = np.flatnonzero(np.concatenate([[True], tokens[period:] != tokens[:-period], [True]]))
        starts = np.minimum(breaks[:-1] + delays[breaks[:-1]], breaks[1:] - 1)
        further = (breaks[1:] - 1 - starts) // period
        calls = calls_before[starts + period] - calls_before[starts]
        saved = further * calls * (calls >= _LEAST_CALLS)
        if saved[run := saved.argmax()] > most:
            best, most = (int(starts[run]), period, int(further[run]) + 1), saved[run]
    return best


def _likely_periods(tokens: Ints) -> list[int]:
    """The commonest distances from a token to its next appearance, shortest first."""
    order = np.argsort(tokens, kind="stable")
    distances = np.diff(order)[np.diff(tokens[order]) == 0]
    counts = np.bincount(distances[(distances >= _LEAST_CALLS) & (2 * distances <= len(tokens))])
    commonest = np.argsort(-counts, kind="stable")[:_PERIODS_TRIED]
    return sorted(commonest[counts[commonest] > 0].tolist())

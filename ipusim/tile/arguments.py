"""How a call passes its arguments.

Temporaries are passed by address, and so are a model's state and whatever the function updates. A weight
outlives every call, so it can never share the storage of a parameter. Where the calls on an IPU have
different weights, the function copies each to a local just before it reads it, unless that copy
would be most of the step's time or a good part of a tile.

Each call's temporaries are placed by their own lifetimes, as if the code could reach any address. Poplar may
have to copy an activation that outlives its call, such as one kept for the backward pass. That copy is not
charged. It is at most one op's operands, about 2% of a tile at the peak of MLPerf's BERT-large and 5% at that
of its ResNet-50, and no measurement is that fine.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ipusim.dtypes import device_bytes
from ipusim.target import Target
from ipusim.tile.compute import Access
from ipusim.tile.graph import Graph
from ipusim.tile.mapping import LEAST_BYTES
from ipusim.tile.program import (
    Call,
    CopyArguments,
    Execute,
    Function,
    Program,
    Sequence,
    accesses,
    leaves,
)
from ipusim.tile.tensor import Variable, view_of

_LARGEST_COPY = 1 / 16  # of a tile
_DOMINANT = 32  # times a step's result, as in a product of a few rows


def copy_weights_in(graph: Graph) -> None:
    """For a finished graph, since only then are all the calls known."""
    uses = _Uses()
    for program in graph.programs.values():
        uses.visit(program, None, 0)
    differing: dict[Function, set[Variable]] = {}
    for (function, _, parameter), weights in uses.weights.items():
        if len(weights) > 1 and weights.isdisjoint(graph.sharded) and weights.isdisjoint(graph.state):
            differing.setdefault(function, set()).add(parameter)
    for function, parameters in differing.items():
        for part, wanted in _first_reads(function, parameters, graph.target):
            _copy_in(function, part, wanted, uses.calls[function])


class _Uses:
    def __init__(self) -> None:
        self.calls: dict[Function, dict[Call, None]] = {}
        self.weights: dict[tuple[Function, int, Variable], set[Variable]] = {}
        """By function, shift and parameter."""
        self._inner: dict[Program, list[Call]] = {}

    def visit(self, body: Program, weights: dict[Variable, Variable] | None, shift: int) -> None:
        """`weights` has those that the body's parameters stand for. None is for the graph's own variables."""
        if body not in self._inner:
            self._inner[body] = [each for each in leaves(body) if isinstance(each, Call)]
        for call in self._inner[body]:
            function, arguments = call.function, call.arguments.items()
            if function.variables:
                if weights is None:
                    passed = {x: y for x, y in arguments if y.initial}
                else:
                    passed = {x: weights[y] for x, y in arguments if y in weights}
                for parameter, weight in passed.items():
                    self.weights.setdefault((function, shift + call.shift, parameter), set()).add(weight)
                self.visit(function.body, passed, shift + call.shift)
            elif function not in self.calls:
                self.visit(function.body, weights, shift)
            self.calls.setdefault(function, {})[call] = None


def _first_reads(
    function: Function, parameters: set[Variable], target: Target
) -> Iterator[tuple[Sequence, list[Variable]]]:
    """Of the parameters that only its own vertices read, those that each part of the body reads first."""
    waiting = {x for x in parameters if _is_worth_copying(x, target)}
    for each in leaves(function.body):
        if isinstance(each, Call):
            waiting.difference_update(each.arguments.values() if each.function.variables else parameters)
        else:
            for tensor, access in accesses(each):
                if access is not Access.INPUT or not isinstance(each, Execute):
                    waiting.difference_update(tensor.variables())
            if isinstance(each, Execute):
                waiting.difference_update(_read_by_address(each))
    assert isinstance(function.body, Sequence)
    for part in function.body.programs:
        if isinstance(part, Sequence):
            steps = (each for each in leaves(part) if isinstance(each, Execute))
            read = {x: None for step in steps for tensor, _ in accesses(step) for x in tensor.variables()}
            if wanted := [x for x in read if x in waiting]:
                waiting.difference_update(wanted)
                yield part, wanted


def _is_worth_copying(x: Variable, target: Target) -> bool:
    """A small weight is cheaper to pass by address, and a copy of a large one would crowd the tile."""
    size = x.layout.elements.max() * device_bytes(x.dtype) if x.layout.is_complete else 0
    return LEAST_BYTES < size <= _LARGEST_COPY * target.tile_bytes


def _read_by_address(step: Execute) -> Iterator[Variable]:
    """The operands of a product that has little to do but read one of them, each element on one tile.

    And those of vertices that make a copy for themselves.
    """
    for family in step.compute_set.families:
        result, *operands = family.operands
        read_once = (x.boxes.sizes.sum() == x.tensor.size >= _DOMINANT * result.tensor.size for x in operands)
        if family.codelet.reads_by_address or (len(operands) > 1 and any(read_once)):
            yield from (variable for each in operands for variable in each.tensor.variables())


def _copy_in(function: Function, part: Sequence, read: list[Variable], calls: dict[Call, None]) -> None:
    """What the steps read becomes a local, and a new parameter takes its place in the calls."""
    parameters = {x: replace(x) for x in read}
    for x in read:
        x.name, x.constant, x.origin = f"{x.name}/argument", False, part.origin or x.origin
    function.variables.extend(parameters.values())
    for call in calls:
        arguments = {parameters.get(x, x): y for x, y in call.arguments.items()}
        call.arguments.clear()
        call.arguments.update(arguments)
    sources, destinations = [view_of(x) for x in parameters.values()], [view_of(x) for x in read]
    part.programs.insert(0, CopyArguments(sources, destinations, "the code is shared with other weights"))

"""Loops and branches. Each holds its regions as closed graphs, and is a pure function of its operands.

A region reads nothing from outside but its parameters. The `captured` ones stand for the caller's own
tensors, and are never copied. ops/scopes.py is how a front end builds these.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ipusim.dtypes import BOOL, INT32, Array
from ipusim.ir import Graph, Op, ShapeError, Type, Value, op

TRIP = Type(INT32, ())
PREDICATE = Type(BOOL, ())


@dataclass(frozen=True)
class Loop(Op):
    """
    operands           *carried, *scanned, *captured
    body's parameters  trip, *carried, *one row of each scanned, *captured
    body's results     *carried, *one row of each stacked
    outputs            *carried, *stacked
    """

    body: Graph
    carried: int
    scanned: int
    length: int | None  # the rows of each stack

    @cached_property
    def parameters(self) -> list[Value]:
        """One for each operand."""
        return self.body.inputs[1:]

    def infer(self, *operands: Type) -> list[Type]:
        carried, varying = self.carried, self.carried + self.scanned
        wanted = [x.type for x in self.parameters]
        wanted[carried:varying] = map(self._stacked, wanted[carried:varying])
        results = _result_types(self.body)
        if list(operands) != wanted or results[:carried] != wanted[:carried]:
            raise ShapeError(f"{self.body.name!r} takes {wanted} to {results}, unlike {list(operands)}")
        return [*results[:carried], *map(self._stacked, results[carried:])]

    def reference(self, *operands: Array) -> list[Array]:
        carried, varying = self.carried, self.carried + self.scanned
        state, types = list(operands[:carried]), _result_types(self.body)[carried:]
        stacks = [np.zeros(self._stacked(row).shape, row.dtype) for row in types]
        count = 0
        while (trip := self._next_trip(count, state)) is not None:
            rows = (x[trip, ...] for x in operands[carried:varying])
            results = evaluate(self.body, [np.array(trip, INT32), *state, *rows, *operands[varying:]])
            for stack, row in zip(stacks, results[carried:], strict=True):
                stack[trip] = row
            state, count = results[:carried], count + 1
        return [*state, *stacks]

    def may_overwrite_parameter(self, index: int) -> bool:
        return 0 < index <= self.carried + self.scanned

    def input_ipu(self, index: int) -> int | None:
        return self.parameters[index].ipu

    def output_ipu(self, index: int) -> int | None:
        return (self.parameters if index < self.carried else list(self.body.outputs.values()))[index].ipu

    def _next_trip(self, done: int, state: Sequence[Array]) -> int | None:
        raise NotImplementedError

    def _stacked(self, row: Type) -> Type:
        if self.length is None:
            raise ShapeError(f"{self.body.name!r} cannot have stacks, since nothing bounds its trips")
        return row.with_shape((self.length, *row.shape))


@op
class Scan(Loop):
    """`length` trips, from the last to the first if `reverse`. With nothing scanned it is a counted loop."""

    length: int
    reverse: bool = False

    def _next_trip(self, done: int, state: Sequence[Array]) -> int | None:
        return None if done == self.length else self.length - 1 - done if self.reverse else done


@op
class While(Loop):
    """Runs while its first carried value is true. The profile charges `trips`.

    If it has a `length`, its body ends it by then, and the rows of its stacks that no trip reached are zero.
    """

    trips: int

    def _next_trip(self, done: int, state: Sequence[Array]) -> int | None:
        return done if state[0] else None


@op
class If(Op):
    """Of a predicate and the captured values, which are the parameters of both branches. Only one runs."""

    then: Graph
    otherwise: Graph

    @cached_property
    def _parameters(self) -> list[tuple[Value, Value]]:
        return list(zip(self.then.inputs, self.otherwise.inputs, strict=True))

    def infer(self, predicate: Type, *captured: Type) -> list[Type]:
        results = _result_types(self.then)
        for branch in (self.then, self.otherwise):
            if [predicate, *captured] != (wanted := [PREDICATE, *(x.type for x in branch.inputs)]):
                raise ShapeError(f"{branch.name!r} takes {wanted}, not {[predicate, *captured]}")
        if results != (others := _result_types(self.otherwise)):
            raise ShapeError(f"one branch gives {results}, and the other {others}")
        return results

    def reference(self, predicate: Array, *captured: Array) -> list[Array]:
        return evaluate(self.then if predicate else self.otherwise, captured)

    def input_ipu(self, index: int) -> int | None:
        return next((x.ipu for x in self._parameters[index - 1] if x.consumers), None) if index else None

    def output_ipu(self, index: int) -> int | None:
        return list(self.then.outputs.values())[index].ipu


@op
class Row(Op):
    """Of a stack and a trip: the row that this trip filled."""

    def infer(self, stack: Type, trip: Type) -> Type:
        if not stack.rank or trip != TRIP:
            raise ShapeError(f"{trip} picks no row of {stack}")
        return stack.with_shape(stack.shape[1:])

    def reference(self, stack: Array, trip: Array) -> Array:
        return np.array(stack[trip.item()])


def evaluate(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """A region's results, by its ops' references."""
    arrays = {x: x.data.load() for x in graph.values.values() if x.data}
    arrays.update(zip(graph.inputs, arguments, strict=True))
    for node in graph.sorted():
        arrays.update(zip(node.outputs, node.op.output_arrays([arrays[x] for x in node.inputs]), strict=True))
    return [arrays[y] for y in graph.outputs.values()]


def _result_types(region: Graph) -> list[Type]:
    return [y.type for y in region.outputs.values()]

"""Loops and branches while they are open: as a front end builds them, and as the forward passes see them.

The nodes of an open region stand in the graph round it, and read its values directly. Only their
`Settings.scope` sets them apart:

    %trip = Trip()                      outside: the body's parameters
    %h = Carried(%h0)
    %x = Scanned(%xs)
    %next = Add(%h, %x)  # scope=body   inside
    %last, %all = EndLoop(%trip, %h, %x, %next, %next)

So folding, patterns, precision and placement work inside regions without knowing of them, and none looks
across a boundary, since it takes equal settings to merge two nodes. The pass CloseRegions then turns each
into one node of ops/regions.py.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ipusim.dtypes import HALF
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value
from ipusim.ops.regions import TRIP, Loop, Scan, While
from ipusim.ops.views import Reshape, Transpose

USUAL_TRIPS = 16  # charged for a loop that data ends, if neither the model nor the user says

B = TypeVar("B", bound=Builder)


@dataclass(eq=False)
class Scope:
    """An open region: a loop's body, or a branch."""

    name: str
    parent: Scope | None
    runs: int = 1  # that are charged, each time that its parent runs
    is_certain: bool = False  # to run whenever its parent does

    def __repr__(self) -> str:
        return self.name


def scope_of(node: Node) -> Scope | None:
    scope = node.settings.scope
    assert scope is None or isinstance(scope, Scope)
    return scope


def home_of(x: Value) -> Scope | None:
    """The innermost region in which x exists."""
    if x.producer is None:
        return None
    return x.producer.op.scope if isinstance(x.producer.op, Entry) else scope_of(x.producer)


def enclosing(scope: Scope | None) -> Iterator[Scope]:
    """The scope, and those round it."""
    while scope:
        yield scope
        scope = scope.parent


@dataclass(frozen=True)
class Entry(Op):
    """Makes a parameter of a loop's body."""

    scope: Scope


@dataclass(frozen=True)
class Trip(Entry):
    def infer(self) -> Type:
        return TRIP


@dataclass(frozen=True)
class Carried(Entry):
    """Its operand on the first trip, and then what the trip before left."""

    def infer(self, initial: Type) -> Type:
        return initial


@dataclass(frozen=True)
class Scanned(Entry):
    def infer(self, rows: Type) -> Type:
        return rows.with_shape(rows.shape[1:])


@dataclass(frozen=True)
class End(Op):
    """Takes a region's results out of it. Their float types may drift apart, and closing casts them back."""

    scopes: tuple[Scope, ...]


T = TypeVar("T")


@dataclass(frozen=True)
class EndLoop(End):
    """Of the trip, the carried and the scanned parameters, and the results. Its fields are a `Loop`'s."""

    carried: int
    scanned: int
    length: int | None
    reverse: bool = False
    is_while: bool = False

    def split(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """The parameters, and the results."""
        return inputs[: (count := 1 + self.carried + self.scanned)], inputs[count:]

    def infer(self, *inputs: Type) -> list[Type]:
        parameters, results = self.split(inputs)
        stacks = (row.with_shape((self.length or 0, *row.shape)) for row in results[self.carried :])
        return [*parameters[1 : 1 + self.carried], *stacks]


@dataclass(frozen=True)
class EndIf(End):
    """Of the predicate, the results of one branch, and those of the other."""

    def split(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """The results of each branch."""
        return inputs[1 : (middle := (len(inputs) + 1) // 2)], inputs[middle:]

    def infer(self, *inputs: Type) -> list[Type]:
        return [y if x.dtype == HALF else x for x, y in zip(*self.split(inputs), strict=True)]


class OpenLoop(Generic[B]):
    """Ask it for the body's parameters, build the body with `b`, and end it as a scan or as a while loop."""

    def __init__(self, outside: B) -> None:
        self._outside = outside
        self.scope = _new_scope(outside, "body")
        self.b = outside.with_settings(scope=self.scope)
        self.trip = outside(Trip(self.scope), output=f"{outside.name}/trip")
        self.carried: list[Value] = []
        self._scanned: list[Value] = []

    def carry(self, initial: Value) -> Value:
        self.carried.append(self._outside(Carried(self.scope), initial, output=f"{initial.name}/carried"))
        return self.carried[-1]

    def scan(self, rows: Value) -> Value:
        self._scanned.append(self._outside(Scanned(self.scope), rows, output=f"{rows.name}/row"))
        return self._scanned[-1]

    def end_scan(self, results: Sequence[Value], length: int, reverse: bool = False) -> list[Value]:
        """The results are the next carried values, and then a row for each stack."""
        return self._end(results, length, length, reverse=reverse)

    def end_while(
        self,
        first: Value,
        again: Value,
        results: Sequence[Value],
        length: int | None,
        trips: int | None = None,
    ) -> list[Value]:
        """It starts if `first` is true, and goes on while `again` is, which is `length` trips at most."""
        self.carried.insert(
            0, self._outside(Carried(self.scope), first, output=f"{self._outside.name}/going")
        )
        charged = next(count for count in (trips, length, USUAL_TRIPS) if count is not None)
        return self._end([again, *results], length, charged, is_while=True)[1:]

    def end_like(self, op: Loop, results: Sequence[Value], outputs: Sequence[str | Value]) -> list[Value]:
        """As a closed loop ends, whose outputs it takes over."""
        if isinstance(op, Scan):
            return self._end(results, op.length, op.length, outputs, reverse=op.reverse)
        assert isinstance(op, While)
        return self._end(results, op.length, op.trips, outputs, is_while=True)

    def _end(
        self,
        results: Sequence[Value],
        length: int | None,
        runs: int,
        outputs: Sequence[str | Value] = (),
        **form: bool,
    ) -> list[Value]:
        for x, y in zip(self.carried, results, strict=False):
            if x.type != y.type:
                raise ShapeError(f"a carried value changes from {x.type} to {y.type}")
        end = EndLoop((self.scope,), len(self.carried), len(self._scanned), length, **form)
        self.scope.runs, self.scope.is_certain = runs, runs > 0 and not end.is_while
        inputs = self.trip, *self.carried, *self._scanned, *results
        return self._outside.node(end, *inputs, outputs=outputs).outputs


class OpenIf(Generic[B]):
    """Build the two ways with the two `branches`, and end it with their results."""

    def __init__(self, outside: B, predicate: Value) -> None:
        self._outside = outside
        self._predicate = outside(Reshape(()), predicate)  # a node here, so that a split by name comes first
        self._scopes = _new_scope(outside, "then"), _new_scope(outside, "else")
        self.branches = [outside.with_settings(scope=scope) for scope in self._scopes]

    def end(
        self, then: Sequence[Value], otherwise: Sequence[Value], outputs: Sequence[Value] = ()
    ) -> list[Value]:
        if (types := [y.type for y in then]) != (others := [y.type for y in otherwise]):
            raise ShapeError(f"one branch gives {types}, and the other {others}")
        end = EndIf(self._scopes)
        return self._outside.node(end, self._predicate, *then, *otherwise, outputs=outputs).outputs


def scan(
    b: B,
    step: Callable[..., Sequence[Value]],
    initial: Sequence[Value],
    inputs: Sequence[Value],
    reverse: bool = False,
) -> list[Value]:
    """The last carried values, and the stacks. `step(b, trip, *carried, *rows)` gives the body's results."""
    if (length := inputs[0].shape[0]) == 1:  # as when a model is fed a step at a time
        results = step(b, b.constant(0, TRIP.dtype), *initial, *(b(Reshape(x.shape[1:]), x) for x in inputs))
        return [*results[: len(initial)], *(b(Reshape((1, *y.shape)), y) for y in results[len(initial) :])]
    loop = OpenLoop(b)
    results = step(loop.b, loop.trip, *map(loop.carry, initial), *map(loop.scan, inputs))
    return loop.end_scan(results, length, reverse)


def time_inside(b: Builder, stack: Value) -> Value:
    """[trips, rows, ...] as [rows, trips, ...], and back, for a product that merges the two axes.

    Every trip's row has the same layout. Merged in this order, they do not repeat its cells for each trip.
    """
    return b(Transpose((1, 0, *range(2, stack.type.rank))), stack)


def _new_scope(outside: Builder, part: str) -> Scope:
    parent = outside.settings.scope
    assert parent is None or isinstance(parent, Scope)
    return Scope(f"{outside.name}:{part}", parent)

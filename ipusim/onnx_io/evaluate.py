"""Work out, at import, the few tensors whose numbers decide shapes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Array, is_float
from ipusim.errors import Error
from ipusim.ir import Node, Role, Stored, Value
from ipusim.ops.scopes import End, Entry, enclosing, home_of

_MOST_ELEMENTS = 2**24


class NotConstant(Error):
    """A node needs numbers at compile time that only a run would have."""

    def __init__(self, message: str, input: str | None = None) -> None:
        super().__init__(message)
        self.input = input
        """The model's input that they depend on, if that is the cause."""


class _Obstacle(NamedTuple):
    """What keeps a value from being known."""

    phrase: str
    input: str | None = None


_UNREAD = _Obstacle("a weight")


class _Access(NamedTuple):
    """Which constants may be read, besides the small ones that never change."""

    deferred: bool
    trainable: bool


class Evaluator:
    """Computes a value from constants on demand. Results are kept, and so are failures."""

    def __init__(self, training: bool = False, given: Mapping[Value, Array] | None = None) -> None:
        self._training = training
        self._results: defaultdict[_Access, dict[Value, Array | _Obstacle]] = defaultdict(
            lambda: dict(given or {})
        )

    def peek(self, value: Value) -> Array | None:
        """The contents, if they can be had without reading a weight or an external file."""
        result = self._evaluate(value, _Access(deferred=False, trainable=not self._training))
        return None if isinstance(result, _Obstacle) else result

    def demand(self, value: Value, lasting: bool = False) -> Array:
        """The contents, wherever they are stored, since the model has no shapes without them.

        With `lasting`, they may not depend on an initialiser that training could change.
        """
        trainable = not (lasting and self._training)
        result = self._evaluate(value, _Access(deferred=False, trainable=trainable))
        if result is _UNREAD:
            result = self._evaluate(value, _Access(deferred=True, trainable=trainable))
        if isinstance(result, _Obstacle):
            message = f"{value.name!r} must be known at compile time, but it depends on {result.phrase}"
            raise NotConstant(message, result.input)
        return result

    def course(self, trip: Value, nexts: Mapping[Value, Value], wanted: Value) -> Iterator[Array]:
        """A value of an open loop's body, trip by trip. `nexts` has the result for each carried value."""
        state, stack, seen = {}, [wanted], {wanted}
        while stack:
            if (node := (x := stack.pop()).producer) and home_of(trip) in list(enclosing(home_of(x))):
                if x in nexts:
                    state[x] = self.demand(node.inputs[0], lasting=True)
                sources = [each for each in ([nexts[x]] if x in nexts else node.inputs) if each not in seen]
                seen.update(sources)
                stack += sources
        for number in count():
            now = Evaluator(self._training, {trip: np.array(number, trip.dtype), **state})
            yield now.demand(wanted, lasting=True)
            state = {x: now.demand(nexts[x], lasting=True) for x in state}

    def _evaluate(self, value: Value, access: _Access) -> Array | _Obstacle:
        results = self._results[access]
        stack = [value]
        while stack:
            top = stack[-1]
            if top in results:
                stack.pop()
            elif top.producer is None:
                results[top] = _stored(top, access)
            elif waiting := [x for x in top.producer.inputs if x not in results]:
                stack += waiting
            else:
                operands = [results[x] for x in top.producer.inputs]
                results.update(zip(top.producer.outputs, _run(top.producer, operands), strict=True))
        return results[value]


def may_be_trained(x: Value) -> bool:
    """Whether it is a floating-point parameter, which a model that trains cannot take for a constant."""
    return x.initializer and x.stored_as is Stored.PARAMETER and is_float(x.dtype)


def _run(node: Node, operands: list[Array | _Obstacle]) -> list[Array | _Obstacle]:
    obstacles = [each for each in operands if isinstance(each, _Obstacle)]
    obstacles += [_too_large(y) for y in node.outputs if y.type.size > _MOST_ELEMENTS]
    if isinstance(node.op, Entry | End):
        obstacles.append(_Obstacle(f"the loop or branch {node.name!r}, which only a run goes through"))
    elif not node.inputs or node.op.updates is not None:
        obstacles.append(_Obstacle(f"node {node.name!r}, which differs from run to run"))
    if obstacles:
        return [min(obstacles, key=lambda each: each is _UNREAD)] * len(node.outputs)
    with np.errstate(all="ignore"):
        return [*node.op.output_arrays([x for x in operands if not isinstance(x, _Obstacle)])]


def _stored(value: Value, access: _Access) -> Array | _Obstacle:
    if value.role is not Role.CONSTANT or value.data is None:
        return _Obstacle(f"the values of {value.role.value} {value.name!r}", value.name)
    if value.type.size > _MOST_ELEMENTS:
        return _too_large(value)
    if may_be_trained(value) and not access.trainable:
        return _Obstacle(f"{value.name!r}, which training may change")
    return value.data.load() if access.deferred or not value.data.deferred else _UNREAD


def _too_large(value: Value) -> _Obstacle:
    return _Obstacle(f"{value.name!r}, which at {value.type} is too large to work out")

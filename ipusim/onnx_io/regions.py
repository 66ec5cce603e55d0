"""ONNX's If and Loop, as regions where a run has to decide and shapes allow it.

A Loop becomes a scan if constants decide its trips, and a while loop if data does. Shapes are static, so a
loop whose trips differ in shape is written out instead: one that carries a sequence or a growing tensor, or
that slices by its counter.
"""

from collections.abc import Callable, Sequence
from itertools import islice, takewhile
from typing import TypeAlias

import numpy as np

from ipusim import ops
from ipusim.dtypes import BOOL, INT64, Array, is_float
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.evaluate import NotConstant
from ipusim.onnx_io.limits import check_nodes
from ipusim.onnx_io.registry import Item, OnnxBuilder, Subgraph, as_tensor
from ipusim.ops.scopes import OpenIf, OpenLoop

Way: TypeAlias = Callable[[OnnxBuilder], Sequence[Item]]

_MOST_FORESEEN = 4096  # trips that are worked out at import, to see where a loop ends
_NO_LIMIT = 2**31 - 1  # exporters write a while loop with the largest integer for its trip count


def branch(b: OnnxBuilder, condition: Value, then: Way, otherwise: Way) -> Sequence[Item]:
    """Just the one way, if the condition is known. Otherwise both must give tensors of the same types."""
    try:
        taken = then if b.decision(condition) else otherwise
    except NotConstant as unknown:
        choice = OpenIf(b, condition)
        one, other = then(choice.branches[0]), otherwise(choice.branches[1])
        if len(one) != len(other):
            raise Error(f"one way gives {len(one)} results, and the other {len(other)}") from None
        for x, y in zip(one, other, strict=True):
            if not (isinstance(x, Value) and isinstance(y, Value) and x.type == y.type):
                forms = " and ".join(
                    str(each.type) if isinstance(each, Value) else "no tensor" for each in (x, y)
                )
                raise NotConstant(f"its branches give {forms}, so {unknown}", unknown.input) from None
        return choice.end(list(map(as_tensor, one)), list(map(as_tensor, other)))
    return taken(b)


class _Unfit(NotConstant):
    """A loop that cannot be a region, and that writing out its trips would not help either."""


class Loop:
    def __init__(
        self,
        b: OnnxBuilder,
        trips: Value | None,
        condition: Value | None,
        initial: Sequence[Item],
        body: Subgraph,
    ) -> None:
        self._b, self._trips, self._condition, self._initial, self._body = b, trips, condition, initial, body
        self._stacks = body.outputs - 1 - len(initial)
        self._fed_limit: NotConstant | None = None  # why the trip count is not known
        try:
            self._limit = min(max(b.number(trips), 0), _NO_LIMIT) if trips else _NO_LIMIT
        except NotConstant as error:
            self._limit, self._fed_limit = _NO_LIMIT, error

    def build(self) -> Sequence[Item]:
        if self._stacks < 0 or not (self._condition or self._limit < _NO_LIMIT or self._fed_limit):
            raise Error("its body must return a condition and each carried value, and it must have an end")
        if self._limit == 1:
            return self._written_out()
        first_new = self._b.graph.next_id
        try:
            return self._as_region()
        except _Unfit:
            raise
        except Error as error:
            obstacle = error
        _erase_since(self._b, first_new)
        try:
            return self._written_out()
        except NotConstant as error:
            raise NotConstant(f"it cannot run as a loop ({obstacle}), so {error}", error.input) from None

    def _as_region(self) -> list[Value]:
        b, condition = self._b, self._condition
        loop = OpenLoop(b)
        carried = [loop.carry(as_tensor(x)) for x in self._initial]
        going = b.constant(np.ones(condition.shape if condition else (), BOOL))
        again, *results = map(
            as_tensor, self._body.inline(loop.b, loop.b.cast(loop.trip, INT64), going, *carried)
        )
        if condition and again.type.size != 1:
            raise _Unfit(f"expected one condition, not {again}")
        nexts = dict(zip(carried, results, strict=False))
        try:
            count = self._count(loop, nexts, again)
        except NotConstant as unknown:
            if self._stacks:
                raise _Unfit(f"it has scan outputs, so {unknown}", unknown.input) from None
            return self._as_while(loop, again, results)
        if count == _NO_LIMIT:
            raise _Unfit("it never ends")
        outputs = list(loop.end_scan(results, count))
        for index, y in enumerate(results):  # counters may go on to decide shapes
            if not is_float(y.dtype) and (seen := self._foreseen(loop, nexts, y, count)):
                outputs[index] = b.constant(seen[-1] if index < len(carried) else np.stack(seen))
        return outputs

    def _count(self, loop: OpenLoop[OnnxBuilder], nexts: dict[Value, Value], again: Value) -> int:
        """Raises `NotConstant` if only a run can tell."""
        b = self._b
        if self._fed_limit:
            raise self._fed_limit
        if not self._condition:
            return self._limit
        if not (self._limit and b.decision(self._condition)):
            return 0
        if (always := b.known(again)) is not None and always.all():
            return self._limit
        answers = islice(b.evaluator.course(loop.trip, nexts, again), min(self._limit - 1, _MOST_FORESEEN))
        if (count := 1 + sum(1 for _ in takewhile(np.all, answers))) > _MOST_FORESEEN:
            raise NotConstant(
                f"its end must be known at compile time, but is beyond {_MOST_FORESEEN:,} trips"
            )
        return count

    def _foreseen(
        self, loop: OpenLoop[OnnxBuilder], nexts: dict[Value, Value], y: Value, count: int
    ) -> list[Array]:
        """A result on each trip, if constants alone decide it."""
        if count * y.type.size > _MOST_FORESEEN:
            return []
        try:
            return list(islice(self._b.evaluator.course(loop.trip, nexts, y), count))
        except NotConstant:
            return []

    def _as_while(self, loop: OpenLoop[OnnxBuilder], again: Value, results: list[Value]) -> list[Value]:
        b, inside = self._b, loop.b
        first, later = (
            (b.reshape(self._condition, ()), inside.reshape(again, ())) if self._condition else (None, None)
        )
        is_limited = self._limit < _NO_LIMIT
        if self._trips and (is_limited or self._fed_limit):
            limit = b.reshape(self._trips, ())
            first = _both(b, first, b(ops.Greater(), limit, 0))
            later = _both(inside, later, inside.map(lambda i, n: i.astype(INT64) + 1 < n, loop.trip, limit))
        assert first and later
        return loop.end_while(first, later, results, self._limit if is_limited else None)

    def _written_out(self) -> list[Item]:
        """Once the condition depends on data, each remaining trip is a branch."""
        b, body, condition = self._b, self._body, self._condition
        if self._fed_limit:
            raise self._fed_limit
        going, state, steps = condition or b.constant(True), list(self._initial), list[Sequence[Item]]()
        while len(steps) < self._limit:
            is_known = True
            try:
                if condition and not b.decision(going):
                    break
            except NotConstant:
                if self._limit == _NO_LIMIT or self._stacks:
                    raise
                is_known = False
            if not (is_known and condition) or len(steps) == _MOST_FORESEEN:
                check_nodes(self._limit * (1 + body.nodes))
            results = self._trip(len(steps), going, state, is_known)
            going, state = as_tensor(results[0]), list(results[1 : 1 + len(state)])
            steps.append(results[1 + len(state) :])
        if steps or not self._stacks:
            return [*state, *(b.stack(list(map(as_tensor, rows))) for rows in zip(*steps, strict=True))]
        first_new = b.graph.next_id  # only the body knows the shapes of its results
        rows = [as_tensor(y).type for y in self._trip(0, b.constant(True), state, True)[1 + len(state) :]]
        _erase_since(b, first_new)
        return [*state, *(b.full((0, *row.shape), 0, row.dtype) for row in rows)]

    def _trip(self, number: int, going: Value, state: list[Item], is_certain: bool) -> Sequence[Item]:
        def run(b: OnnxBuilder) -> list[Item]:
            again, *rest = self._body.inline(b, b.constant(number, INT64), going, *state)
            return [b.reshape(as_tensor(again), going.shape), *rest]

        return run(self._b) if is_certain else branch(self._b, going, run, lambda b: [going, *state])


def _both(b: OnnxBuilder, one: Value | None, other: Value) -> Value:
    return b.apply("bitwise_and", one, other) if one else other


def _erase_since(b: OnnxBuilder, first_new: int) -> None:
    """Erase the nodes of a body that was only tried. Those that unpack stored tensors stay for reuse."""
    for node in b.graph:
        if node.id >= first_new and node.origin.sources:
            b.graph.erase(node)

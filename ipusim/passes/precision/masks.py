"""Let a softmax's mask into half, so that the scores need not go to float with it.

    softmax(scores + mask)   ->   softmax(where(low <= HIDDEN, low, scores + low)),  low = narrowed(mask)

A mask is a number so low that float loses the score in it. In half it becomes HIDDEN, and `where` does the
losing. So masks add up without overflow, and a row that is wholly masked comes out as it does in float.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from ipusim import ops
from ipusim.dtypes import DOUBLE, HALF, LARGEST_HALF, Array
from ipusim.ir import Builder, Data, Graph, Node, Role, Value
from ipusim.ops.elementwise import mapped
from ipusim.ops.normalize import nan_tests
from ipusim.passes.inspection import contents
from ipusim.passes.precision.causes import Cause, FloatNeeds
from ipusim.passes.precision.steps import CONVERTED, is_softmax
from ipusim.passes.prune import prune

HIDDEN = -LARGEST_HALF / 2  # the softmax can subtract a score of up to as much from it
_NEVER = HIDDEN - 16  # the next half down stands for minus infinity
_LEAST_MASK = 1e8  # a float of this size loses a score of 4; a smaller constant is taken as a number

_CARRIERS = ops.View | ops.Cast | ops.Add | ops.Sub | ops.Where


def _narrowed(mask: Array) -> Array:
    """In the same dtype. What half can add to a score stays as it is."""
    wide = mask.astype(DOUBLE)
    return np.where(wide > -LARGEST_HALF, wide, np.where(wide == -np.inf, _NEVER, HIDDEN)).astype(mask.dtype)


@dataclass(frozen=True)
class _Mask:
    may_be_infinite: bool
    narrow: Callable[[Builder], Value]


def narrow_masks(graph: Graph, needs: FloatNeeds, kept: Collection[Node], is_half: bool) -> bool:
    """Whether there were any. Unless the whole graph `is_half`, only those that reach a half tensor count."""
    softmaxes = {node for node in graph if is_softmax(node) and node not in kept}
    while True:
        region = _Region(graph, softmaxes, kept, is_half)
        if not (refused := region.softmaxes_in_float(needs)):
            return region.narrow()
        softmaxes -= refused


class _Region:
    """The softmaxes, and the nodes whose results go to nothing else, unscaled."""

    def __init__(self, graph: Graph, softmaxes: set[Node], kept: Collection[Node], is_half: bool) -> None:
        self._graph = graph
        self._ends: dict[Node, set[Node]] = {}  # the softmaxes that each node feeds
        self._narrow: set[Node] = set()  # those from which a half tensor lies on the way there
        for node in reversed(graph.sorted()):
            readers = node.output.consumers if node.outputs else {}
            if node in softmaxes:
                self._ends[node], readers = {node}, {}
            elif isinstance(node.op, _CARRIERS) and node not in kept and self._goes_to_scores(node.output):
                self._ends[node] = set().union(*(self._ends[each] for each in readers))
            else:
                continue
            if (
                is_half
                or HALF in (node.inputs[0].dtype, node.output.dtype)
                or not self._narrow.isdisjoint(readers)
            ):
                self._narrow.add(node)
        self._masks = {
            (node, index): mask
            for node in self._narrow
            for index, x in enumerate(node.inputs)
            if x.dtype in CONVERTED and (mask := self._as_mask(node, index, x))
        }

    def softmaxes_in_float(self, needs: FloatNeeds) -> set[Node]:
        """Those with other operands that are out of range, which HIDDEN would not hide."""
        return {
            softmax
            for node, ends in self._ends.items()
            for index, x in enumerate(node.inputs)
            if not self._carries(x) and (node, index) not in self._masks and needs.of(x) & ~Cause.POSITION
            for softmax in ends
        }

    def narrow(self) -> bool:
        masked: dict[Value, bool] = {}  # whether it may hold _NEVER
        made: dict[object, Value] = {}
        for node in list(reversed(self._ends)):
            b = Builder(self._graph, added_by=node.origin.added_by).like(node)
            for index, x in enumerate(node.inputs):
                if mask := self._masks.get((node, index)):
                    if (key := (x, _is_subtracted(node, index), node.settings)) not in made:
                        made[key] = mask.narrow(_on_behalf_of(x, b))
                    self._graph.set_input(node, index, made[key])
                    masked[made[key]] = mask.may_be_infinite
            if not (operands := [x for x in node.inputs if x in masked]):
                continue
            infinite, result = any(masked[x] for x in operands), node.output
            if (node, 1) in self._masks and isinstance(node.op, ops.Sub):
                node.op, node.origin = ops.Add(), replace(node.origin, type="Add")
            if isinstance(node.op, ops.Add | ops.Sub):
                result = self._absorb(b, node, operands, made)
            elif isinstance(node.op, ops.Softmax) and infinite:
                _find_empty_rows(b, node, node.op.axis)
            if node not in self._ends[node]:
                masked[result] = infinite
        prune(self._graph)
        return bool(self._masks)

    def _absorb(self, b: Builder, add: Node, masks: list[Value], made: dict[object, Value]) -> Value:
        """Have each mask swallow the sum where it hides. Masked scores need no such test of their own."""
        result = add.output
        if all(x.role is Role.CONSTANT for x in add.inputs if x not in masks) and len(masks) == 1:
            return result
        smallest = min(x.type.size for x in masks)
        for mask in (x for x in masks if x.role is not Role.RESULT or x.type.size == smallest):
            if (key := (mask, add.settings)) not in made:
                made[key] = mapped(_on_behalf_of(mask, b), lambda mask: mask <= HIDDEN, mask)
            self._graph.replace(result, result := b(ops.Absorb(), made[key], mask, result))
        return result

    def _goes_to_scores(self, x: Value) -> bool:
        if x.dtype not in CONVERTED or not x.consumers or self._graph.is_output(x):
            return False
        return all(node in self._ends and not _subtracts(node, x) for node in x.consumers)

    def _carries(self, x: Value) -> bool:
        return x.producer in self._ends and x.producer not in self._ends[x.producer]

    def _as_mask(self, reader: Node, index: int, x: Value) -> _Mask | None:
        sign = -1 if _is_subtracted(reader, index) else 1
        if x.role is Role.CONSTANT:
            return _stored_mask(x, sign)
        if x.role is Role.INPUT:
            return _Mask(True, lambda b: _marked(x)) if self._goes_to_scores(x) else None
        scores = max(each.inputs[0].type.size for each in self._ends[reader])
        if x.producer and isinstance(x.producer.op, ops.Mul):
            for switch, factor in (x.producer.inputs, x.producer.inputs[::-1]):
                if _is_mask_number(abs(factor.scalar() or 0)) and _is_switch(switch, x.type.size < scores):
                    return _Mask(False, lambda b: mapped(b, lambda x: np.clip(sign * x, HIDDEN, -HIDDEN), x))
        return None


def _on_behalf_of(mask: Value, b: Builder) -> Builder:
    """Work on a mask serves all its readers, so it is charged to the node that makes it."""
    return replace(b, name=mask.producer.name, sources=mask.producer.origin.sources) if mask.producer else b


def _is_subtracted(node: Node, index: int) -> bool:
    return isinstance(node.op, ops.Sub) and index == 1


def _subtracts(node: Node, x: Value) -> bool:
    return any(each is x and _is_subtracted(node, index) for index, each in enumerate(node.inputs))


def _is_mask_number(magnitude: Array | float) -> bool:
    return bool(np.all((magnitude >= _LEAST_MASK) | (magnitude == LARGEST_HALF)))


def _stored_mask(x: Value, sign: int) -> _Mask | None:
    assert x.data
    if (array := contents(x)) is None:  # so the profile is that of the usual case: a mask has two axes
        if sign < 0 or sum(extent > 1 for extent in x.shape) < 2:
            return None
    else:
        numbers = sign * array.astype(DOUBLE)
        beyond = numbers[np.abs(numbers) >= LARGEST_HALF]
        if not beyond.size or not _is_mask_number(-beyond):
            return None
    data = Data(lambda array: _narrowed(array if sign > 0 else -array), x.data)
    return _Mask(
        array is not None and bool(np.isinf(array).any()),
        lambda b: b.graph.add_value(f"{x.name}/narrowed", x.type, Role.CONSTANT, data),
    )


def _marked(x: Value) -> Value:
    x.host_formula = lambda fed: _narrowed(fed[x.name])
    return x


def _is_switch(x: Value, is_broadcast: bool) -> bool:
    """Whether x only says what to hide: it derives from no activation. A float input might be one."""
    seen, stack = {x}, [x]
    while stack:
        if (x := stack.pop()).dtype not in CONVERTED or x.role is Role.CONSTANT:
            continue
        if x.producer and isinstance(x.producer.op, ops.Elementwise | ops.View):
            stack += (each for each in x.producer.inputs if each not in seen)
            seen.update(x.producer.inputs)
        elif not (x.role is Role.INPUT and is_broadcast):
            return False
    return True


def _find_empty_rows(b: Builder, softmax: Node, axis: int) -> None:
    """A row of minus infinities is NaN in float, and exported attention tests for that to zero it."""
    p = softmax.output
    for test in nan_tests(p):
        best = b(ops.ReduceMax((axis,)), softmax.inputs[0])
        empty = mapped(b, lambda best: best <= _NEVER, best)
        b.graph.replace(test.output, b(ops.Broadcast(p.shape), empty))

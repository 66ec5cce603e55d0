"""What the optimisers' decompositions share: state, and the collection of a gradient.

g -> [all-reduce] -> [accumulate] -> [all-reduce in place] -> the optimiser's own ops -> [zero]
     `---- each micro-batch ----'    `------ once an update, in the accumulate-outer fragment -----'
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF, DType
from ipusim.errors import Error
from ipusim.ir import Builder, Context, Data, Graph, Kind, Node, Tag, Type, Value
from ipusim.ops.combos import Combo, OptimizerReduction
from ipusim.ops.state import Accumulation, WithScalars
from ipusim.passes.training import names

Saved: TypeAlias = Mapping[str, Value]
"""The model's initialisers that are named like optimiser state, and so give its first contents."""

ComboT = TypeVar("ComboT", bound=Combo)


class Zeroing(NamedTuple):
    collected: Value  # what the accumulator holds last
    node: Node


def state_variable(
    b: Builder, name: str | Tag, type: Type, saved: Saved, initial: Data | float = 0.0
) -> Value:
    if found := saved.get(name if isinstance(name, str) else name.name):
        if found.shape != type.shape or found.data is None:
            raise Error(
                f"the model's optimiser state {found} does not suit this training, which needs {type}"
            )
        initial = found.data
    if isinstance(initial, Data):
        return b.variable(
            name, type, Data(lambda x: x.astype(type.dtype, copy=False), initial, deferred=True)
        )
    fill = np.array(initial, type.dtype)
    return b.variable(name, type, Data(lambda: np.broadcast_to(fill, type.shape), deferred=True))


def outer(b: Builder) -> Builder:
    return b.with_settings(context=Context.ACCUMULATE_OUTER, priority=0.0)


def decompositions(
    graph: Graph, kind: type[ComboT], saved: Saved, added_by: str
) -> Iterator["Decomposition[ComboT]"]:
    """One for each combo of this kind. The combo is erased once the caller has built its parts."""
    for node in graph:
        if isinstance(node.op, kind):
            parts = Decomposition(Builder(graph, added_by=added_by).like(node), node, node.op, saved)
            yield parts
            parts.finish()


def whole_gradients(graph: Graph, saved: Saved, added_by: str, always_zero: bool = False) -> list[Node]:
    """Take accumulation and reduction out of the combos, for a pass that must see each update's gradient.

    Returns the combos, which then run once an update and read the collected gradient.
    """
    combos = []
    for parts in decompositions(graph, Combo, saved, added_by):
        gradient = parts.collect(always_zero)
        if parts.zeroing and gradient.producer:
            # The combo's constraints will pass to its first op, which may not wait for the gradient.
            graph.constrain(gradient.producer, parts.zeroing.node)
        op = replace(parts.combo, accumulate=False, reduction=OptimizerReduction.NONE)
        node = parts.node
        combos.append(parts.b.node(op, parts.weight, gradient, *node.inputs[2:], outputs=node.outputs))
        parts.made.append(combos[-1])
    return combos


class Decomposition(Generic[ComboT]):
    """One combo being taken apart. Its parts are named after it, and inherit its settings."""

    def __init__(self, b: Builder, node: Node, combo: ComboT, saved: Saved) -> None:
        self.b = b
        self.node = node
        self.combo = combo
        self.saved = saved
        self.weight, self.gradient = node.inputs[0], node.inputs[1]
        _, scalars, self.guard = combo.split(node.inputs)
        self.scalars: dict[str, Any] = scalars  # each a number or a value
        self.made: list[Node] = []
        self.zeroing: Zeroing | None = None

    def emit(
        self, op: type[WithScalars], suffix: str, /, *inputs: Value, to: str | Tag | Value = "", **fields: Any
    ) -> Value:
        """Add one of the optimiser's own ops. `to` names the output, or is the value to take over."""
        b = self.b.named(self.node.name + suffix)
        guard = None if op.updates is None else self.guard
        self.made.append(
            op.add_to(b, *inputs, output=to or self._temporary(inputs[0]), guard=guard, **fields)
        )
        return self.made[-1].output

    def state(
        self, prefix: str, dtype: DType | None, initial: Data | float = 0.0, scalar: bool = False
    ) -> Value:
        if dtype is not None and dtype not in (HALF, FLOAT):
            raise Error(f"{prefix}{self.weight.name} can be float16 or float32, not {dtype}")
        type = Type(dtype or self.weight.dtype, () if scalar else self.weight.shape)
        variable = state_variable(self.b, self.name(prefix), type, self.saved, initial)
        if prefix in (names.ACCL1, names.ACCL2, names.ACCL3):  # what accumulates follows the gradient
            variable.mapped_like = self.weight
        return variable

    def name(self, prefix: str) -> Tag:
        kinds = {names.ACCUMULATOR: Kind.ACCUMULATOR, names.FINAL_GRADIENT: Kind.WHOLE_GRADIENT}
        if prefix in kinds:
            return Tag(kinds[prefix], self.weight)
        return Tag(Kind.STATE if prefix in names.SAVED_STATE else Kind.UPDATE_TERM, self.weight, prefix)

    def collect(self, always_zero: bool = False) -> Value:
        """The gradient of a whole update. What is added from here on runs once an update."""
        combo, final = self.combo, self.name(names.FINAL_GRADIENT)
        of_accumulator = combo.reduction is OptimizerReduction.ACCUMULATOR
        if combo.reduction is OptimizerReduction.VELOCITY or (of_accumulator and not combo.accumulate):
            missing = "an accumulator" if of_accumulator else "a velocity that accumulates"
            raise Error(f"{self.node}: {combo.reduction.value} needs {missing}; use GradReduce")
        gradient = self.gradient
        if combo.reduction is OptimizerReduction.GRADIENT:
            gradient = self.all_reduce(gradient, "" if combo.accumulate else final, combo.running_mean)
        if not combo.accumulate:
            return gradient
        accumulator = self.state(names.ACCUMULATOR, combo.accum_type)
        gradient = self.accumulate(accumulator, gradient, "" if of_accumulator else final, combo.running_mean)
        if of_accumulator:
            gradient = self.all_reduce(gradient, final, combo.running_mean, in_place=True)
        if always_zero or not combo.running_mean:
            b = self.b.named(f"{self.node.name}_accumupdate")
            zero = b.node(ops.AccumulatorZero(), accumulator, outputs=[Tag(Kind.UPDATED, accumulator)])
            self.zeroing = Zeroing(gradient, zero)
        return gradient

    def all_reduce(self, x: Value, to: str | Tag, mean: bool = False, in_place: bool = False) -> Value:
        op = (ops.ReplicatedAllReduceInplace if in_place else ops.ReplicatedAllReduce)(
            self.combo.replicas, mean
        )
        b = self.b.named(f"{self.node.name}_reduce")
        self.made.append(b.node(op, x, outputs=[to or self._temporary(x)]))
        return self.made[-1].output

    def accumulate(
        self,
        total: Value,
        gradient: Value,
        to: str | Tag,
        running_mean: bool = False,
        scale: Value | float = 1.0,
    ) -> Value:
        """The last op of each micro-batch."""
        inner = self.b
        if self.combo.accumulate_early and inner.settings.priority == -math.inf:
            self.b = inner.with_settings(priority=math.inf)
        if running_mean:
            increment = self._counter_increment(inner)
            counter = increment.inputs[0]
            total = self.emit(
                ops.Accumulate, "_accumulate", total, gradient, counter, to=to, kind=Accumulation.MEAN
            )
            inner.graph.constrain(self.made[-1], increment)
        else:
            total = self.emit(
                ops.Accumulate, "_accumulate", total, gradient, to=to, kind=Accumulation.ADD, scale=scale
            )
        self.b = outer(inner) if self.combo.accumulate else inner
        return total

    def finish(self) -> None:
        graph = self.b.graph
        if self.zeroing:
            collected, zero = self.zeroing
            for reader in collected.consumers:
                graph.constrain(reader, zero)
        graph.move_constraints(self.node, self.made[0])
        graph.erase(self.node)

    def _counter_increment(self, b: Builder) -> Node:
        """The weights of one IPU and stage share a count of the micro-batches so far."""
        name = Tag(Kind.COUNTER, suffix=names.place_suffix(b.settings))
        if counter := b.graph.tagged(name):
            return next(iter(counter.consumers))
        counter = state_variable(b, name, Type(FLOAT, ()), {})
        add = b.named(f"{self.node.name}_counterIncrement")
        increment = add.node(
            ops.Accumulate(Accumulation.ADD), counter, 1.0, outputs=[self._temporary(counter)]
        )
        outer(b).named(f"{self.node.name}_counterReset")(
            ops.AccumulatorZero(), counter, output=Tag(Kind.UPDATED, counter)
        )
        return increment

    def _temporary(self, x: Value) -> str:
        return self.b.graph.temporary_name(x)

"""Take combos apart: collect each gradient, and then follow the optimiser's recipe.

g -> [all-reduce] -> [accumulate] -> [all-reduce in place] -> the recipe's stages -> [zero]
     `---- each micro-batch ----'    `---- once an update, in the accumulate-outer fragment ---'
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF
from ipusim.errors import Error
from ipusim.ir import Builder, Context, Data, Graph, Kind, Node, Op, Tag, Type, Value
from ipusim.ops.combos import Combo, ComboKind, ConstantSlot, OptimizerReduction, Slot, Stage, StateSlot
from ipusim.ops.state import Accumulation, WithScalars
from ipusim.passes.training.state import counter_tag, state_variable


def pass_name(kind: ComboKind) -> str:
    return f"{kind.value}Decompose"


def decompose(graph: Graph, kind: ComboKind) -> None:
    """SGD0Decompose and its like. Each takes the combos of its own kind."""
    for parts in _decompositions(graph, pass_name(kind), kind):
        parts.follow_recipe()


def whole_gradients(graph: Graph, added_by: str, always_zero: bool = False) -> list[Node]:
    """Take accumulation and reduction out of the combos, for a pass that must see each update's gradient.

    Returns the combos, which then run once an update and read the collected gradient.
    """
    return [parts.after_collection(always_zero) for parts in _decompositions(graph, added_by)]


def _decompositions(graph: Graph, added_by: str, kind: ComboKind | None = None) -> Iterator["_Decomposition"]:
    """Each combo is erased once the caller has built its parts."""
    for node in graph:
        if isinstance(node.op, Combo) and kind in (None, node.op.recipe.kind):
            parts = _Decomposition(Builder(graph, added_by=added_by).like(node), node, node.op)
            yield parts
            parts.finish()


class _Decomposition:
    """One combo being taken apart. Its parts are named after it, and inherit its settings."""

    def __init__(self, b: Builder, node: Node, combo: Combo) -> None:
        self._b, self._node, self._combo = b, node, combo
        self._weight, self._gradient, *scalars = node.inputs
        self._guard = [scalars.pop()] if combo.guarded else []
        self._values: dict[Slot, Value] = dict(zip(combo.recipe.scalars, scalars, strict=True))
        self._values[combo.recipe.weight] = self._weight
        self._made: list[Node] = []
        self._zeroing: tuple[Value, Node] | None = None  # what the accumulator holds last, and what clears it

    def follow_recipe(self) -> None:
        recipe = self._combo.recipe
        if recipe.accumulation:
            self._values[recipe.accumulation.output] = self._collect_in_state(recipe.accumulation)
        else:
            self._values[recipe.gradient] = self._collect()
        for op, slots, output, role, name in recipe.stages:
            inputs = [self._value(slot) for slot in slots]
            if self._guard and op.updates is not None:
                assert isinstance(op, WithScalars)
                op, inputs = replace(op, guarded=True), inputs + self._guard
            to = self._node.output if output is recipe.updated else self._term(name) if name else None
            self._values[output] = self._add(op, role, inputs, to)

    def after_collection(self, always_zero: bool) -> Node:
        """A combo that is left with only the recipe."""
        gradient, node = self._collect(always_zero), self._node
        if self._zeroing and gradient.producer:
            # The combo's constraints will pass to its first op, which may not wait for the gradient.
            self._b.graph.constrain(gradient.producer, self._zeroing[1])
        op = replace(self._combo, accumulate=False, reduction=OptimizerReduction.NONE)
        self._made.append(self._b.node(op, self._weight, gradient, *node.inputs[2:], outputs=node.outputs))
        return self._made[-1]

    def finish(self) -> None:
        graph = self._b.graph
        if self._zeroing:
            collected, zero = self._zeroing
            for reader in collected.consumers:
                graph.constrain(reader, zero)
        graph.move_constraints(self._node, self._made[0])
        graph.erase(self._node)

    def _collect(self, always_zero: bool = False) -> Value:
        """The gradient of a whole update. What is added from here on runs once an update."""
        combo, gradient, whole = self._combo, self._gradient, Tag(Kind.WHOLE_GRADIENT, self._weight)
        of_accumulator = combo.reduction is OptimizerReduction.ACCUMULATOR
        if combo.reduction is OptimizerReduction.VELOCITY or (of_accumulator and not combo.accumulate):
            missing = "an accumulator" if of_accumulator else "a velocity that accumulates"
            raise Error(f"{self._node}: {combo.reduction.value} needs {missing}; use GradReduce")
        if combo.reduction is OptimizerReduction.GRADIENT:
            gradient = self._all_reduce(
                ops.ReplicatedAllReduce, gradient, None if combo.accumulate else whole
            )
        if not combo.accumulate:
            return gradient
        accumulator = self._accumulator()
        total = None if of_accumulator else whole
        if combo.running_mean:
            increment = self._counter_increment()
            inputs = accumulator, gradient, increment.inputs[0]
            gradient = self._accumulate(ops.Accumulate(Accumulation.MEAN), inputs, total)
            self._b.graph.constrain(self._made[-1], increment)
        else:
            gradient = self._accumulate(ops.Accumulate(Accumulation.ADD), (accumulator, gradient), total)
        if of_accumulator:
            gradient = self._all_reduce(ops.ReplicatedAllReduceInplace, gradient, whole)
        if always_zero or not combo.running_mean:
            b, cleared = self._b.named(f"{self._node.name}_accumupdate"), Tag(Kind.UPDATED, accumulator)
            self._zeroing = gradient, b.node(ops.AccumulatorZero(), accumulator, outputs=[cleared])
        return gradient

    def _collect_in_state(self, stage: Stage) -> Value:
        """The state, once the gradients of a whole update have been added to it."""
        reduction, gradient, total = self._combo.reduction, self._gradient, self._term("AcclIntoUpdate")
        if reduction is OptimizerReduction.ACCUMULATOR:
            raise Error(f"{self._node}: AccumReduce needs an accumulator; use AcclReduce")
        if reduction is OptimizerReduction.GRADIENT:
            gradient = self._all_reduce(ops.ReplicatedAllReduce, gradient, None)
        self._values[self._combo.recipe.gradient] = gradient
        inputs = [self._value(slot) for slot in stage.inputs]
        if reduction is not OptimizerReduction.VELOCITY:
            return self._accumulate(stage.op, inputs, total)
        own = self._accumulate(stage.op, inputs, self._term("AcclIntoReduce"))
        return self._all_reduce(ops.ReplicatedAllReduceInplace, own, total)

    def _accumulator(self) -> Value:
        tag, dtype = Tag(Kind.ACCUMULATOR, self._weight), self._combo.accum_type
        if dtype is not None and dtype not in (HALF, FLOAT):
            raise Error(f"{tag.name} can be float16 or float32, not {dtype}")
        return state_variable(self._b, tag, self._weight.type.with_dtype(dtype or self._weight.dtype))

    def _accumulate(self, op: Op, inputs: Sequence[Value], to: Tag | None) -> Value:
        """The last op of each micro-batch."""
        inner = self._b
        if self._combo.accumulate_early and inner.settings.priority == -math.inf:
            self._b = inner.with_settings(priority=math.inf)
        total = self._add(op, "accumulate", inputs, to)
        self._b = _outer(inner) if self._combo.accumulate else inner
        return total

    def _all_reduce(self, op: type[ops.ReplicatedAllReduce], x: Value, to: Tag | None) -> Value:
        return self._add(op(self._combo.replicas, self._combo.running_mean), "reduce", [x], to)

    def _counter_increment(self) -> Node:
        """The weights of one IPU and stage share a count of the micro-batches so far."""
        b, name, tag = self._b, self._node.name, counter_tag(self._b.settings)
        if counter := b.graph.tagged(tag):
            return next(iter(counter.consumers))
        counter = state_variable(b, tag, Type(FLOAT, ()))
        increment = b.named(f"{name}_counterIncrement").node(
            ops.Accumulate(Accumulation.ADD), counter, 1.0, outputs=[b.graph.temporary_name(counter)]
        )
        reset = _outer(b).named(f"{name}_counterReset")
        reset(ops.AccumulatorZero(), counter, output=Tag(Kind.UPDATED, counter))
        return increment

    def _add(self, op: Op, role: str, inputs: Sequence[Value], to: Tag | Value | None) -> Value:
        b = self._b.named(f"{self._node.name}_{role}")
        self._made.append(b.node(op, *inputs, outputs=[to or b.graph.temporary_name(inputs[0])]))
        return self._made[-1].output

    def _value(self, slot: Slot) -> Value:
        """State and constants are made when they are first read."""
        if isinstance(slot, ConstantSlot):
            return self._b.constant(slot.value, slot.dtype)
        if isinstance(slot, StateSlot) and slot not in self._values:
            self._values[slot] = self._state(slot)
        return self._values[slot]

    def _state(self, slot: StateSlot) -> Value:
        weight, initial = self._weight, slot.initial
        assert weight.data
        type = Type(slot.dtype, () if slot.is_scalar else weight.shape)
        first = (
            Data(lambda w: np.broadcast_to(initial(w), type.shape), weight.data)
            if callable(initial)
            else initial
        )
        variable = state_variable(self._b, Tag(Kind.STATE, weight, f"{slot.name}___"), type, first)
        accumulation = self._combo.recipe.accumulation
        if not slot.is_scalar and not (accumulation and slot in accumulation.inputs):
            variable.mapped_like = weight  # whereas what accumulates follows the gradient
        return variable

    def _term(self, name: str) -> Tag:
        return Tag(Kind.UPDATE_TERM, self._weight, f"{name}___")


def _outer(b: Builder) -> Builder:
    return b.with_settings(context=Context.ACCUMULATE_OUTER, priority=0.0)

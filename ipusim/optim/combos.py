"""Put an optimiser into a graph: a combo op for each weight, and a variable for each tunable scalar."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ipusim.dtypes import Array
from ipusim.ir import Builder, Data, Graph, Kind, Node, Tag, Type, Value
from ipusim.ops.combos import Combo, OptimizerReduction, Recipe, ScalarSlot
from ipusim.optim.base import Optimizer
from ipusim.optim.batching import Averaging, Batching
from ipusim.passes.training.state import dtype_name

_UNSCALED = "_unscaled"  # ends a scalar as the host writes it, when the device applies the loss scale


def add_combos(
    graph: Graph, optimizer: Optimizer, batching: Batching, gradients: Mapping[Value, Value]
) -> None:
    """`gradients` is by weight."""
    for weight, recipe, scalars in _recipes(optimizer, batching, gradients):
        b = _builder(graph, weight, gradients[weight], batching.handling.delay_updates)
        variables = [
            graph.tagged(tag) or b.variable(tag, Type(x.dtype, ()), Data.of(np.array(x.value, x.dtype)))
            for tag, x in scalars.items()
        ]
        combo = Combo(
            recipe,
            accumulate=batching.accumulates,
            accum_type=optimizer.accumulator_type(weight.dtype, batching.accumulation),
            accumulate_early=batching.handling.accumulate_early,
            running_mean=batching.handling.averaging is Averaging.RUNNING and not recipe.accumulation,
            reduction=_reduction(batching, recipe),
            replicas=batching.replicas,
        )
        b(combo, weight, gradients[weight], *variables, output=Tag(Kind.UPDATED, weight))


def scalar_values(graph: Graph, optimizer: Optimizer, batching: Batching) -> dict[Value, Array]:
    """What the host writes into the variables that `add_combos` made."""
    weights = [x for x in graph.values.values() if x.is_trained]
    scalars = {tag: x for _, _, each in _recipes(optimizer, batching, weights) for tag, x in each.items()}
    return {found: np.array(x.value, x.dtype) for tag, x in scalars.items() if (found := graph.tagged(tag))}


def _recipes(
    optimizer: Optimizer, batching: Batching, weights: Iterable[Value]
) -> Iterator[tuple[Value, Recipe, dict[Tag, ScalarSlot]]]:
    """Weights with the same dtype and settings share a recipe, and those with no override its scalars too."""
    traced: dict[object, Recipe] = {}
    for weight in weights:
        globs = optimizer.overrides_of(weight.name)
        own = optimizer.overridden(globs)
        if (key := (weight.dtype, *own.hyperparameters.values())) not in traced:
            traced[key] = own.recipe(weight.dtype, batching)
        recipe = traced[key]
        owner, scope = (weight, "specific___") if globs else (None, f"default___{dtype_name(weight.dtype)}")
        scalars = {
            Tag(Kind.HYPERPARAMETER, owner, f"{x.name}___{scope}", _UNSCALED if x.power else ""): x
            for x in recipe.scalars
        }
        yield weight, recipe, scalars


def _reduction(batching: Batching, recipe: Recipe) -> OptimizerReduction:
    if batching.replicas == 1:
        return OptimizerReduction.NONE
    if not batching.accumulates:
        return OptimizerReduction.GRADIENT
    return OptimizerReduction.VELOCITY if recipe.accumulation else OptimizerReduction.ACCUMULATOR


def _builder(graph: Graph, weight: Value, gradient: Value, delay: bool) -> Builder:
    """A weight that several IPUs read lives on the lowest, so it is updated there."""
    readers = [node for node in weight.consumers if not node.settings.backward]
    home = min(readers, key=_place)
    settings = replace(home.settings, backward=True, priority=-math.inf if delay else 0.0)
    position = gradient.producer.position if gradient.producer else None
    return Builder(graph, weight.name, home.origin.sources, "Autodiff", settings, position)


def _place(node: Node) -> tuple[int, int]:
    return node.settings.ipu or 0, node.settings.stage or 0

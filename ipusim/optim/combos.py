"""Put an optimiser into a graph: a combo op for each weight, and a variable for each non-const scalar."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ipusim.dtypes import FLOAT, HALF, Array
from ipusim.errors import SimulationWarning
from ipusim.ir import Builder, Data, Graph, Kind, Node, Tag, Type, Value
from ipusim.optim.optimizer import Optimizer
from ipusim.optim.rules import Averaging, Batching, Named
from ipusim.passes.training import names


def add_combos(
    graph: Graph, optimizer: Optimizer, batching: Batching, gradients: Mapping[Value, Value]
) -> dict[Value, int]:
    """Returns the scalars that lack a power of the loss scale, for the device to supply."""
    powers = {}
    for weight, gradient in gradients.items():
        hypers, specific = optimizer.hypers(weight.name)
        recipe = optimizer.rule.recipe(hypers, batching)
        b = _builder(graph, weight, gradient, optimizer.delay_updates)
        scalars: dict[str, Value | float] = {}
        for field, scalar in recipe.scalars.items():
            contents = _contents(scalar, weight)
            if scalar.hyper.const:
                scalars[field] = float(contents) if scalar.like_weight else scalar.hyper.value
                continue
            name = _name(scalar, weight, specific)
            variable = graph.tagged(name) or b.variable(name, Type(contents.dtype, ()), Data.of(contents))
            scalars[field] = variable
            if scalar.hyper.power:
                powers[variable] = scalar.hyper.power
        collection = {
            "accumulate": batching.accumulates,
            "accum_type": optimizer.accumulator_type(weight.dtype, batching.accumulation),
            "accumulate_early": optimizer.accumulate_early,
            "running_mean": batching.averaging is Averaging.RUNNING,
            "reduction": batching.reduction,
            "replicas": batching.replicas,
        }
        fields: dict[str, Any] = collection | recipe.fields | scalars
        recipe.combo.add_to(b, weight, gradient, output=Tag(Kind.UPDATED, weight), **fields)
    return powers


def scalar_values(optimizer: Optimizer, batching: Batching, weights: Iterable[Value]) -> dict[str, Array]:
    """What the host writes into the variables that `add_combos` made."""
    values = {}
    for weight in weights:
        hypers, specific = optimizer.hypers(weight.name)
        for scalar in optimizer.rule.recipe(hypers, batching).scalars.values():
            if not scalar.hyper.const:
                values[_name(scalar, weight, specific).name] = _contents(scalar, weight)
    return values


def _builder(graph: Graph, weight: Value, gradient: Value, delay: bool) -> Builder:
    """A weight that several IPUs read lives on the lowest, so it is updated there."""
    readers = [node for node in weight.consumers if not node.settings.backward]
    home = min(readers, key=_place)
    settings = replace(home.settings, backward=True, priority=-math.inf if delay else 0.0)
    position = gradient.producer.position if gradient.producer else None
    return Builder(graph, weight.name, home.origin.sources, "Autodiff", settings, position)


def _place(node: Node) -> tuple[int, int]:
    return node.settings.ipu or 0, node.settings.stage or 0


def _name(scalar: Named, weight: Value, specific: bool) -> Tag:
    scope = f"specific___{weight.name}" if specific else f"default___{names.dtype_name(weight.dtype)}"
    return Tag(
        Kind.HYPERPARAMETER, None, f"{scalar.name}___{scope}", names.UNSCALED if scalar.hyper.power else ""
    )


def _contents(scalar: Named, weight: Value) -> Array:
    contents = np.array(scalar.hyper.value, weight.dtype if scalar.like_weight else FLOAT)
    if (
        scalar.name == "weightDecayScaleFactor0"
        and weight.dtype == HALF
        and contents == 1 != scalar.hyper.value
    ):
        warnings.warn(
            f"weight decay has no effect on half weights: 1 - lr * weight_decay = {scalar.hyper.value:.7g} "
            "rounds to 1; raise it above 2**-12, or use momentum",
            SimulationWarning,
            stacklevel=1,
        )
    return contents

"""The optimiser state that a model brings, and that `save` adds. docs/training.md has the format."""

import warnings
from collections.abc import Collection

import numpy as np

from ipusim.dtypes import INT32, Array
from ipusim.errors import Error, SimulationWarning, listed
from ipusim.ir import Graph, Value
from ipusim.optim import Optimizer
from ipusim.passes.training import names
from ipusim.passes.training.decomposition import Saved

FORMAT = 1


def marker(optimizer: Optimizer) -> dict[str, Array]:
    return {names.OPTIMIZER + optimizer.rule.family: np.array(FORMAT, INT32)}


def take_saved_state(graph: Graph, optimizer: Optimizer) -> Saved:
    """Remove the state from the graph, and return it if it is this kind of optimiser's."""
    saved = {}
    for x in list(graph.values.values()):
        if x.initializer and not x.consumers and names.is_state(x.name):
            saved[x.name] = graph.values.pop(x.name)
        elif prefix := next((each for each in names.RESERVED if each in x.name), None):
            raise Error(f"the tensor name {x.name!r} contains {prefix!r}, which training reserves; rename it")
    for x in [x for name, x in saved.items() if name.startswith(names.OPTIMIZER)]:
        if x.scalar() != FORMAT:
            raise Error(f"this checkpoint has format {x.scalar()}; this version reads {FORMAT}")
        if (family := x.name.removeprefix(names.OPTIMIZER)) != optimizer.rule.family:
            message = f"the checkpoint's state is for {family}, so {optimizer.rule.family} starts afresh"
            warnings.warn(message, SimulationWarning, stacklevel=1)
            return {}
    return saved


def warn_of_dropped_state(saved: Saved, weights: Collection[Value], kept: Collection[str]) -> None:
    """Within a family too the state differs: SGD has a velocity of one kind, of another, or none."""
    possible = (prefix + w.name for w in weights for prefix in names.SAVED_STATE)
    if dropped := [name for name in possible if name in saved and name not in kept]:
        warnings.warn(
            f"this optimiser has no use for the checkpoint's {listed(dropped, 3)}; to resume with that "
            "state, give the momentum and separate_accumulator that it was saved with",
            SimulationWarning,
            stacklevel=1,
        )

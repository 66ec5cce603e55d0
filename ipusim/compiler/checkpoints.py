"""The optimiser state that a model brings, and that `save` adds. docs/training.md has the format."""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ipusim.dtypes import DOUBLE, FLOAT, INT32, Array, DType
from ipusim.errors import Error, SimulationWarning, listed
from ipusim.ir import Data, Graph, Value
from ipusim.ops.rules import normal_range
from ipusim.optim import Optimizer
from ipusim.optim.rules import SGDRule
from ipusim.optim.values import Hyper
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
    if isinstance(rule := optimizer.rule, SGDRule) and rule.pytorch:
        _convert_velocities(saved, graph, optimizer, rule.combined)
    return saved


def unrounded(file_dtypes: Mapping[str, DType], read: Callable[[str], Array]) -> dict[str, Array]:
    """The weights that their dtype in the file would round, as when a half model is trained in float."""
    narrow = ((name, read(name)) for name, dtype in file_dtypes.items() if dtype.itemsize < FLOAT.itemsize)
    return {names.UNROUNDED + name: w for name, w in narrow if w.dtype == FLOAT}


def restore_unrounded(graph: Graph, saved: Saved, file_dtypes: Mapping[str, DType]) -> None:
    """Only where the file's weight is still the rounded one, so that an edit of the file stands."""

    def restored(dtype: DType, w: Array, exact: Array) -> Array:
        return np.where(exact.astype(dtype) == w, exact, w)

    for name, dtype in file_dtypes.items():
        w, exact = graph.values.get(name), saved.get(names.UNROUNDED + name)
        if w and w.data and exact and exact.data and exact.type == w.type:
            w.data = Data(partial(restored, dtype), w.data, exact.data)


def saved_loss_scale(saved: Saved, dtype: DType) -> Saved:
    """The automatic scale and its count of updates, even if the loss had another dtype then."""
    name, found = names.loss_scale(dtype), {}
    for old, x in saved.items():
        if old.startswith(names.LOSS_SCALE) and x.data:
            found[name] = replace(x, data=Data(lambda scale: scale.clip(*normal_range(dtype)), x.data))
        elif old.startswith(names.STEP + names.LOSS_SCALE):
            found[names.STEP + name] = x
    return found


def _convert_velocities(saved: dict[str, Value], graph: Graph, optimizer: Optimizer, combined: bool) -> None:
    """One that doubles as the accumulator is stored ready for the next update: momentum * v + decay * w."""
    other, own = (names.ACCL1, names.VELOCITY) if combined else (names.VELOCITY, names.ACCL1)
    for w in graph.values.values():
        velocity = saved.get(other + w.name)
        if not (velocity and velocity.data and w.data and velocity.shape == w.shape):
            continue
        hypers, _ = optimizer.hypers(w.name)
        if (momentum := hypers["momentum"]) != Hyper(0.0):
            decay = (1 - hypers["dampening"].value) * hypers["weight_decay"].value
            convert = partial(_prepared if combined else _unprepared, momentum.value, decay)
            data = Data(convert, velocity.data, w.data, deferred=True)
            saved[own + w.name] = replace(saved.pop(velocity.name), data=data)


def _prepared(momentum: float, decay: float, velocity: Array, w: Array) -> Array:
    return np.asarray(momentum * velocity.astype(DOUBLE) + decay * w.astype(DOUBLE))


def _unprepared(momentum: float, decay: float, velocity: Array, w: Array) -> Array:
    return (velocity.astype(DOUBLE) - decay * w.astype(DOUBLE)) / momentum if momentum else np.zeros_like(w)


def warn_of_dropped_state(saved: Saved, weights: Collection[Value], kept: Collection[str]) -> None:
    """Within a family too the state differs: without momentum there is no velocity."""
    possible = (prefix + w.name for w in weights for prefix in names.SAVED_STATE if prefix != names.STEP)
    if dropped := [name for name in possible if name in saved and name not in kept]:
        warnings.warn(
            f"this optimiser has no use for the checkpoint's {listed(dropped, 3)}; to resume with that "
            "state, give the momentum that it was saved with",
            SimulationWarning,
            stacklevel=1,
        )

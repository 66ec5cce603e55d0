"""The optimiser state that a model brings, and that `save` adds. docs/guides/training.md has the format.

A file has nothing but names, so this is the one place where they carry meaning.
"""

import re
import warnings
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from ipusim.compiler.options import Options
from ipusim.dtypes import FLOAT, INT32, UINT32, Array, DType
from ipusim.errors import Error, SimulationWarning, listed
from ipusim.ir import Data, Graph, Kind, Role, Tag, Type, Value
from ipusim.kernels.program import NARROW_FLOATS
from ipusim.ops.rules import normal_range
from ipusim.optim import Optimizer
from ipusim.optim.batching import Batching
from ipusim.optim.step import ROOT, STATE_NAME
from ipusim.passes.training.random_setup import RANDOM_COUNT
from ipusim.passes.training.state import FileNames

FORMAT = 1

Reader: TypeAlias = Callable[[str], Array]
"""Gives the current contents of a variable, by name."""

_MARKER = "Optimizer___"  # and the optimiser's family; it holds the format's version
_UNROUNDED = "Unrounded___"  # and a weight that was trained in a wider dtype than the file's
_RUN_COUNT, _ROUNDING_SEED = "Step___stochasticRounding", "Step___stochasticRoundingSeed"
_LOSS_SCALE = re.compile(r"(?P<count>Step___)?lossScaling_(FLOAT|FLOAT16|BFLOAT16|DOUBLE)")
_OF_A_WEIGHT = re.compile(rf"(?P<state>{STATE_NAME.pattern})___(?P<weight>.+)", re.DOTALL)


def is_state(name: str, weights: Container[str]) -> bool:
    """Whether an initialiser of this name, if no node reads it, is the optimiser's and not the model's."""
    if (found := _OF_A_WEIGHT.fullmatch(name)) and found["weight"] in weights:
        return True
    counts = (RANDOM_COUNT.name, _RUN_COUNT, _ROUNDING_SEED)
    return name in counts or name.startswith(_MARKER) or bool(_LOSS_SCALE.fullmatch(name))


def take_saved_state(graph: Graph, optimizer: Optimizer, state_dtype: DType | None) -> None:
    """Move the state from the graph's values to `graph.saved`, or drop it if it is another optimiser's."""
    stored = {x.name: x for x in graph.values.values() if x.initializer}
    unread = (name for name, x in stored.items() if not x.consumers and not graph.is_output(x))
    # The importer may have used up a constant that is merely named like the marker.
    unread = (name for name in unread if not name.startswith(_MARKER) or stored[name].type == Type(INT32, ()))
    saved = {name: graph.values.pop(name) for name in unread if is_state(name, stored)}
    names = graph.facts(FileNames)
    names.of_state, names.of_model = set(saved), set(graph.values)
    for x in (x for name, x in saved.items() if name.startswith(_MARKER)):
        if x.scalar() != FORMAT:
            raise Error(f"this checkpoint has format {x.scalar()}; this version reads {FORMAT}")
        if (family := x.name.removeprefix(_MARKER)) != optimizer.family:
            message = f"the checkpoint's state is for {family}, so {optimizer.family} starts afresh"
            warnings.warn(message, SimulationWarning, stacklevel=1)
            return
    by_weight: dict[str, dict[str, Value]] = {}
    for name, x in saved.items():
        if (found := _OF_A_WEIGHT.fullmatch(name)) and found["weight"] in stored:
            by_weight.setdefault(found["weight"], {})[found["state"]] = x
        else:
            graph.saved[name] = x
    for weight, state in by_weight.items():
        own = optimizer.overridden(optimizer.overrides_of(weight))
        needed = {x.name for x in own.recipe(FLOAT, Batching(state_dtype=state_dtype)).states}
        resumed = (_as_needed(name, x, needed) for name, x in own.resumed(state, stored[weight]).items())
        graph.saved |= {f"{name}___{weight}": x for name, x in resumed}


def _as_needed(name: str, x: Value, needed: Container[str]) -> tuple[str, Value]:
    """Squares are stored as they are in float, and as their roots in half."""
    for other, convert in ((name + ROOT, np.sqrt), (name.removesuffix(ROOT), np.square)):
        if other in needed and name not in needed and x.data:
            return other, replace(x, data=Data(partial(convert, dtype=FLOAT), x.data, deferred=True))
    return name, x


def stale(graph: Graph) -> Callable[[str], bool]:
    """A test of whether an initialiser, given by name, is the optimiser's state from an earlier training."""
    return graph.facts(FileNames).of_state.__contains__


def restore_unrounded(graph: Graph) -> None:
    """Give weights back the precision that saving them in the file's dtype lost.

    An element that has been edited in the file since keeps its new value.
    """

    def restored(dtype: DType, w: Array, exact: Array) -> Array:
        return np.where(exact.astype(dtype) == w, exact, w)

    for w in graph.with_role(Role.VARIABLE):
        exact = graph.saved.get(_UNROUNDED + w.name)
        if w.file_dtype is not None and w.data and exact and exact.data and exact.type == w.type:
            w.data = Data(partial(restored, w.file_dtype), w.data, exact.data)


def adopt_loss_scale(graph: Graph, scale: Tag, dtype: DType) -> None:
    """Take the automatic scale and its count of updates, even if the loss had another dtype then."""
    for name, x in list(graph.saved.items()):
        if (found := _LOSS_SCALE.fullmatch(name)) and found["count"]:
            graph.saved[found["count"] + scale.name] = x
        elif found and x.data:
            graph.saved[scale.name] = replace(
                x, data=Data(lambda old: old.clip(*normal_range(dtype)), x.data)
            )


def warn_of_dropped_state(graph: Graph) -> None:
    """Even the same optimiser may not use all of a checkpoint: without momentum, SGD has no velocity."""
    weights = {x.name for x in graph.values.values() if x.is_trained}
    kept = {x.name for x in graph.with_kind(Kind.STATE)}
    dropped = [
        name
        for name in graph.saved
        if name not in kept
        and (found := _OF_A_WEIGHT.fullmatch(name))
        and found["weight"] in weights
        and found["state"] not in ("Step", "Accum", "Unrounded")
    ]
    if dropped:
        warnings.warn(
            f"this optimiser has no use for the checkpoint's {listed(dropped, 3)}; to resume with that "
            "state, give the momentum that it was saved with",
            SimulationWarning,
            stacklevel=1,
        )


def state_tensors(graph: Graph, options: Options, read: Reader, seed: int, runs: int) -> dict[str, Array]:
    """What a checkpoint holds beside the weights. The engine's seed and runs key stochastic rounding."""
    assert options.optimizer
    variables = graph.with_role(Role.VARIABLE)
    automatic_scales = [
        x for x in graph.with_kind(Kind.LOSS_SCALE) if any(n.op.updates == 0 for n in x.consumers)
    ]
    state = [*automatic_scales, *(x for x in variables if x.kind is Kind.STATE)]
    tensors = {x.name: np.array(read(x.name)) for x in state}
    tensors[_MARKER + options.optimizer.family] = np.array(FORMAT, INT32)
    for w in variables:
        if w.dtype == FLOAT and w.file_dtype is not None and w.file_dtype.itemsize < FLOAT.itemsize:
            tensors[_UNROUNDED + w.name] = read(w.name)
    by_default = options.stochastic_rounding is None and any(x.dtype in NARROW_FLOATS for x in variables)
    if options.stochastic_rounding or by_default:
        tensors[_RUN_COUNT] = np.array(runs, UINT32)
        if seed != options.seed:
            tensors[_ROUNDING_SEED] = np.array(seed % 2**64, np.uint64)
    if clashes := graph.facts(FileNames).of_model.intersection(tensors):
        raise Error(f"a checkpoint needs the name {min(clashes)!r} for its state; rename the model's tensor")
    return tensors


def rounding_start(graph: Graph, options: Options) -> tuple[int, int]:
    """The engine's seed and count of runs, as the model's checkpoint left them."""
    seed, runs = graph.saved.get(_ROUNDING_SEED), graph.saved.get(_RUN_COUNT)
    return int(seed.scalar() or 0) if seed else options.seed, int(runs.scalar() or 0) if runs else 0

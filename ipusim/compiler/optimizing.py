"""The passes that any optimiser shares, as the options configure them, and its settings between runs."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.compiler import checkpoints
from ipusim.compiler.options import Options
from ipusim.dtypes import FLOAT, HALF, Array, DType
from ipusim.errors import Error
from ipusim.ir import Builder, Data, Graph, Kind, Role, Tag, Type, Value
from ipusim.ops.combos import Combo, ComboKind
from ipusim.ops.rules import normal_range
from ipusim.optim.batching import Batching
from ipusim.optim.combos import add_combos, scalar_values
from ipusim.optim.values import Hyper, retuned
from ipusim.passes.globs import matches_node
from ipusim.passes.manager import Pass
from ipusim.passes.remote.offload import offload_state
from ipusim.passes.training.clipping import ClipGroup, clip_by_norm
from ipusim.passes.training.decompose import decompose, pass_name
from ipusim.passes.training.loss_scaling import AutomaticScaling, automatic_loss_scale
from ipusim.passes.training.sharding import shard_state
from ipusim.passes.training.state import dtype_name, state_variable

DECOMPOSITIONS = tuple(Pass(pass_name(kind), partial(decompose, kind=kind)) for kind in ComboKind)


def loss_gradient(b: Builder, loss: Value, options: Options, model_dtype: DType) -> Value:
    """Where the backward pass starts: the loss scale. `model_dtype` is that of the loss in the file."""
    automatic, scale, gradient = _automatic(options), _loss_scale(options), Tag(Kind.GRADIENT, loss)
    # The scale has the gradients' dtype. The loss may be float in a half model, as a sum of squares is.
    dtype = {"half": HALF, "float": FLOAT, None: model_dtype}[options.precision]
    if loss.producer and any(matches_node(loss.producer, glob) for glob in options.keep_float):
        dtype = loss.dtype
    first = _representable(automatic.initial if automatic else scale.value, dtype)
    if scale.const:
        return b.constant(first.reshape(loss.shape), loss.dtype, gradient)
    tag = Tag(Kind.LOSS_SCALE, suffix=dtype_name(dtype))
    if automatic:
        checkpoints.adopt_loss_scale(b.graph, tag, dtype)
        x = state_variable(b, tag, Type(dtype, ()), first.item())
    else:
        x = b.variable(tag, Type(dtype, ()), Data(lambda: first, deferred=True))
    x = x if dtype == loss.dtype else b(ops.Cast(loss.dtype), x)
    return b(ops.Reshape(loss.shape) if loss.shape else ops.Identity(), x, output=gradient)


def add_updates(graph: Graph, options: Options, gradients: dict[Value, Value]) -> None:
    """Add the update of each weight. `gradients` maps the weights to their gradients."""
    assert options.optimizer
    add_combos(graph, options.optimizer, _batching(options, _loss_scale(options)), gradients)
    states = (x for node in graph if isinstance(node.op, Combo) for x in node.op.recipe.states)
    if options.state_precision and all(x.is_scalar for x in states):
        raise _no_state("state_precision")


def scale_loss(graph: Graph, options: Options) -> None:
    if (automatic := _automatic(options)) and (scale := _scale_variable(graph)):
        automatic_loss_scale(graph, automatic, scale, options.accumulation, options.replicas)


def clip(graph: Graph, options: Options) -> None:
    if groups := _clip_groups(options):
        scale = _loss_scale(options)
        clip_by_norm(graph, groups, _scale_variable(graph) or scale.value, _batching(options, scale).terms)


def shard(graph: Graph, options: Options) -> None:
    if options.shard_state:
        _large_state(graph, "shard_state")
        shard_state(graph, options.replicas, options.returns)


def offload(graph: Graph, options: Options) -> None:
    if options.offload_state:
        accumulates = _batching(options, _loss_scale(options)).accumulates
        offload_state(_large_state(graph, "offload_state"), accumulates, options.returns)


def inspects_gradients(options: Options) -> bool:
    """Whether every update waits for all the gradients, which clipping or loss scaling must see first."""
    return bool(_automatic(options) or _clip_groups(options))


class Hyperparameters:
    """The optimiser and the loss scale of a compiled model, as they were last set."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._optimizer, self._scale = options.optimizer, _loss_scale(options)

    def set(self, /, **changes: Any) -> dict[str, Array]:
        """Adopt the changes, and return what the host must write into the optimiser's variables."""
        if not self._optimizer:
            raise Error("this model was compiled without an optimizer, so it has no hyper-parameters")
        scale, automatic = self._scale, _automatic(self._options)
        if "loss_scaling" in changes:
            if automatic:
                raise Error("loss_scaling is automatic, so the device sets it")
            scale = _fixed_scale(retuned("loss_scaling", scale.setting, changes.pop("loss_scaling")))
        optimizer = self._optimizer.changed(**changes)
        values = scalar_values(self._graph, optimizer, _batching(self._options, scale))
        if not automatic and (variable := _scale_variable(self._graph)):
            values[variable] = _representable(scale.value, variable.dtype)
        self._optimizer, self._scale = optimizer, scale
        return {x.name: contents for x, contents in values.items()}


def _batching(options: Options, scale: Hyper) -> Batching:
    assert options.optimizer
    inspected, handling = inspects_gradients(options), options.optimizer.handling
    if options.offload_weights:  # or every gradient would wait on the tiles
        handling = replace(handling, delay_updates=False)
    return Batching(options.accumulation, options.replicas, scale, inspected, handling, options.state_dtype)


def _clip_groups(options: Options) -> list[ClipGroup]:
    own = options.optimizer.handling.clip_groups if options.optimizer else ()
    return [*own, *([] if options.clip_norm is None else [ClipGroup(options.clip_norm)])]


def _automatic(options: Options) -> AutomaticScaling | None:
    scaling = AutomaticScaling() if options.loss_scaling == "auto" else options.loss_scaling
    return scaling if isinstance(scaling, AutomaticScaling) else None


def _loss_scale(options: Options) -> Hyper:
    return Hyper(1.0, const=False, power=1) if _automatic(options) else _fixed_scale(options.loss_scaling)


def _scale_variable(graph: Graph) -> Value | None:
    return next((x for x in graph.with_kind(Kind.LOSS_SCALE) if x.role is Role.VARIABLE), None)


def _fixed_scale(given: object) -> Hyper:
    if isinstance(given, str) or (scale := Hyper.of("loss_scaling", given)).value <= 0:
        raise Error(f"loss_scaling must be a positive number or 'auto', not {given!r}")
    return scale


def _representable(scale: float, dtype: DType) -> Array:
    low, high = normal_range(dtype)
    if not low <= scale <= high:
        raise Error(
            f"loss_scaling {scale:g} is outside the range of the {dtype} loss; "
            f"choose one from {low:g} to {high:g}"
        )
    return np.array(scale, dtype)


def _large_state(graph: Graph, option: str) -> list[Value]:
    """Step counts and other single numbers stay on the tiles of every replica."""
    if not (state := [x for x in graph.with_kind(Kind.STATE) if x.type.size > 1 or x.whole_shape]):
        raise _no_state(option)
    return state


def _no_state(option: str) -> Error:
    return Error(f"{option} has nothing to work on: this optimiser keeps no state for the weights")

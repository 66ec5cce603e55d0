"""The passes that say what is minimised and what is trained, and that build the gradients and the updates."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ipusim.compiler import checkpoints, optimizing
from ipusim.compiler.distribution import recompute_mode
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.dtypes import FLOAT, Array, DType, is_float
from ipusim.errors import Error, listed, unknown
from ipusim.ir import PREFIXES, Builder, Data, Graph, Kind, Role, Tag, Value
from ipusim.ops.views import zeros
from ipusim.optim.losses import Loss
from ipusim.passes.globs import matches
from ipusim.passes.multi.recompute import inside_regions
from ipusim.passes.prune import prune
from ipusim.passes.training.autodiff import backpropagate, backward_builder, remove_detaches
from ipusim.passes.training.ordering import order_updates, snapshot_returned_weights
from ipusim.passes.training.probes import probed, remove_probes
from ipusim.passes.training.weights import differentiable

LOSS = "loss"
_UNRETURNED = ""  # the output that keeps a loss until autodiff, if it is not to come back


@dataclass
class _Facts:
    model_dtype: DType = FLOAT  # before any change of precision, of the tensor that the loss is or judges
    untrained: dict[str, Data] = field(default_factory=dict)  # frozen weights and buffers, which may fold
    gradient_anchors: list[str] = field(default_factory=list)  # outputs for autodiff to replace


def add_loss(graph: Graph, model: Model, options: Options) -> None:
    if options.optimizer and model.untrainable:
        raise Error(f"{model.title} cannot be trained as PyTorch would train it: {model.untrainable}")
    if (given := options.loss or model.loss) is None:
        if options.optimizer:
            raise Error("an optimizer needs a loss: a scalar tensor's name, CrossEntropy or MeanSquaredError")
        return
    if isinstance(given, Loss):
        judged, loss = given.predicted(graph), given.add_to(graph, options.accumulation * options.replicas)
    else:
        if given not in graph.outputs and given not in graph.values:
            raise unknown("tensor", given, {**graph.outputs, **graph.values})
        judged = loss = graph.outputs.get(given) or graph.values[given]
    if loss.type.size != 1 or not is_float(loss.dtype):
        raise Error(
            f"the loss must be a floating-point scalar, but {given!r} is {loss.type}; reduce it in the "
            f"model, or use ipusim.CrossEntropy({given!r}) or ipusim.MeanSquaredError({given!r})"
        )
    graph.facts(_Facts).model_dtype = judged.dtype
    if not model.returns_loss:
        graph.outputs = {
            name: y for name, y in graph.outputs.items() if name != given or name in options.returns
        }
    elif graph.outputs.get(LOSS, loss) is not loss:
        raise Error(f"the model has an output {LOSS!r} of its own; pass loss={LOSS!r}, or rename that output")
    if isinstance(given, Loss) and LOSS not in graph.values:
        graph.rename(loss, LOSS)
    if model.returns_loss or options.optimizer:
        graph.loss_name = LOSS if model.returns_loss else _UNRETURNED
        graph.outputs[graph.loss_name] = loss


def select_weights(graph: Graph, model: Model, options: Options) -> None:
    """Make variables of what is trained, and of what the host may write."""
    if options.optimizer:
        checkpoints.take_saved_state(graph, options.optimizer, options.state_dtype)
    stored = (graph.values[name] for name in (model.module.tensors if model.module else ()))
    graph.facts(_Facts).untrained = {x.name: x.data for x in stored if x.data}
    for name in (*model.parameters, *model.buffers) if model.writable else ():
        if name in graph.values:
            _keep(graph.values[name])
    if options.optimizer:
        _select_trained(graph, model, options)
        _probe_anchored_gradients(graph, options)


def autodiff(graph: Graph, model: Model, options: Options) -> None:
    if options.optimizer:
        checkpoints.restore_unrounded(graph)
        gradients = _gradients(graph, options)
        if gradients and model.module:
            gradients |= {
                x: _zero_gradient(graph, x) for x in _trained(graph) if x.consumers and x not in gradients
            }
        for x in _trained(graph):
            x.is_trained = x in gradients
        if not (weights := _trained(graph)) and model.strict:
            raise Error("there is nothing to train: the gradient of every weight is zero")
        optimizing.add_updates(graph, options, {x: gradients[x] for x in weights})
    remove_probes(graph)
    remove_detaches(graph)
    prune(graph)


def finish_updates(graph: Graph) -> None:
    snapshot_returned_weights(graph)
    order_updates(graph)
    checkpoints.warn_of_dropped_state(graph)


def current_weights(graph: Graph, read: checkpoints.Reader) -> dict[str, Array]:
    """Trained and frozen weights, buffers and running statistics, in the model's dtypes."""
    kept = (x for x in graph.with_role(Role.VARIABLE) if x.file_dtype is not None)
    current = {x.name: np.array(read(x.name), x.file_dtype) for x in kept}
    untrained = graph.facts(_Facts).untrained
    return current | {name: np.array(data.load()) for name, data in untrained.items() if name not in current}


def frozen_names(graph: Graph, model: Model, options: Options) -> set[str]:
    """The names of the initialisers that match the globs of the option `frozen`."""
    stored = {x.name: x.name for x in graph.values.values() if x.initializer}
    stored |= model.module.keys if model.module else {}  # a tied weight answers to each of its names
    for glob in options.frozen:
        if not any(matches(name, glob) for name in stored):
            raise Error(f"frozen {glob!r} matches no initialiser; the model has {listed(stored)}")
    return {name for key, name in stored.items() if any(matches(key, glob) for glob in options.frozen)}


def _select_trained(graph: Graph, model: Model, options: Options) -> None:
    assert options.optimizer and graph.loss
    parameters, buffers = set(model.parameters), set(model.buffers)
    frozen = frozen_names(graph, model, options)
    reached = differentiable(graph, graph.loss)
    for x in reached:
        if x.name in parameters and x.name not in frozen:
            x.is_trained = True
            _keep(x)
        elif x.data and x.role is Role.CONSTANT and (x.name in parameters or x.name in buffers):
            graph.facts(_Facts).untrained[x.name] = x.data
    if not _trained(graph) and model.strict:
        raise Error("there is nothing to train: the loss depends on no parameter that is not frozen")
    options.optimizer.check_overrides(model.parameters if model.writable else [x.name for x in reached])


def _keep(x: Value) -> None:
    x.role = Role.VARIABLE
    if x.initializer:
        x.file_dtype = x.dtype


def _trained(graph: Graph) -> list[Value]:
    return [x for x in graph.values.values() if x.is_trained]


def _zero_gradient(graph: Graph, weight: Value) -> Value:
    """What PyTorch gives a weight behind `round` or `sign`, so that its optimisers still decay it."""
    reader = next(iter(weight.consumers))
    gradient = zeros(backward_builder(graph, reader, f"{reader.name}_grad"), weight.type)
    graph.rename(gradient, Tag(Kind.GRADIENT, weight))
    return gradient


def _probe_anchored_gradients(graph: Graph, options: Options) -> None:
    """Mark each tensor whose gradient is anchored, unless the model has a tensor of the anchor's name."""
    for name in options.returns:
        of = name.removeprefix(PREFIXES[Kind.GRADIENT])
        if of == name or name in graph.values or name in graph.outputs:
            continue
        x = graph.outputs.get(of) or graph.value(of)
        if not is_float(x.dtype):
            raise Error(f"cannot anchor {name!r}: {x} is not floating-point")
        if x.role is Role.CONSTANT and x.initializer:
            raise Error(f"cannot anchor {name!r}: {x} is not trained")
        graph.outputs[name] = probed(graph, x)
        graph.facts(_Facts).gradient_anchors.append(name)


def _gradients(graph: Graph, options: Options) -> dict[Value, Value]:
    """Build the backward pass, and return the gradients by tensor. Anchored ones become outputs."""
    facts, loss = graph.facts(_Facts), graph.loss
    assert loss
    graph.outputs.pop(_UNRETURNED, None)
    b = Builder(graph, added_by="Autodiff").with_settings(backward=True)
    if loss.producer:
        b = backward_builder(graph, loss.producer, f"{loss.producer.name}_grad")
    anchored = {name: graph.outputs[name] for name in facts.gradient_anchors}
    seed = optimizing.loss_gradient(b, loss, options, facts.model_dtype)
    wanted = [*_trained(graph), *anchored.values()]
    gradients = backpropagate(graph, {loss: seed}, wanted, inside_regions(recompute_mode(options)))
    graph.outputs |= {name: gradients.get(x) or zeros(b, x.type) for name, x in anchored.items()}
    return gradients

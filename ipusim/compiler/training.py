"""The training half of a compilation: the loss, the passes that make a step, and the state between runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.compiler import checkpoints, optimizing
from ipusim.compiler.checkpoints import Reader
from ipusim.compiler.options import Options
from ipusim.dtypes import FLOAT, Array, DType, is_float
from ipusim.errors import Error, listed
from ipusim.ir import PREFIXES, Builder, Data, Graph, Kind, Role, Stored, Value
from ipusim.ops.views import zeros
from ipusim.optim.losses import Loss
from ipusim.passes.globs import matches
from ipusim.passes.manager import Pass
from ipusim.passes.prune import prune
from ipusim.passes.training.autodiff import backpropagate, backward_builder, remove_detaches
from ipusim.passes.training.ordering import order_updates
from ipusim.passes.training.probes import probed, remove_probes
from ipusim.passes.training.random_setup import set_up_randomness
from ipusim.passes.training.softmax_grad_direct import nlll_with_softmax_grad_direct, softmax_grad_direct
from ipusim.passes.training.weights import differentiable, is_trainable

LOSS = "loss"


class Training:
    """Serves one compilation, and then its executable. Without an optimiser it only adds the loss."""

    def __init__(self, options: Options) -> None:
        if options.optimizer and options.loss is None:
            raise Error("an optimizer needs a loss: a scalar tensor's name, CrossEntropy or MeanSquaredError")
        self._options = options
        self._optimizer = options.optimizer

        self._declared: Collection[str] | None = None
        self._loss_key = LOSS  # among the graph's outputs, where it outlasts the forward passes
        self._model_dtype = FLOAT  # in the file, of the tensor that the loss is or judges
        self._file_dtypes: dict[str, DType] = {}  # of the weights and running statistics
        self._frozen: dict[str, Data] = {}
        self._weights: list[Value] = []
        self._graph = Graph()

    def declare_variables(self, initializers: Collection[str]) -> None:
        """For a front end that says itself which initialisers may change, and which tensors come back.

        They stay variables even without an optimiser. Every one that has a gradient is trained, there may be
        none, and the loss is returned only as an anchor.
        """
        self._declared, self._loss_key = frozenset(initializers), ""  # no anchor has that name

    def prepare(self) -> list[Pass]:
        """For the graph as it was imported, before anything folds."""
        return [Pass("AddLoss", self._add_loss), Pass("SelectWeights", self._select_weights)]

    def passes(self, after_autodiff: Sequence[Pass] = ()) -> list[Pass]:
        """For the forward graph in its final precision and placement."""
        options = self._options
        return [
            Pass("RandomSetup", partial(set_up_randomness, seed=self._options.seed)),
            Pass("Autodiff", self._autodiff),
            *after_autodiff,
            Pass("SoftmaxGradDirect", softmax_grad_direct, optional=True),
            Pass("NlllWithSoftmaxGradDirect", nlll_with_softmax_grad_direct, optional=True),
            Pass("AutomaticLossScale", partial(optimizing.scale_loss, options=options)),
            Pass("ClipWeightGradientsByNorm", partial(optimizing.clip, options=options)),
            *optimizing.DECOMPOSITIONS,
            Pass("ShardState", partial(optimizing.shard, options=options)),
            Pass("OffloadState", partial(optimizing.offload, options=options)),
            Pass("UpdateOrdering", self._order),
        ]

    def hyperparameters(self, **changes: Any) -> dict[str, Array]:
        """Adopt the changes, and return what the host must write into the optimiser's variables."""
        return self._hyperparameters.set(**changes)

    @cached_property
    def _hyperparameters(self) -> optimizing.Hyperparameters:
        return optimizing.Hyperparameters(self._graph, self._options)

    def weights(self, read: Reader) -> dict[str, Array]:
        """Trained and frozen weights, buffers and running statistics, in the file's dtypes."""
        if not self._optimizer:
            raise Error("this model was compiled without an optimizer, so its weights are those of its file")
        current = {name: np.array(read(name), dtype) for name, dtype in self._file_dtypes.items()}
        return current | {name: np.array(data.load()) for name, data in self._frozen.items()}

    def checkpoint(self, read: Reader, seed: int, runs: int) -> dict[str, Array]:
        """The tensors to save. The engine's seed and count of runs key stochastic rounding."""
        return self.weights(read) | checkpoints.state_tensors(self._graph, self._options, read, seed, runs)

    @property
    def rounding_start(self) -> tuple[int, int]:
        """The engine's seed and count of runs, as the model's checkpoint left them."""
        return checkpoints.rounding_start(self._graph, self._options)

    def _add_loss(self, graph: Graph) -> None:
        given, self._graph = self._options.loss, graph
        if given is None:
            return
        if isinstance(given, Loss):
            self._model_dtype = given.predicted(graph).dtype
            loss = given.add_to(graph, self._options.accumulation * self._options.replicas)
        else:
            loss = graph.outputs.get(given) or graph.value(given)
            self._model_dtype = loss.dtype
        if loss.type.size != 1 or not is_float(loss.dtype):
            raise Error(
                f"the loss must be a floating-point scalar, but {given!r} is {loss.type}; reduce it in the "
                f"model, or use ipusim.CrossEntropy({given!r}) or ipusim.MeanSquaredError({given!r})"
            )
        if self._declared is not None:
            graph.outputs = {name: y for name, y in graph.outputs.items() if name in self._options.returns}
        if graph.outputs.get(self._loss_key, loss) is not loss:
            raise Error(
                f"the model has an output {LOSS!r} of its own; pass loss={LOSS!r}, or rename that output"
            )
        if isinstance(given, Loss) and LOSS not in graph.values:
            graph.rename(loss, LOSS)
        graph.outputs[self._loss_key] = loss

    def _select_weights(self, graph: Graph) -> None:
        averages = [node for node in graph if isinstance(node.op, ops.RunningAverage)]
        if self._optimizer:
            checkpoints.take_saved_state(graph, self._optimizer)
        declared = [x for x in graph.values.values() if x.initializer and x.name in (self._declared or ())]
        for x in declared:
            x.role = Role.VARIABLE
        if not self._optimizer:
            for node in averages:
                graph.erase(node)
            return
        loss = graph.outputs[self._loss_key]
        reached = differentiable(graph, loss)
        candidates = [x for x in reached if self._declared is not None or is_trainable(x)]
        buffers = [x for x in reached if x.stored_as is Stored.BUFFER and self._declared is None]
        self._frozen |= {x.name: x.data for x in buffers if x.data}
        stored = [x.name for x in graph.values.values() if x.initializer]
        for glob in self._options.frozen:
            if not any(matches(name, glob) for name in stored):
                raise Error(f"frozen {glob!r} matches no initialiser; the model has {listed(stored)}")
        for x in candidates:
            assert x.data
            if any(matches(x.name, glob) for glob in self._options.frozen):
                self._frozen[x.name] = x.data
            else:
                self._weights.append(x)
        if not self._weights and self._declared is None:
            raise Error("there is nothing to train: the loss depends on no parameter that is not frozen")
        self._optimizer.check_overrides([x.name for x in declared or reached])
        for node in averages:
            if any(matches(node.inputs[0].name, glob) for glob in self._options.frozen):
                graph.erase(node)
        for x in (*self._weights, *(node.inputs[0] for node in averages if node in graph)):
            x.role = Role.VARIABLE
            if x.initializer:
                self._file_dtypes[x.name] = x.file_dtype = x.dtype
        self._probe_gradients(graph)

    def _probe_gradients(self, graph: Graph) -> None:
        for name in self._anchored_gradients():
            of = name.removeprefix(PREFIXES[Kind.GRADIENT])
            x = graph.outputs.get(of) or graph.value(of)
            if not is_float(x.dtype):
                raise Error(f"cannot anchor {name!r}: {x} is not floating-point")
            if x.role is Role.CONSTANT and x.initializer and self._declared is None:
                raise Error(f"cannot anchor {name!r}: {x} is not trained")
            graph.outputs[name] = probed(graph, x)  # autodiff puts its gradient here

    def _anchored_gradients(self) -> list[str]:
        return [name for name in self._options.anchors if name.startswith(PREFIXES[Kind.GRADIENT])]

    def _autodiff(self, graph: Graph) -> None:
        if self._optimizer:
            checkpoints.restore_unrounded(graph)
            loss = graph.outputs[LOSS] if self._declared is None else graph.outputs.pop(self._loss_key)
            b = Builder(graph, added_by="Autodiff").with_settings(backward=True)
            if loss.producer:
                b = backward_builder(graph, loss.producer, f"{loss.producer.name}_grad")
            anchored = {name: graph.outputs[name] for name in self._anchored_gradients()}
            gradients = backpropagate(
                graph,
                {loss: optimizing.loss_gradient(b, loss, self._options, self._model_dtype)},
                [*self._weights, *anchored.values()],
            )
            graph.outputs |= {name: gradients.get(x) or zeros(b, x.type) for name, x in anchored.items()}
            self._weights = [x for x in self._weights if x in gradients]
            if not self._weights and self._declared is None:
                raise Error("there is nothing to train: the gradient of every weight is zero")
            for x in self._weights:
                x.is_trained = True
            of_weights = {x: gradients[x] for x in self._weights}
            optimizing.add_updates(graph, self._options, of_weights)
        remove_probes(graph)
        remove_detaches(graph)
        prune(graph)

    def _order(self, graph: Graph) -> None:
        order_updates(graph)
        checkpoints.warn_of_dropped_state(graph)

"""The training half of a compilation: the loss, the passes that make a step, and the state between runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ipusim import ops
from ipusim.compiler import checkpoints
from ipusim.compiler.options import Options
from ipusim.dtypes import FLOAT, HALF, UINT32, Array, DType, is_float
from ipusim.errors import Error, listed
from ipusim.ir import Builder, Data, Graph, Kind, Role, Stored, Tag, Type, Value
from ipusim.kernels.program import NARROW_FLOATS
from ipusim.ops.rules import normal_range
from ipusim.ops.views import zeros
from ipusim.optim.combos import add_combos, scalar_values
from ipusim.optim.losses import Loss
from ipusim.optim.optimizer import Setting, retuned
from ipusim.optim.rules import Batching
from ipusim.optim.values import Hyper, Tunable
from ipusim.passes.globs import matches, matches_node
from ipusim.passes.manager import Pass
from ipusim.passes.prune import prune
from ipusim.passes.training import names
from ipusim.passes.training.adam_decompose import adam_decompose, adaptive_decompose
from ipusim.passes.training.autodiff import backpropagate, backward_builder, remove_detaches
from ipusim.passes.training.clipping import ClipGroup, clip_by_norm
from ipusim.passes.training.decomposition import state_variable
from ipusim.passes.training.loss_scaling import AutomaticScaling, automatic_loss_scale
from ipusim.passes.training.momentum_decompose import sgd1_decompose, sgd2_decompose
from ipusim.passes.training.offloading import offload_state
from ipusim.passes.training.ordering import order_updates
from ipusim.passes.training.probes import probed, remove_probes
from ipusim.passes.training.random_setup import set_up_randomness
from ipusim.passes.training.sgd0_decompose import sgd0_decompose
from ipusim.passes.training.sharding import shard_state
from ipusim.passes.training.softmax_grad_direct import nlll_with_softmax_grad_direct, softmax_grad_direct
from ipusim.passes.training.weights import differentiable, is_trainable

LOSS = "loss"

Reader: TypeAlias = Callable[[str], Array]
"""Gives the current contents of a variable, by name."""


class Training:
    """Serves one compilation, and then its executable. Without an optimiser it only adds the loss."""

    def __init__(self, options: Options) -> None:
        if options.optimizer and options.loss is None:
            raise Error("an optimizer needs a loss: a scalar tensor's name, CrossEntropy or MeanSquaredError")
        self._options = options
        self._optimizer = options.optimizer
        scaling = AutomaticScaling() if options.loss_scaling == "auto" else options.loss_scaling
        self._automatic = scaling if isinstance(scaling, AutomaticScaling) else None
        self._scale = Hyper(1.0, const=False, power=1) if self._automatic else _fixed_scale(scaling)
        self._clip_groups = list(options.optimizer.clip_groups) if options.optimizer else []
        self._clip_groups += [] if options.clip_norm is None else [ClipGroup(options.clip_norm)]

        self._declared: Collection[str] | None = None
        self._loss_key = LOSS  # among the graph's outputs, where it outlasts the forward passes
        self._model_dtype = FLOAT  # in the file, of the tensor that the loss is or judges
        self._saved: dict[str, Value] = {}  # the optimiser state that the model brought
        self._file_dtypes: dict[str, DType] = {}  # of the weights and running statistics
        self._frozen: dict[str, Data] = {}
        self._weights: list[Value] = []
        self._scale_variable: Value | None = None
        self._powers: dict[Value, int] = {}
        self._state: list[str] = []
        self._rounds_at_random = bool(options.stochastic_rounding)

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
        decompositions = {
            "SGD0Decompose": sgd0_decompose,
            "SGD1Decompose": sgd1_decompose,
            "SGD2Decompose": sgd2_decompose,
            "AdamDecompose": adam_decompose,
            "AdaptiveDecompose": adaptive_decompose,
        }
        return [
            Pass("RandomSetup", partial(set_up_randomness, seed=self._options.seed, saved=self._saved)),
            Pass("Autodiff", self._autodiff),
            *after_autodiff,
            Pass("SoftmaxGradDirect", softmax_grad_direct, optional=True),
            Pass("NlllWithSoftmaxGradDirect", nlll_with_softmax_grad_direct, optional=True),
            Pass("AutomaticLossScale", self._scale_automatically),
            Pass("ClipWeightGradientsByNorm", self._clip),
            *(Pass(name, partial(run, saved=self._saved)) for name, run in decompositions.items()),
            Pass("ShardState", self._shard),
            Pass("OffloadState", self._offload),
            Pass("UpdateOrdering", self._order),
        ]

    def hyperparameters(self, **changes: Any) -> dict[str, Array]:
        """Adopt the changes, and return what the host must write into the optimiser's variables."""
        if not self._optimizer:
            raise Error("this model was compiled without an optimizer, so it has no hyper-parameters")
        scale = self._scale
        if "loss_scaling" in changes:
            if self._automatic:
                raise Error("loss_scaling is automatic, so the device sets it")
            old: Setting = scale.value if scale.const else Tunable(scale.value)
            scale = _fixed_scale(retuned("loss_scaling", old, changes.pop("loss_scaling")))
        optimizer = self._optimizer.changed(**changes)
        values = {}
        if self._scale_variable and not self._automatic:
            values[self._scale_variable.name] = _representable(scale.value, self._scale_variable.dtype)
        self._optimizer, self._scale = optimizer, scale
        return values | scalar_values(optimizer, self._batching(), self._weights)

    def weights(self, read: Reader) -> dict[str, Array]:
        """Trained and frozen weights, buffers and running statistics, in the file's dtypes."""
        if not self._optimizer:
            raise Error("this model was compiled without an optimizer, so its weights are those of its file")
        current = {name: np.array(read(name), dtype) for name, dtype in self._file_dtypes.items()}
        return current | {name: np.array(data.load()) for name, data in self._frozen.items()}

    def checkpoint(self, read: Reader, seed: int, runs: int) -> dict[str, Array]:
        """The tensors to save. The engine's seed and count of runs key stochastic rounding."""
        tensors = self.weights(read) | {name: np.array(read(name)) for name in self._state}
        assert self._optimizer
        tensors |= checkpoints.marker(self._optimizer) | checkpoints.unrounded(self._file_dtypes, read)
        if self._rounds_at_random:
            tensors[names.RUN_COUNT] = np.array(runs, UINT32)
            if seed != self._options.seed:
                tensors[names.ROUNDING_SEED] = np.array(seed % 2**64, np.uint64)
        return tensors

    @property
    def rounding_start(self) -> tuple[int, int]:
        """The engine's seed and count of runs, as the model's checkpoint left them."""
        seed, runs = self._saved.get(names.ROUNDING_SEED), self._saved.get(names.RUN_COUNT)
        return int(seed.scalar() or 0) if seed else self._options.seed, int(runs.scalar() or 0) if runs else 0

    def _add_loss(self, graph: Graph) -> None:
        given = self._options.loss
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
            self._saved |= checkpoints.take_saved_state(graph, self._optimizer)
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
                self._file_dtypes[x.name] = x.dtype
        self._probe_gradients(graph)

    def _probe_gradients(self, graph: Graph) -> None:
        for name in self._anchored_gradients():
            of = name.removeprefix(names.GRADIENT)
            x = graph.outputs.get(of) or graph.value(of)
            if not is_float(x.dtype):
                raise Error(f"cannot anchor {name!r}: {x} is not floating-point")
            if x.role is Role.CONSTANT and x.initializer and self._declared is None:
                raise Error(f"cannot anchor {name!r}: {x} is not trained")
            graph.outputs[name] = probed(graph, x)  # autodiff puts its gradient here

    def _anchored_gradients(self) -> list[str]:
        return [name for name in self._options.anchors if name.startswith(names.GRADIENT)]

    def _batching(self) -> Batching:
        assert self._optimizer
        options, inspected = self._options, bool(self._automatic or self._clip_groups)
        averaging, always = self._optimizer.averaging, self._optimizer.always_accumulate
        return Batching(options.accumulation, options.replicas, averaging, self._scale, inspected, always)

    def _autodiff(self, graph: Graph) -> None:
        if self._optimizer:
            checkpoints.restore_unrounded(graph, self._saved, self._file_dtypes)
            loss = graph.outputs[LOSS] if self._declared is None else graph.outputs.pop(self._loss_key)
            b = Builder(graph, added_by="Autodiff").with_settings(backward=True)
            if loss.producer:
                b = backward_builder(graph, loss.producer, f"{loss.producer.name}_grad")
            anchored = {name: graph.outputs[name] for name in self._anchored_gradients()}
            gradients = backpropagate(
                graph, {loss: self._seed(b, loss)}, [*self._weights, *anchored.values()]
            )
            graph.outputs |= {name: gradients.get(x) or zeros(b, x.type) for name, x in anchored.items()}
            self._weights = [x for x in self._weights if x in gradients]
            if not self._weights and self._declared is None:
                raise Error("there is nothing to train: the gradient of every weight is zero")
            for x in self._weights:
                x.is_trained = True
            of_weights = {x: gradients[x] for x in self._weights}
            self._powers = add_combos(graph, self._optimizer, self._batching(), of_weights)
        remove_probes(graph)
        remove_detaches(graph)
        prune(graph)

    def _seed(self, b: Builder, loss: Value) -> Value:
        """The gradient of the loss, which is the loss scale."""
        name = Tag(Kind.GRADIENT, loss)
        dtype = self._scale_dtype(loss)
        first = _representable(self._automatic.initial if self._automatic else self._scale.value, dtype)
        if self._scale.const:
            return b.constant(first.reshape(loss.shape), loss.dtype, name)
        saved = checkpoints.saved_loss_scale(self._saved, dtype) if self._automatic else {}
        self._saved |= saved
        scale = state_variable(
            b, Tag(Kind.LOSS_SCALE, suffix=names.dtype_name(dtype)), Type(dtype, ()), saved, first.item()
        )
        self._scale_variable = scale
        scale = scale if dtype == loss.dtype else b(ops.Cast(loss.dtype), scale)
        return b(ops.Reshape(loss.shape) if loss.shape else ops.Identity(), scale, output=name)

    def _scale_dtype(self, loss: Value) -> DType:
        """That of the gradients. The loss itself may be float in a half model, as a sum of squares is."""
        options = self._options
        if loss.producer and any(matches_node(loss.producer, glob) for glob in options.keep_float):
            return loss.dtype
        return {"half": HALF, "float": FLOAT, None: self._model_dtype}[options.precision]

    def _scale_automatically(self, graph: Graph) -> None:
        if self._automatic and (scale := self._scale_variable):
            accumulation, replicas = self._options.accumulation, self._options.replicas
            automatic_loss_scale(
                graph, self._automatic, scale, self._powers, accumulation, replicas, self._saved
            )
            self._state.append(scale.name)

    def _clip(self, graph: Graph) -> None:
        if self._clip_groups:
            scale = self._scale_variable or self._scale.value
            clip_by_norm(graph, self._clip_groups, scale, self._batching().terms, self._saved)

    def _shard(self, graph: Graph) -> None:
        if (options := self._options).shard_state:
            _large_state(graph, "shard_state")
            shard_state(graph, self._weights, options.replicas, options.returns)

    def _offload(self, graph: Graph) -> None:
        if (options := self._options).offload_state:
            offload_state(
                graph, _large_state(graph, "offload_state"), self._batching().accumulates, options.returns
            )

    def _order(self, graph: Graph) -> None:
        order_updates(graph)
        self._state += [
            x.name for x in graph.with_role(Role.VARIABLE) if x.name.startswith(names.SAVED_STATE)
        ]
        if self._options.stochastic_rounding is None:
            self._rounds_at_random = any(x.dtype in NARROW_FLOATS for x in graph.with_role(Role.VARIABLE))
        checkpoints.warn_of_dropped_state(self._saved, self._weights, set(self._state))


def _large_state(graph: Graph, option: str) -> list[Value]:
    """Step counts and other single numbers stay on the tiles of every replica."""
    variables = (x for x in graph.with_role(Role.VARIABLE) if x.name.startswith(names.SAVED_STATE))
    if not (state := [x for x in variables if x.type.size > 1 or x.whole_shape]):
        raise Error(f"{option} has nothing to work on: this optimiser keeps no state for the weights")
    return state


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

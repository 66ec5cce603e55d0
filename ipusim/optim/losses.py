"""Losses to put after a model that has none."""

from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, INT64, Array, is_float
from ipusim.errors import Error, listed
from ipusim.ir import Builder, Graph, Role, Type, Value
from ipusim.ops.training_forms import cross_entropy


@dataclass(frozen=True)
class Loss:
    """Compares a tensor of the model with a new input."""

    input_name: ClassVar[str]
    output: str | None = None  # may be left out if the model has just one

    def __post_init__(self) -> None:
        if not isinstance(self.output, str | None):
            raise Error(f"{type(self).__name__} takes the name of a tensor, not {self.output!r}")

    def add_to(self, graph: Graph, terms: int) -> Value:
        """`terms` is the number of micro-batches in an update, over all replicas."""
        predicted = self.predicted(graph)
        if not is_float(predicted.dtype):
            raise Error(f"{type(self).__name__} needs a floating-point tensor, not {predicted}")
        b = Builder(graph, type(self).__name__, added_by="Loss")
        if predicted.producer:
            b = b.with_settings(ipu=predicted.producer.settings.ipu, stage=predicted.producer.settings.stage)
        return self._build(b, predicted, terms)

    def _build(self, b: Builder, predicted: Value, terms: int) -> Value:
        raise NotImplementedError

    def predicted(self, graph: Graph) -> Value:
        if self.output is not None:
            return graph.outputs.get(self.output) or graph.value(self.output)
        if len(graph.outputs) != 1:
            raise Error(f"say which output {type(self).__name__} applies to: {listed(graph.outputs)}")
        return next(iter(graph.outputs.values()))

    def _input(self, b: Builder, type: Type) -> Value:
        existing = b.graph.values.get(self.input_name)
        if existing and (existing.role is not Role.INPUT or existing.shape != type.shape):
            raise Error(
                f"the loss needs an input {self.input_name!r} of {type}, but the model has {existing}"
            )
        return existing or b.input(self.input_name, type)


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """Of logits against the integer input `labels`, which lacks the `axis` of the classes.

    The mean of an update's losses is the mean over all its labels that count. For that, the host streams a
    weight with each micro-batch: its count of labels over the mean count. Without labels, the loss is 0.
    """

    input_name: ClassVar = "labels"
    ignore_index: int | None = -100
    axis: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.ignore_index, bool) or not isinstance(self.ignore_index, Integral | None):
            raise Error(f"ignore_index must be a whole number or None, not {self.ignore_index!r}")
        if isinstance(self.axis, bool) or not isinstance(self.axis, Integral):
            raise Error(f"axis must be a whole number, not {self.axis!r}")

    def __repr__(self) -> str:
        """A sweep's resume file knows its loss by this text."""
        axis = "" if self.axis == -1 else f", axis={self.axis}"
        return f"CrossEntropy(output={self.output!r}, ignore_index={self.ignore_index!r}{axis})"

    def _build(self, b: Builder, predicted: Value, terms: int) -> Value:
        rank = predicted.type.rank
        if not -rank <= self.axis < rank:
            raise Error(f"CrossEntropy needs logits with an axis {self.axis} of classes, not {predicted}")
        if (axis := int(self.axis) % rank) != rank - 1:
            predicted = b(ops.Transpose((*range(axis), *range(axis + 1, rank), axis)), predicted)
        labels = self._input(b, Type(INT64, predicted.shape[:-1]))
        loss = cross_entropy(b, predicted, labels, self.ignore_index)
        if terms == 1 or self.ignore_index is None:
            return loss
        share = b.input(f"{labels.name}/share", loss.type)
        share.host_formula = lambda fed: self._shares(fed[labels.name], labels.type, terms)
        return b(ops.WeightedLoss(), loss, share)

    def _shares(self, labels: Array, micro_batch: Type, terms: int) -> Array:
        """The labels that count in each micro-batch, over the mean of that number in its update."""
        loops = labels.shape[: labels.ndim - micro_batch.rank]
        counts = (labels != self.ignore_index).reshape(*loops, micro_batch.size).sum(-1).reshape(-1, terms)
        return np.asarray(counts * terms / np.maximum(counts.sum(1, keepdims=True), 1), FLOAT).reshape(loops)


@dataclass(frozen=True)
class MeanSquaredError(Loss):
    """Against the input `targets`, which has the output's shape."""

    input_name: ClassVar = "targets"

    def _build(self, b: Builder, predicted: Value, terms: int) -> Value:
        squares = b(ops.Square(), b(ops.Sub(), predicted, self._input(b, predicted.type)))
        return b(ops.Reshape(()), b(ops.ReduceMean(tuple(range(predicted.type.rank))), squares))

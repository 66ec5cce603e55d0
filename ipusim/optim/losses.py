"""Losses to put after a model that has none."""

from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

from ipusim import ops
from ipusim.dtypes import INT64, is_float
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

    def add_to(self, graph: Graph) -> Value:
        predicted = self._predicted(graph)
        if not is_float(predicted.dtype):
            raise Error(f"{type(self).__name__} needs a floating-point tensor, not {predicted}")
        b = Builder(graph, type(self).__name__, added_by="Loss")
        if predicted.producer:
            b = b.with_settings(ipu=predicted.producer.settings.ipu, stage=predicted.producer.settings.stage)
        return self._build(b, predicted)

    def _build(self, b: Builder, predicted: Value) -> Value:
        raise NotImplementedError

    def _predicted(self, graph: Graph) -> Value:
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
    """Of logits [..., classes] against the integer input `labels` [...]: the mean over the labelled rows."""

    input_name: ClassVar = "labels"
    ignore_index: int | None = -100

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.ignore_index, bool) or not isinstance(self.ignore_index, Integral | None):
            raise Error(f"ignore_index must be a whole number or None, not {self.ignore_index!r}")

    def _build(self, b: Builder, predicted: Value) -> Value:
        if not predicted.shape:
            raise Error(f"CrossEntropy needs logits with a last axis of classes, not {predicted}")
        return cross_entropy(
            b, predicted, self._input(b, Type(INT64, predicted.shape[:-1])), self.ignore_index
        )


@dataclass(frozen=True)
class MeanSquaredError(Loss):
    """Against the input `targets`, which has the output's shape."""

    input_name: ClassVar = "targets"

    def _build(self, b: Builder, predicted: Value) -> Value:
        squares = b(ops.Square(), b(ops.Sub(), predicted, self._input(b, predicted.type)))
        return b(ops.Reshape(()), b(ops.ReduceMean(tuple(range(predicted.type.rank))), squares))

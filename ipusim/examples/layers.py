"""The layers that the examples share."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, INT32, Array, DType, Shape
from ipusim.ir import Builder, Data, Graph, Op, Role, Settings, Type, Value
from ipusim.ops import training_forms
from ipusim.origin import Place

Sampler: TypeAlias = Callable[[np.random.Generator], Array]


class Example(NamedTuple):
    graph: Graph
    loss: str | None  # the name of the scalar to minimise, when built for training
    sample_inputs: Callable[[np.random.Generator], dict[str, Array]]


@dataclass(frozen=True)
class Layers:
    """Builds under a path: `net / "encoder" / "layer3"` names its nodes and weights "encoder/layer3/..."."""

    training: bool
    graph: Graph = field(default_factory=Graph)
    path: str = ""
    samplers: dict[str, Sampler] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)

    def __truediv__(self, name: str) -> Layers:
        return replace(self, path=f"{self.path}/{name}".lstrip("/"))

    def in_stage(self, stage: int, ipu: int) -> Layers:
        return replace(self, settings=self.settings.but(ipu=ipu, stage=stage))

    def __call__(self, op: Op, *inputs: Value | float) -> Value:
        return self.builder(op, *inputs, output=self.path)

    @property
    def builder(self) -> Builder:
        self.graph.places[self.path] = Place(self.path)
        return Builder(self.graph, self.path, sources=(self.path,), settings=self.settings)

    def input(self, name: str, dtype: DType, shape: Shape, sample: Sampler) -> Value:
        self.samplers[name] = lambda random: np.asarray(sample(random), dtype)
        return self.builder.input(name, Type(dtype, shape))

    def indices(self, name: str, shape: Shape, limit: int) -> Value:
        return self.input(name, INT32, shape, lambda random: random.integers(limit, size=shape))

    def weight(self, name: str, shape: Shape, deviation: float, mean: float = 0.0) -> Value:
        """Uniform, which is several times quicker to draw than normal. The seed comes from the name."""
        name = (self / name).path
        self.graph.places[name] = Place(self.path)

        def draw() -> Array:
            array = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
            width = deviation * 12**0.5
            array *= width
            array += mean - width / 2
            return array

        return self.graph.add_value(name, Type(FLOAT, shape), Role.CONSTANT, Data(draw, deferred=True))

    def steps(self, type: Type, step: int = 1) -> Value:
        """The constant 0, step, 2 * step, ..."""
        data = Data(lambda: step * np.arange(type.size, dtype=type.dtype).reshape(type.shape))
        return self.graph.add_value(self.path, type, Role.CONSTANT, data)

    def rows(self, x: Value, positions: Value) -> Value:
        """Of each sequence in [batch, sequence, width], those at its own positions."""
        batch, sequence, width = x.shape
        starts = (self / "starts").steps(Type(INT32, (batch, 1)), sequence)
        flat = self(ops.Reshape((batch * sequence, width)), x)
        return self(ops.Gather(0), flat, self(ops.Add(), positions, starts))

    def linear(self, x: Value, features: int, deviation: float = 0.02) -> Value:
        product = self(ops.MatMul(), x, self.weight("weight", (x.shape[-1], features), deviation))
        return self(ops.Add(), product, self.weight("bias", (features,), 0.02))

    def layer_norm(self, x: Value, epsilon: float) -> Value:
        scale = self.weight("scale", x.shape[-1:], 0.02, mean=1)
        bias = self.weight("bias", x.shape[-1:], 0.02)
        return self(ops.LayerNormalization((x.type.rank - 1,), epsilon), x, scale, bias)

    def dropout(self, x: Value, ratio: float) -> Value:
        if not (self.training and ratio):
            return x
        return training_forms.dropout((self / "dropout").builder, x, ratio)[0]

    def returning(self, **outputs: Value) -> Example:
        for name, value in outputs.items():
            self.graph.rename(value, name)
        self.builder.finish(*outputs.values())
        return Example(
            self.graph,
            "loss" if self.training else None,
            lambda random: {name: sample(random) for name, sample in self.samplers.items()},
        )

    def cross_entropy(self, logits: Value, labels: Value) -> Value:
        """The classes are the last axis of the logits."""
        net, rows = self / "cross_entropy", labels.type.size
        logits, labels = net(ops.Reshape((rows, logits.shape[-1])), logits), net(ops.Reshape((rows,)), labels)
        return training_forms.cross_entropy(net.builder, logits, labels)

    def classifying(self, logits: Value) -> Example:
        if not self.training:
            return self.returning(logits=logits)
        self.graph.rename(logits, "logits")
        labels = self.indices("labels", logits.shape[:-1], logits.shape[-1])
        return self.returning(loss=self.cross_entropy(logits, labels))

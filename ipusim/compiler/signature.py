"""A model's inputs and outputs as the host sees them: in the file's dtypes, with the loops' axes in front."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ipusim import kernels, ops
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.compiler.random_inputs import random_input
from ipusim.dtypes import HALF, Array, DType, Shape
from ipusim.engine.arrays import as_dtype
from ipusim.errors import Error, listed, unknown
from ipusim.ir import Context, Graph, Role, Type, Value
from ipusim.kernels.indexing import checked_labels
from ipusim.ops.loss import LabelledOp
from ipusim.ops.views import source_of
from ipusim.passes.narrowing import warn_if_too_wide
from ipusim.passes.uint8_inputs import with_random_bytes

_PASSING_ON = ops.Identity | ops.Reshape | ops.Transpose | ops.Cast


@dataclass
class _Declared:
    """A graph's facts: its interface before the precision changed."""

    inputs: dict[str, Type] = field(default_factory=dict)
    output_dtypes: dict[str, DType] = field(default_factory=dict)
    stored: set[str] = field(default_factory=set)
    labels: list[tuple[str, int, int | None]] = field(default_factory=list)  # input, classes, ignored label


def add_anchors(graph: Graph, anchors: Collection[str], dropped: Collection[str]) -> None:
    """Make outputs of the anchors that name the model's own tensors, so that the passes keep them."""
    for name in dropped:
        if name not in graph.outputs or name == graph.loss_name:
            others = [each for each in graph.outputs if each != graph.loss_name]
            raise Error(f"the anchor {name!r} is 'none', which is for the outputs {listed(others)}")
        del graph.outputs[name]
    if dropped and not graph.outputs and not anchors:
        raise Error("the anchors leave nothing to return")
    for name in anchors:
        if name in graph.values:
            graph.outputs.setdefault(name, graph.values[name])
    declared = graph.facts(_Declared)
    declared.inputs = {x.name: x.type for x in graph.inputs if not x.host_formula}
    declared.output_dtypes = {name: y.dtype for name, y in graph.outputs.items()}
    declared.stored = {name for name, x in graph.values.items() if x.initializer}
    declared.labels = [
        (x.name, node.inputs[0].shape[-1], node.op.ignore_index)
        for node in graph
        if isinstance(node.op, LabelledOp)
        and (x := source_of(node.inputs[1], _PASSING_ON)).role is Role.INPUT
    ]


def add_late_anchors(graph: Graph, anchors: Collection[str]) -> None:
    """Make outputs of the anchors that name tensors which the passes have made, such as gradients."""
    for name in anchors:
        if name not in graph.outputs:
            graph.outputs[name] = graph.value(name)


class Signature:
    def __init__(self, model: Model, options: Options) -> None:
        self._model, self._options = model, options
        self._declared = model.graph.facts(_Declared)
        self._streamed = [x for x in model.graph.inputs if x.consumers or model.graph.is_output(x)]
        self._factors = _without_ones(options.iterations, options.accumulation, options.replicas)
        self.inputs = {
            name: type.with_shape((*self._factors, *type.shape))
            for name, type in self._declared.inputs.items()
        }

    def feeds(self, given: Mapping[str, ArrayLike], program: str) -> dict[str, Array]:
        """The inputs checked, and narrowed to the dtypes that the device takes."""
        if not isinstance(given, Mapping):
            raise Error(f"give the inputs as a dict by name; they are {listed(self.inputs)}")
        given = self._model.module.arguments.arrays(given) if self._model.module else given
        for name in given:
            if name in self._options.fixed:
                raise Error(f"{name!r} is fixed, so it is compiled in and cannot be fed")
            if name in self._options.state:
                raise Error(f"{name!r} is state, so it cannot be fed; write() sets it")
            if name in self._declared.stored:
                raise Error(f"{name!r} has an initialiser, so it is compiled in and cannot be fed")
            if name not in self.inputs:
                raise unknown("input", name, self.inputs)
        graph = self._model.graph
        needed = [x for x in self._streamed if graph.program_of(x) == program]
        absent = [x.name for x in needed if x.name in self.inputs and x.name not in given]
        if missing := [f"{name!r} ({self.inputs[name]})" for name in absent]:
            raise Error(f"missing the input {listed(missing)}")
        checked = {name: self._checked(name, contents) for name, contents in given.items()}
        for name, classes, ignored in self._declared.labels if self._model.strict else ():
            try:
                checked_labels(np.asarray(checked.get(name, ())), classes, ignored)
            except Error as error:
                raise Error(f"in the input {name!r}, {error}") from None
        checked |= {x.name: x.host_formula(checked) for x in needed if x.host_formula}
        narrowed = {x.name: self._converted(checked[x.name], x.dtype) for x in needed}
        return {name: warn_if_too_wide(f"the input {name!r}", array) for name, array in narrowed.items()}

    def result(self, name: str, value: Value, streamed: Array) -> Array:
        options, returned = self._options, self._options.returns.get(name, "all")
        outer = value.producer and value.producer.settings.context is Context.ACCUMULATE_OUTER
        iterations = options.iterations // returned if isinstance(returned, int) else options.iterations
        loops = () if returned in ("final", "sum") else (iterations, 1 if outer else options.accumulation)
        array = streamed.reshape((*_without_ones(*loops, options.replicas), *value.shape))
        warn_if_too_wide(f"the output {name!r}", array)
        return self._converted(array, self._declared.output_dtypes.get(name, value.dtype))

    def sample(self, seed: int) -> dict[str, Array]:
        """Random inputs that the model will accept."""
        random, graph, sampler = np.random.default_rng(seed), self._model.graph, self._model.sampler
        if self._options.uint8_inputs:
            sampler = with_random_bytes(sampler, graph, self._options.uint8_inputs)
        if sampler:
            batches = [sampler(random) for _ in np.ndindex(self._factors)]
            known = {name: np.stack([each[name] for each in batches]) for name in batches[0]}
        else:
            known = {}
        return {
            name: known[name].reshape(type.shape)
            if name in known
            else random_input(random, type, graph.values[name])
            for name, type in self.inputs.items()
        }

    def _checked(self, name: str, contents: ArrayLike) -> Array:
        wanted = self.inputs[name]
        array = checked_array(name, contents, wanted.dtype)
        if array.shape != wanted.shape:
            options = self._options
            loops = {
                "iterations": options.iterations,
                "accumulation": options.accumulation,
                "replicas": options.replicas,
            }
            leading = ", ".join(f"{loop}={count}" for loop, count in loops.items() if count > 1)
            remedy = (
                f"its first axes are for {leading}"
                if leading
                else "for that shape, compile with other inputs, dims or shapes"
            )
            raise Error(
                f"the input {name!r} must have the shape {list(wanted.shape)}, "
                f"not {list(array.shape)}; {remedy}"
            )
        return array

    def _converted(self, array: Array, dtype: DType) -> Array:
        """Overflow may become NaN, but an infinity that was there already stays one."""
        if array.dtype == dtype:
            return array
        converted = kernels.cast(array, dtype, overflow=self._options.overflow)
        if dtype == HALF and self._options.overflow == "nan":
            np.copyto(converted, array, where=np.isinf(array), casting="unsafe")
        return converted


def checked_array(name: str, contents: ArrayLike, dtype: DType) -> Array:
    return as_dtype(f"the input {name!r}", contents, dtype)


def _without_ones(*factors: int) -> Shape:
    return tuple(factor for factor in factors if factor > 1)

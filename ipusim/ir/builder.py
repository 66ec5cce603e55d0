"""Add nodes to a graph, with their types inferred and their provenance recorded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ipusim.dtypes import FLOAT, Array, DType, is_float
from ipusim.ir.data import Data
from ipusim.ir.graph import Graph, Node, Op, Tag, Value
from ipusim.ir.kinds import Role
from ipusim.ir.records import Record
from ipusim.ir.settings import Settings
from ipusim.ir.types import ShapeError, Type
from ipusim.origin import Origin

_ANYWHERE = Settings()


@dataclass(frozen=True)
class Builder(Record):
    """`b(Add(), x, 1.0)` adds a node and returns its first output. The fields go to every node it makes."""

    graph: Graph = field(default_factory=Graph)
    name: str | None = None
    sources: tuple[str, ...] = ()
    added_by: str | None = None
    settings: Settings = _ANYWHERE
    position: int | None = None

    def like(self, node: Node, name: str | None = None) -> Builder:
        """A builder of nodes that stand in for `node`, or work on its behalf."""
        return Builder(
            self.graph, name or node.name, node.origin.sources, self.added_by, node.settings, node.position
        )

    def named(self, name: str) -> Builder:
        return self.but(name=name)

    def with_settings(self, **changes: Any) -> Self:
        return self.but(settings=self.settings.but(**changes))

    def input(self, name: str, type: Type) -> Value:
        return self.graph.add_value(name, type, Role.INPUT)

    def variable(self, name: str | Tag, type: Type, initial: Data) -> Value:
        return self.graph.add_value(name, type, Role.VARIABLE, initial)

    def constant(
        self, contents: ArrayLike, dtype: DType | None = None, name: str | Tag = "constant"
    ) -> Value:
        array = np.asarray(contents, dtype)
        value = self.graph.add_value(name, Type(array.dtype, array.shape), Role.CONSTANT, Data.of(array))
        value.initializer = False
        return value

    def initializer(self, name: str, contents: Array) -> Value:
        """A constant that training may turn into a weight."""
        return self.graph.add_value(
            name, Type(contents.dtype, contents.shape), Role.CONSTANT, Data.of(contents)
        )

    def __call__(self, op: Op, *inputs: Value | float, output: str | Tag | None = None) -> Value:
        return self.node(op, *inputs, outputs=[output] if output else ()).output

    def node(self, op: Op, *inputs: Value | float, outputs: Sequence[str | Tag | Value] = ()) -> Node:
        """`outputs` names or tags the new values, or gives existing ones for the node to take over."""
        operands = [x if isinstance(x, Value) else self._number(x, inputs) for x in inputs]
        name = self.name or op.type
        try:
            types = self.graph.inferred(op, operands)
        except ShapeError as error:
            raise ShapeError(f"node {name!r} ({op.type}): {error}") from None
        if len(outputs) < len(types):
            outputs = [*outputs, *[f"{name}:{index}" for index in range(len(outputs), len(types))]]
        results = [
            y if isinstance(y, Value) else self.graph.add_value(y, type, Role.RESULT)
            for y, type in zip(outputs, types, strict=True)
        ]
        origin = Origin(name, op.type, self.sources, self.added_by)
        return self.graph.add_node(op, operands, results, origin, self.settings, self.position)

    def finish(self, *outputs: Value) -> Graph:
        self.graph.outputs.update({y.name: y for y in outputs})
        return self.graph

    def _number(self, number: float, partners: Sequence[Value | float]) -> Value:
        """A bare number takes the dtype of the other operands, passing over a condition."""
        dtypes = [x.dtype for x in partners if isinstance(x, Value) and x.dtype.kind != "b"]
        dtype = next(filter(is_float, dtypes), dtypes[0] if dtypes else FLOAT)
        if not is_float(dtype) and number % 1:
            raise ShapeError(f"node {self.name!r}: its operands are {dtype}, which cannot hold {number:g}")
        return self.constant(number, dtype)


def joint_sources(nodes: Iterable[Node]) -> tuple[str, ...]:
    """The sources of a node that takes the place of all these: theirs in order, each once."""
    return tuple({name: None for node in nodes for name in node.origin.sources})

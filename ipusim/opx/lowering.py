"""The registry of Opxs, and the tile graph that they add to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from ipusim import tile
from ipusim.dtypes import FLOAT, INT32, DType
from ipusim.errors import Error
from ipusim.ir import Graph, Node, Op, Role, Value
from ipusim.opx.streams import load
from ipusim.origin import Origin
from ipusim.target import Target
from ipusim.tile import Tensor

Opx: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
OpxT = TypeVar("OpxT", bound=Opx)
_OPXS: dict[type, Opx] = {}
_MOST_UNEVEN = 1.25  # the fullest tile over the mean


def opx(*ops: type[Op]) -> Callable[[OpxT], OpxT]:
    """Register `function(g, node, op, *inputs)` for these ops and their subclasses. It returns the outputs.

    It may write the input that `node.overwrites` names, and no other. Where it does not, it must not return
    an input, or a view of one, unless the op is a view.
    """

    def register(function: OpxT) -> OpxT:
        _OPXS.update(dict.fromkeys(ops, function))
        return function

    return register


@dataclass(frozen=True)
class Defaults:
    """What holds for a node whose own settings are silent."""

    partials: DType = FLOAT
    memory_proportion: float | tuple[float, ...] = 0.6  # or one for each IPU


class Lowering(tile.Graph):
    """A tile graph that knows which tensor stands for each value of the IR."""

    def __init__(
        self, target: Target, ipus: int, replicas: int, defaults: Defaults, io_tiles: int = 0
    ) -> None:
        super().__init__(target, ipus=ipus, replicas=replicas, io_tiles=io_tiles)
        self.defaults = defaults
        self.tensors: dict[Value, Tensor] = {}
        self.functions: dict[Graph, tile.Function] = {}
        self.variable_numbers: dict[Value, int] = {}
        self.counts: dict[int | None, tuple[Tensor, Origin, int]] = {}
        """For a pipeline stage with stashes: the micro-batches it has done, what to charge, and its IPU."""

    def tensor(self, value: Value) -> Tensor:
        """An input or a stored value gets its variable on first use, and its layout from its first reader."""
        if value not in self.tensors:
            if (number := value.scalar()) is not None:
                self.tensors[value] = tile.full(value.shape, number, value.dtype)
            else:
                with self.on_ipu(value.ipu or 0), self.sequence(_origin_of(value)):
                    self.tensors[value] = self._variable_for(value)
        return self.tensors[value]

    def grow(self, node: Node) -> None:
        """Append the node's steps."""
        grow = next((_OPXS[kind] for kind in type(node.op).__mro__ if kind in _OPXS), None)
        if grow is None:
            raise Error(f"{node} cannot be lowered: register an Opx for {node.op.type} with @opx")
        inputs = [self.tensor(x) for x in node.inputs]
        with self.working_for(node.origin, node.settings.ipu or 0) as steps:
            steps.update = self._updated_by(node)
            results = grow(self, node, node.op, *inputs)
        for y, tensor in zip(
            node.outputs, [results] if isinstance(results, Tensor) else results, strict=True
        ):
            if (tensor.dtype, tensor.shape) != (y.dtype, y.shape):
                raise Error(f"the Opx of {node} gave {tensor} for {y}")
            self.tensors[y] = tensor

    def stream_in(self, graph: Graph, x: Value) -> None:
        if x.consumers or graph.is_output(x):
            with self.working_for(Origin(x.name, "HostLoad"), x.ipu or 0):
                load(self, self.stream(x.name, x.dtype, x.shape), self.tensor(x))

    def micro_batch(self, node: Node) -> Tensor:
        """The number of the one that the node's pipeline stage is at."""
        if (stage := node.settings.stage) not in self.counts:
            origin = Origin(f"stage {stage} count", "StashIndex", added_by="Pipeline")
            with self.sequence(origin):
                self.counts[stage] = self.variable(INT32, (), origin.name), origin, node.settings.ipu or 0
        return self.counts[stage][0]

    @contextmanager
    def working_for(self, origin: Origin, ipu: int) -> Iterator[tile.Sequence]:
        """What is appended inside runs on this IPU, and is charged to this origin."""
        with self.on_ipu(ipu), self.sequence(origin) as steps:
            yield steps
        if steps.programs:
            self.append(steps)

    def partials(self, node: Node) -> DType:
        return node.settings.partials or self.defaults.partials

    def memory_proportion(self, node: Node) -> float:
        if (own := node.settings.memory_proportion) is not None:
            return own
        default = self.defaults.memory_proportion
        return default[node.settings.ipu or 0] if isinstance(default, tuple) else default

    def layout_for(self, state: Value) -> tile.Layout | None:
        """That of its weight, so that the step, in float, needs no exchange. None if that is too uneven."""
        if (weight := state.mapped_like) is None or weight.shape != state.shape:
            return None
        layout = self.layout(self.tensor(weight))
        is_even = layout.elements.max() <= _MOST_UNEVEN * weight.type.size / len(self.tiles)
        return layout if is_even else None

    def _updated_by(self, node: Node) -> int | None:
        """The number of the variable that the node writes, perhaps by way of a shard or a loaded copy."""
        if node.op.updates is None:
            return None
        x = node.inputs[node.op.updates]
        while x.producer and x.producer.inputs:
            x = x.producer.inputs[0]
        return self.variable_numbers.get(x)

    def _variable_for(self, value: Value) -> Tensor:
        initial, constant = value.data.load if value.data else None, value.role is Role.CONSTANT
        if value.is_remote and initial:
            tensor = self.remote_variable(value.dtype, value.shape, value.name, initial)
        else:
            layout = self.layout_for(value)
            tensor = self.variable(
                value.dtype, value.shape, value.name, layout=layout, initial=initial, constant=constant
            )
        if value.whole_shape is not None:
            self.sharded |= dict.fromkeys(tensor.variables(), value.whole_shape)
        return tensor


def _origin_of(value: Value) -> Origin:
    reader = next(iter(value.consumers), None)
    return reader.origin if reader else Origin(value.name, value.role.value.capitalize())

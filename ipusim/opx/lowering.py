"""The registry of Opxs, and the tile graph that they add to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from ipusim import ops, tile
from ipusim.dtypes import FLOAT, INT32, DType
from ipusim.errors import Error
from ipusim.ir import Graph, Node, Op, Role, Span, Value
from ipusim.opx.functions import CallSite, Lowered
from ipusim.opx.streams import load
from ipusim.origin import Origin
from ipusim.target import Target
from ipusim.tile import Tensor
from ipusim.tile.frame import instance, origin_in
from ipusim.tile.graph import NO_ORIGIN
from ipusim.tile.labels import filled
from ipusim.tile.mapping import shifted
from ipusim.tile.program import accesses, leaves
from ipusim.tile.tensor import Variable

Opx: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
OpxT = TypeVar("OpxT", bound=Opx)
_OPXS: dict[type, Opx] = {}
_MOST_UNEVEN = 1.25  # the fullest tile over the mean


def opx(*kinds: type[Op]) -> Callable[[OpxT], OpxT]:
    """Register `function(g, node, op, *inputs)` for these ops and their subclasses. It returns the outputs.

    It may write the input that `node.overwrites` names, and no other. Where it does not, it must not return
    an input, or a view of one, unless the op is a view. One run of it serves all the nodes that are alike,
    so `node` may be a stand-in: it has the op, the types and the settings, but no data and no neighbours.
    """

    def register(function: OpxT) -> OpxT:
        _OPXS.update(dict.fromkeys(kinds, function))
        return function

    return register


def opx_of(node: Node) -> Opx:
    grow = next((_OPXS[kind] for kind in type(node.op).__mro__ if kind in _OPXS), None)
    if grow is None:
        raise Error(f"{node} cannot be lowered: register an Opx for {node.op.type} with @opx")
    return grow


@dataclass(frozen=True)
class Defaults:
    """What holds for a node whose own settings are silent."""

    partials: DType = FLOAT
    memory_proportion: float | tuple[float, ...] = 0.6  # or one for each IPU

    def proportion_on(self, ipu: int) -> float:
        share = self.memory_proportion
        return share[ipu] if isinstance(share, tuple) else share

    def on_ipu(self, ipu: int) -> Defaults:
        return replace(self, memory_proportion=self.proportion_on(ipu))


class _Postponed(NamedTuple):
    build: Callable[[], None]
    place: tile.Sequence
    origin: Origin
    tiles: range


class Lowering(tile.Graph):
    """A tile graph that knows which tensor stands for each value of the IR."""

    def __init__(
        self,
        target: Target,
        ipus: int,
        replicas: int,
        defaults: Defaults,
        io_tiles: int = 0,
        prefetch: bool = False,
        shards: int = 1,
    ) -> None:
        super().__init__(
            target, ipus=ipus, replicas=replicas, shards=shards, io_tiles=io_tiles, prefetch=prefetch
        )
        self.defaults = defaults
        self.tensors: dict[Value, Tensor] = {}
        self.variable_numbers: dict[Value, int] = {}
        self.counts: dict[int | None, tuple[Tensor, Origin, int]] = {}
        """For a pipeline stage with stashes: the micro-batches it has done, what to charge, and its IPU."""
        self._functions: dict[Hashable, list[Lowered]] = {}
        self._postponed: list[_Postponed] = []
        self._versions: Counter[str] = Counter()
        self._hidden: dict[Value, tuple[tile.Call, Tensor]] = {}  # the values that never leave their calls
        self._updates: dict[Node, int] = {}  # of stand-ins, whose calls know which variable is meant

    def tensor(self, value: Value) -> Tensor:
        """An input or a stored value gets its variable on first use, and its layout from its first reader."""
        if value not in self.tensors:
            if (number := value.scalar()) is not None:
                self.tensors[value] = tile.full(value.shape, number, value.dtype)
            else:
                with self.on_ipu(value.ipu or 0), self.sequence(_origin_of(value)):
                    self.tensors[value] = self._variable_for(value)
        return self.tensors[value]

    def variables_of(self, value: Value) -> list[Variable]:
        """Those that hold a value, even one that is local to a call. For a finished graph."""
        if value in self._hidden:
            call, tensor = self._hidden[value]
            return list(map(self.frame.enter(call).variable, tensor.variables()))
        return list(self.tensors[value].variables()) if value in self.tensors else []

    def grow(self, node: Node) -> None:
        """Append the node's steps. The first node of a span appends the call that stands for all of it."""
        if not node.spans:
            self._apply_opx(node)
        elif node is (span := node.spans[0]).nodes[0]:
            inside = set(span.nodes)
            results = (y for each in span.nodes for y in each.outputs)
            wanted = [y for y in results if len(inside) == 1 or not inside.issuperset(y.consumers)]
            self.call(span, [each.origin for each in span.nodes], wanted)

    def call(self, callee: Span | Graph, origins: Sequence[Origin], wanted: Iterable[Value]) -> None:
        """Append a call, with its nodes charged to `origins`, and give tensors to the results `wanted`."""
        site = CallSite(callee, self.tensor, self.micro_batch, self.target.tiles)
        names = site.names(origins)
        try:
            lowered = self._function_for(site)
        except Error as error:
            raise Error(filled(str(error), names)) from None
        updating = (each for each in enumerate(site.nodes) if _is_update(each[1]))
        call = tile.Call(
            lowered.function,
            dict(zip(lowered.parameters, site.variables, strict=True)),
            site.shift,
            names,
            dict(zip(lowered.origins, origins, strict=True)),
            {number: self._updated_by(node) for number, node in updating},
        )
        for (parameter, x), layout in zip(call.arguments.items(), site.layouts, strict=True):
            if parameter.layout is not layout:  # the function is its first reader
                x.layout = shifted(parameter.layout, site.shift)
        bound = partial(self._bound, call)
        self.sharded |= {bound(variable): shape for variable, shape in lowered.sharded.items()}
        results = {y: x for y, x in zip(site.results, lowered.results, strict=True) if x is not None}
        self.tensors |= {y: results.pop(y).rebound(bound) for y in wanted}
        self._hidden |= {y: (call, tensor) for y, tensor in results.items()}
        if lowered.function.variables:  # with none, it can do nothing
            self.append(call)

    def stream_in(self, graph: Graph, x: Value) -> None:
        if x.consumers or graph.is_output(x):
            with self.working_for(Origin(x.name, "HostLoad"), x.ipu or 0):
                load(self, self.stream(x.name, x.dtype, x.shape), self.tensor(x))

    def micro_batch(self, node: Node) -> Tensor:
        """The number of the one that the node's pipeline stage is at."""
        if (stage := node.settings.stage) not in self.counts:
            origin = Origin(f"stage {stage} count", "StashIndex", added_by="Pipeline")
            with self.on_ipu(node.settings.ipu or 0), self.sequence(origin):
                count = self.variable(INT32, (), origin.name, layout=self.balanced((), INT32))
            self.counts[stage] = count, origin, node.settings.ipu or 0
        return self.counts[stage][0]

    @contextmanager
    def working_for(self, origin: Origin, ipu: int) -> Iterator[tile.Sequence]:
        """What is appended inside runs on this IPU, and is charged to this origin."""
        with self.on_ipu(ipu), self.sequence(origin) as steps:
            yield steps
        if steps.programs:
            self.append(steps)

    def postpone(self, build: Callable[[], None]) -> None:
        """Keep this place for the steps that `build` appends, once all the others have chosen layouts."""
        self.append(place := tile.Sequence())
        self._postponed.append(_Postponed(build, place, self.origin, self.tiles))

    def grow_postponed(self) -> None:
        for build, place, origin, tiles in self._postponed:
            with self.on_tiles(tiles), self.sequence(origin) as steps:
                build()
            place.programs += steps.programs
        self._postponed = []

    def partials(self, node: Node) -> DType:
        return node.settings.partials or self.defaults.partials

    def memory_proportion(self, node: Node) -> float:
        if (own := node.settings.memory_proportion) is not None:
            return own
        return self.defaults.proportion_on(node.settings.ipu or 0)

    def layout_for(self, state: Value) -> tile.Layout | None:
        """Optimiser state takes its weight's layout, to update without exchange, unless that is uneven."""
        if (weight := state.mapped_like) is None or weight.shape != state.shape:
            return None
        layout = self.layout(self.tensor(weight))
        is_even = layout.elements.max() <= _MOST_UNEVEN * weight.type.size / len(self.tiles)
        return layout if is_even else None

    def _apply_opx(self, node: Node) -> None:
        grow = opx_of(node)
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

    def _function_for(self, site: CallSite) -> Lowered:
        defaults = self.defaults.on_ipu(site.ipu) if isinstance(site.callee, Span) else self.defaults
        versions = self._functions.setdefault((site.form, defaults.memory_proportion), [])
        for lowered in versions:
            if lowered.suits(site.layouts):
                return lowered
        inner = self.for_function()
        inner.defaults = defaults
        versions.append(inner._become_function(site))
        return versions[-1]

    def _become_function(self, site: CallSite) -> Lowered:
        """For an empty graph."""
        (nodes, twins), parameters = site.stand_ins(), site.parameters()
        arguments = [x.rebound(parameters.__getitem__) for x in site.tensors]
        self.tensors = dict(zip(site.operands, arguments, strict=False))  # regions have no stand-ins
        self.tensors |= {twins[x]: tensor for x, tensor in self.tensors.items()}
        self.counts = {None: (arguments[-1], NO_ORIGIN, 0)} if len(arguments) > len(site.operands) else {}
        self._hidden, self._updates = {}, {node: number for number, node in enumerate(nodes)}
        self._postponed = []
        for node in nodes:
            self.grow(node)
        self.grow_postponed()
        # Its cost is found once, so no layout can be left for a later reader to choose.
        for step in leaves(self.program):
            for tensor, _ in () if isinstance(step, tile.Call) else accesses(step):
                self.layout(tensor)
        self.complete_mappings()

        name = site.callee.function if isinstance(site.callee, Span) else site.callee.name
        self._versions[name] += 1
        name += f".{self._versions[name]}" if self._versions[name] > 1 else ""
        return Lowered(
            tile.Function(name, self.program, [*parameters.values(), *self.variables]),
            list(parameters.values()),
            site.layouts,
            [self.tensors.get(twins[y]) for y in site.results],
            [node.origin for node in nodes],
            self.sharded,
        )

    def _bound(self, call: tile.Call, inner: Variable) -> Variable:
        """What the call binds a variable of its function to. A result gets a new variable of the caller's."""
        if inner not in call.arguments:
            name, origin = filled(inner.name, call.names), origin_in(call, inner.origin)
            call.arguments[inner] = instance(inner, name, origin, call.shift)
            self.variables.append(call.arguments[inner])
        return call.arguments[inner]

    def _updated_by(self, node: Node) -> int | None:
        """The number of the variable that the node writes, perhaps by way of a shard or a loaded copy."""
        if not _is_update(node):
            return None
        if node in self._updates:
            return self._updates[node]
        x = node.inputs[node.overwrites or 0]
        while x.producer and x.producer.inputs:
            x = x.producer.inputs[0]
        return self.variable_numbers.get(x)

    def _variable_for(self, value: Value) -> Tensor:
        initial, constant = value.data.load if value.data else None, value.role is Role.CONSTANT
        layout = self.layout_for(value)
        if value.is_remote and initial:
            layout = self.balanced(value.shape, value.dtype) if value.is_trained else layout
            ipus = {node.input_ipu(node.inputs.index(value)) or 0 for node in value.consumers}
            tensor = self.remote_variable(value.dtype, value.shape, value.name, initial, layout, ipus)
        else:
            tensor = self.variable(
                value.dtype, value.shape, value.name, layout=layout, initial=initial, constant=constant
            )
        if value.is_state:
            self.state.update(tensor.variables())
        if value.whole_shape is not None:
            self.sharded |= dict.fromkeys(tensor.variables(), value.whole_shape)
        if value.sharding:
            self.shard(tensor, value.sharding)
        return tensor


def _is_update(node: Node) -> bool:
    return node.op.updates is not None or (isinstance(node.op, ops.Formula) and node.overwrites is not None)


def _origin_of(value: Value) -> Origin:
    reader = next(iter(value.consumers), None)
    return reader.origin if reader else Origin(value.name, value.role.value.capitalize())

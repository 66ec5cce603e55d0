"""What the profiler is told of a compiled model, beyond its tile program."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields
from functools import cached_property

from ipusim import ops
from ipusim.compiler.batch import named_batch
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.ir import Kind, Node, Role, Value, aliases
from ipusim.ops.projected_loss import ProjectedNll
from ipusim.ops.remote import RemoteLoad
from ipusim.opx import Lowering
from ipusim.origin import Origin, Place
from ipusim.passes.attention import pieces_by_node
from ipusim.passes.regions.trips import assumptions
from ipusim.profile import records
from ipusim.profile.notes import Notes
from ipusim.profile.places import place_of
from ipusim.tile.tensor import Variable


class ModelNotes(Notes):
    def __init__(self, model: Model, options: Options, lowered: Lowering) -> None:
        self._name = model.title.encode(errors="replace").decode()  # a file's name need not be Unicode
        self._options, self._graph, self._lowered = options, model.graph, lowered
        self._tiles_per_ipu = lowered.target.tiles
        self._compute_tiles = lowered.target.tiles - lowered.io_tiles

    def setup(self) -> records.Setup:
        options, changed = self._options, {}
        for each in fields(options):
            default = {} if each.default is MISSING else each.default
            if each.name != "target" and (text := _text(getattr(options, each.name))) != _text(default):
                changed[each.name] = text
        leading = next((x.shape[0] for x in self._graph.inputs if x.type.rank > 1), 1)
        batches = options.iterations * options.accumulation * options.replicas
        return records.Setup(
            self._name,
            int((options.batch or options.dims.get(named_batch(options) or "", leading)) * batches),
            changed,
            self._graph.kept_in_float,
            {x.name: math.prod(x.host_shape) for x in self._graph.values.values() if x.is_trained},
            [count for node in self._graph if (count := _classes(node)) is not None],
            assumptions=assumptions(self._graph),
            attention_pieces=pieces_by_node(self._graph),
            decoder=options.decoder_sizes,
        )

    def place(self, source: str) -> Place | None:
        return self._graph.places.get(source)

    def module(self, variable: Variable | None, origin: Origin) -> str:
        return (self._owners.get(variable) or place_of(origin, self._graph.places)).module

    def category(self, variable: Variable) -> str | None:
        if variable.home.start % self._tiles_per_ipu >= self._compute_tiles:
            return records.IO_BUFFERS
        return self._categories.get(variable)

    def operand(self, variable: Variable) -> str | None:
        return self._operands.get(variable)

    def view(self, reader: Origin, variable: Variable) -> Origin | None:
        return self._views.get((reader, variable))

    @cached_property
    def _categories(self) -> dict[Variable, str]:
        known = ((x, _category(x)) for x in self._graph.values.values())
        return {each: category for x, category in known if category for each in self._lowered.variables_of(x)}

    @cached_property
    def _owners(self) -> dict[Variable | None, Place]:
        """What is kept for a weight goes with it, whichever op reads it first."""
        kept = (x for x in self._graph.values.values() if not x.producer)
        known = ((x, self._owner(x)) for x in kept)
        return {each: place for x, place in known if place for each in self._lowered.variables_of(x)}

    def _owner(self, x: Value) -> Place | None:
        return self._owner(x.of) if x.of else self._graph.places.get(x.name)

    @cached_property
    def _operands(self) -> dict[Variable, str]:
        """A collective may work on a copy of its operand, which is then its result."""
        nodes = (node for node in self._graph if isinstance(node.op, ops.Collective))
        pairs = (pair for node in nodes for pair in zip(node.inputs, node.outputs, strict=False))
        names = ((z, _lasting_name(x)) for x, y in pairs for z in (x, y))
        return {each: name for z, name in names for each in self._lowered.variables_of(z)}

    @cached_property
    def _views(self) -> dict[tuple[Origin, Variable], Origin]:
        arrangers: dict[Value, Node] = {}
        views = {}
        for node in self._graph.sorted():
            upstream = [(x, arrangers[x]) for x in node.inputs if x in arrangers]
            for x, arranger in upstream:
                for variable in self._lowered.variables_of(x):
                    views[node.origin, variable] = arranger.origin
            if isinstance(node.op, ops.Transpose | ops.Slice | ops.Concat):
                arrangers[node.output] = node
            elif node.op.is_view or isinstance(node.op, ops.Elementwise):  # they hand a layout on
                whole = [each for x, each in upstream if x.type.size == node.output.type.size]
                if whole:
                    arrangers[node.output] = whole[0]
        return views


def _category(x: Value) -> str | None:
    if x.is_state:
        return records.MODEL_STATE
    if x.kind is Kind.STASHED:
        return records.STASHES
    if x.producer and isinstance(x.producer.op, RemoteLoad):
        is_state = aliases.owner(x.producer.inputs[0]).kind is Kind.STATE
        return records.LOADED_STATE if is_state else records.LOADED_WEIGHTS
    return records.OPTIMIZER_STATE if x.role is Role.VARIABLE and x.kind is not Kind.PLAIN else None


def _lasting_name(x: Value) -> str:
    """A variable's values after each update have only temporary names."""
    return owner.name if (owner := aliases.owner(x)).role is Role.VARIABLE else x.name


def _classes(node: Node) -> int | None:
    """The number of classes, if the node is a loss over classes."""
    if isinstance(node.op, ProjectedNll):
        return node.inputs[2].type.size
    return node.inputs[0].shape[-1] if isinstance(node.op, ops.Nll | ops.NlllWithSoftmaxGradDirect) else None


def _text(option: object) -> str:
    if isinstance(option, Mapping):
        return ", ".join(f"{name}={value}" for name, value in option.items())
    if isinstance(option, Collection) and not isinstance(option, str):
        return ", ".join(map(str, option))
    if isinstance(option, float):
        return f"{option:g}"
    return str(option) if option is None or isinstance(option, str | int) else type(option).__name__

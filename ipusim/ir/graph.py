"""Ops, values, nodes and graphs, which are defined in terms of one another.

A node applies an op to values, a graph holds nodes, and an op may hold graphs as its regions.
Every edit keeps the use lists current.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from ipusim.dtypes import Array, DType, Shape
from ipusim.errors import Error, listed, unknown
from ipusim.ir.data import Data
from ipusim.ir.kinds import PREFIXES, Kind, Role, Stored
from ipusim.ir.settings import MAIN, Settings
from ipusim.ir.text import attribute, changed_fields
from ipusim.ir.types import Type
from ipusim.origin import Origin, Place
from ipusim.sharding import Sharding

FactsT = TypeVar("FactsT")
_LARGEST_SHOWN = 8  # elements of a constant


class Op:
    """What a node computes. Subclasses are decorated with `@op`, and their fields are the attributes."""

    is_view: ClassVar[bool] = False
    """Its output is the same storage as its inputs, seen differently."""
    updates: ClassVar[int | None] = None
    """The input that it always writes, and that its first output is."""
    reusable: ClassVar[int | None] = None
    """The input that its routine can write its first output over, if nothing else needs that input."""
    needs_float: ClassVar[bool] = False
    """Half would spoil it, so it computes in float whatever the model's precision."""

    infer: Callable[..., Type | Sequence[Type]]
    """The output types, from one `Type` for each input. Raises `ShapeError`."""
    reference: Callable[..., Array | Sequence[Array]]
    """The outputs in plain NumPy. Constants fold through it, and tests hold the lowering to it."""
    grad: Callable[..., Sequence[Value | None]]
    """`grad(b, node, *dys)`: the gradient of each input from those of the outputs, built of ordinary ops.

    None means zero, both ways; at least one `dy` is given. A gradient may keep the axes along which its input
    was broadcast, and autodiff sums them. What no trained weight needs is pruned.
    """

    @property
    def type(self) -> str:
        return type(self).__name__

    def regions(self) -> tuple[Graph, ...]:
        """The graphs among its attributes. Each is closed: it reads only its own inputs and constants."""
        return tuple([x for x in vars(self).values() if isinstance(x, Graph)])

    def may_overwrite_parameter(self, index: int) -> bool:
        """Whether this input of its regions is a copy that is made afresh for each run of a region."""
        return False

    def input_ipu(self, index: int) -> int | None:
        """For an op that spans IPUs. None stands for the node's own."""
        return None

    def output_ipu(self, index: int) -> int | None:
        return None

    def output_types(self, inputs: Sequence[Type]) -> list[Type]:
        types = self.infer(*inputs)
        return [types] if isinstance(types, Type) else list(types)

    def output_arrays(self, inputs: Sequence[Array]) -> list[Array]:
        arrays = self.reference(*inputs)
        return [np.asarray(y) for y in (arrays if isinstance(arrays, Sequence) else [arrays])]


class Tag(NamedTuple):
    """What a value that the compiler adds is for, and whose it is. It stands wherever a name can.

    `Tag(Kind.GRADIENT, w)` is named Gradient___w, and `Tag(Kind.STATE, w, "Accl1___")` Accl1___w.
    """

    kind: Kind
    of: Value | None = None
    prefix: str = ""  # in place of the kind's own
    suffix: str = ""

    @property
    def name(self) -> str:
        return (self.prefix or PREFIXES.get(self.kind, "")) + (self.of.name if self.of else "") + self.suffix


@dataclass(eq=False, slots=True)
class Value:
    name: str
    type: Type
    role: Role
    producer: Node | None = None
    data: Data | None = None  # of a constant, or the initial contents of a variable
    consumers: dict[Node, None] = field(default_factory=dict)  # an ordered set
    tag: Tag | None = None  # set by `Graph.add_value` and `Graph.rename`
    initializer: bool = False  # a constant that the model stores under this name, and so may be a weight
    stored_as: Stored = Stored.PARAMETER  # of an initialiser
    is_trained: bool = False
    is_state: bool = False  # a variable that the model itself hands from one micro-batch to the next
    file_dtype: DType | None = None  # of a weight or a buffer that is a variable: its dtype in the model
    # Of an input that the host works out from those that the user feeds, which may include its own.
    host_formula: Callable[[Mapping[str, Array]], Array] | None = None
    mapped_like: Value | None = None  # of optimiser state: its weight
    is_remote: bool = False  # a variable in streaming memory
    whole_shape: Shape | None = None  # of a variable that is one replica's shard; its data is the whole
    sharding: Sharding | None = None  # of a stored value that is one shard's part; its data is the whole

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def host_shape(self) -> Shape:
        """The shape that the host sees. Shards or replicas may each hold only a part of it."""
        return self.sharding.whole if self.sharding else self.whole_shape or self.shape

    @property
    def kind(self) -> Kind:
        return self.tag.kind if self.tag else Kind.PLAIN

    @property
    def of(self) -> Value | None:
        """The value whose gradient, state or stash this is."""
        return self.tag.of if self.tag else None

    def known(self) -> Array | None:
        """The contents, if this is a constant that the compiler may look at, and that all shards share."""
        return self.data.peek() if self.role is Role.CONSTANT and self.data and not self.sharding else None

    def scalar(self) -> float | None:
        """The number, if this is a known constant of one element."""
        array = self.known() if self.type.size == 1 else None
        return None if array is None else array.item()

    @property
    def ipu(self) -> int | None:
        """Where its producer leaves it, or else where its first reader wants it."""
        if self.producer:
            return self.producer.output_ipu(self.producer.outputs.index(self))
        reader = next(iter(self.consumers), None)
        return reader.input_ipu(reader.inputs.index(self)) if reader else None

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"


@dataclass(frozen=True, eq=False)
class Span:
    """Consecutive nodes that run as one call. The spans of one function have the same structure."""

    function: str
    nodes: tuple[Node, ...]


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: list[Value]
    outputs: list[Value]
    origin: Origin
    settings: Settings
    id: int  # in order of creation
    position: int  # in the model's own order; a replacement takes over that of the node it replaces
    overwrites: int | None = None  # the input whose storage the first output takes
    after: dict[Node, None] = field(default_factory=dict)  # ordering constraints, beyond the data flow
    before: dict[Node, None] = field(default_factory=dict)
    spans: tuple[Span, ...] = ()  # the calls that it is part of, outermost first; set by the pass Outline

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def type(self) -> str:
        """That of its op, or of the in-place variant that it has become."""
        chosen = self.overwrites is not None and self.op.updates is None and self.op.reusable is None
        return self.variant(self.overwrites or 0) if chosen else self.op.type

    def variant(self, index: int) -> str:
        """What the node is called if it overwrites this input, such as AddRhsInplace or ReluInplace."""
        binary = len(self.inputs) == 2 and self.inputs[0].dtype == self.inputs[1].dtype
        operand = ("Lhs", "Rhs")[index] if binary else f"Arg{index}" if index else ""
        return f"{self.op.type}{operand}Inplace"

    def input_ipu(self, index: int) -> int | None:
        own = self.op.input_ipu(index)
        return self.settings.ipu if own is None else own

    def output_ipu(self, index: int) -> int | None:
        own = self.op.output_ipu(index)
        return self.settings.ipu if own is None else own

    def predecessors(self) -> dict[Node, None]:
        found: dict[Node, None] = {}
        for x in self.inputs:
            if x.producer:
                found[x.producer] = None
        return found | self.after if self.after else found

    def successors(self) -> dict[Node, None]:
        found: dict[Node, None] = {}
        for y in self.outputs:
            found |= y.consumers
        return found | self.before if self.before else found

    def __repr__(self) -> str:
        return f"{self.op.type} {self.name!r}"


class Graph:
    """A directed acyclic graph of nodes. `outputs` are named apart from the values that supply them."""

    def __init__(self, name: str = "main") -> None:
        self.name = name
        self.values: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}
        self.programs: tuple[str, ...] = (MAIN,)  # they run at separate times, and share only stored values
        self.places: dict[str, Place] = {}  # by a name in its origins' `sources`, or that of a weight
        self.kept_in_float: dict[str, str] = {}  # why, by the name of the node, in a graph that is half
        self.loss_name: str | None = None  # that of the output which training minimises
        self.saved: dict[str, Value] = {}  # the optimiser state that a checkpoint brought, by its name there
        self.updates_are_ordered = False  # from then on, passes must keep each update behind its readers
        self._nodes: dict[Node, None] = {}
        self._region_nodes: dict[Node, None] = {}  # those whose op has regions
        self._sorted: list[Node] | None = None  # by position, until the next edit
        self._tagged: dict[Tag, Value] = {}
        self._inferred: dict[Hashable, list[Type]] = {}
        self._facts: dict[type, Any] = {}
        self.next_id = 0
        self._repeats: dict[str, int] = {}
        self._temporaries = 0

    def __iter__(self) -> Iterator[Node]:
        """The nodes that exist now, in order of creation or as last arranged, less any erased meanwhile."""
        return filter(self._nodes.__contains__, list(self._nodes))

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def __len__(self) -> int:
        return len(self._nodes)

    def __str__(self) -> str:
        """The IR as text, in execution order. Equal graphs print alike."""
        return "\n".join(line for each in (self, *self.subgraphs()) for line in _lines(each))

    def __repr__(self) -> str:
        return self.name

    @property
    def inputs(self) -> list[Value]:
        return self.with_role(Role.INPUT)

    @property
    def loss(self) -> Value | None:
        return None if self.loss_name is None else self.outputs.get(self.loss_name)

    def facts(self, kind: type[FactsT]) -> FactsT:
        """What some passes leave for later ones. The class is the key, and `kind()` is the first state."""
        if kind not in self._facts:
            self._facts[kind] = kind()
        found: FactsT = self._facts[kind]
        return found

    def subgraphs(self) -> list[Graph]:
        """The regions of its nodes, at any depth, each once and before the graphs that hold it."""
        regions = {region: None for node in self._region_nodes for region in node.op.regions()}
        return list({each: None for region in regions for each in (*region.subgraphs(), region)})

    def all_nodes(self) -> list[Node]:
        """Those of its subgraphs, and then its own."""
        return [node for each in (*self.subgraphs(), self) for node in each._nodes]

    def holders(self) -> dict[Graph, list[Node]]:
        """For each of its subgraphs, the nodes that have it as a region."""
        found: dict[Graph, list[Node]] = {}
        for each in (*self.subgraphs(), self):
            for node in each._region_nodes:
                for region in node.op.regions():
                    found.setdefault(region, []).append(node)
        return found

    def with_kind(self, *kinds: Kind) -> list[Value]:
        return [value for value in self.values.values() if value.kind in kinds]

    def tagged(self, tag: Tag) -> Value | None:
        """The value that last got this tag, if it is still here and still has it."""
        value = self._tagged.get(tag)
        return value if value and value.tag == tag and self.values.get(value.name) is value else None

    def with_role(self, role: Role) -> list[Value]:
        return [value for value in self.values.values() if value.role is role]

    def value(self, name: str) -> Value:
        if name not in self.values:
            raise unknown("tensor", name, self.values)
        return self.values[name]

    def program_of(self, x: Value) -> str:
        """The program that makes x, or else first reads it. If no node touches x, the first program."""
        node = x.producer or next(iter(x.consumers), None)
        return node.settings.program if node else self.programs[0]

    def is_output(self, value: Value) -> bool:
        return value in self.outputs.values()

    def returned(self, anchored: Iterable[str]) -> set[Value]:
        """Its outputs, and those of the `anchored` names that it has values for."""
        return {*self.outputs.values(), *(self.values[name] for name in anchored if name in self.values)}

    def add_value(self, name: str | Tag, type: Type, role: Role, data: Data | None = None) -> Value:
        """A name that is taken gets a suffix. A stored constant is an initialiser until it is renamed."""
        initializer = role is Role.CONSTANT and data is not None and data.stored
        value = Value("", type, role, data=data, initializer=initializer)
        self._enter(value, name)
        return value

    def temporary_name(self, like: Value) -> str:
        self._temporaries += 1
        return f"{like.name}__t{self._temporaries - 1}"

    def rename(self, value: Value, name: str | Tag) -> None:
        """A string changes only the label, and the value keeps its tag."""
        del self.values[value.name]
        value.initializer = False
        self._enter(value, name)

    def inferred(self, op: Op, inputs: Sequence[Value]) -> Sequence[Type]:
        """The types of the op's outputs. Layers repeat, so answers are kept, unless a region has a say."""
        key = op, *[(x.type.dtype, x.type.shape) for x in inputs]
        if (types := self._inferred.get(key)) is None:
            types = op.output_types([x.type for x in inputs])
            if not op.regions():
                self._inferred[key] = types
        return types

    def add_node(
        self,
        op: Op,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        origin: Origin,
        settings: Settings,
        position: int | None = None,
    ) -> Node:
        """Connect a node to existing values. `Builder` also infers and creates the outputs."""
        place = self.next_id if position is None else position
        node = Node(op, list(inputs), list(outputs), origin, settings, self.next_id, place, op.updates)
        self.next_id += 1
        self._nodes[node] = self._sorted = None
        if op.regions():
            self._region_nodes[node] = None
        for x in inputs:
            x.consumers[node] = None
        for y in outputs:
            y.producer = node
        return node

    def set_input(self, node: Node, index: int, value: Value) -> None:
        old, node.inputs[index] = node.inputs[index], value
        value.consumers[node] = self._sorted = None
        if old not in node.inputs:
            del old.consumers[node]

    def redirect(self, readers: Iterable[Node], old: Value, new: Value) -> None:
        """Have these nodes read `new` wherever they read `old`."""
        for node in readers:
            for index, x in enumerate(node.inputs):
                if x is old:
                    self.set_input(node, index, new)

    def replace(self, old: Value, new: Value) -> None:
        """Point every use of `old` at `new`, except that of the node which makes `new` from it."""
        self.redirect([node for node in old.consumers if node is not new.producer], old, new)
        self.outputs.update({name: new for name, y in self.outputs.items() if y is old})

    def erase(self, node: Node) -> None:
        """Remove a node with its constraints, and those of its outputs that no other node has taken over."""
        del self._nodes[node]
        self._region_nodes.pop(node, None)
        for x in node.inputs:
            x.consumers.pop(node, None)
        for y in node.outputs:
            if y.producer is node:
                del self.values[y.name]
        self._drop_constraints(node)

    def constrain(self, first: Node, second: Node) -> None:
        if first is not second:
            first.before[second] = second.after[first] = self._sorted = None

    def move_constraints(self, old: Node, new: Node) -> None:
        for earlier in old.after:
            self.constrain(earlier, new)
        for later in old.before:
            self.constrain(new, later)
        self._drop_constraints(old)

    def sorted(self, key: Callable[[Node], Any] | None = None) -> list[Node]:
        """A topological order. Of the nodes that are ready, the one with the least key is next.

        The default key is the position.
        """
        if key:
            return _topological(sorted(self._nodes, key=lambda node: (key(node), node.id)))
        if self._sorted is None:
            self._sorted = _topological(sorted(self._nodes, key=attrgetter("position", "id")))
        return list(self._sorted)

    def arrange(self, order: Sequence[Node]) -> None:
        """Make `order`, a topological one, the order of iteration and of later ties."""
        nodes, self._sorted = dict.fromkeys(order), None
        self._nodes.clear()  # and not replaced, since an iterator may hold it
        self._nodes |= nodes
        for position, node in enumerate(order):
            node.position = position

    def _drop_constraints(self, node: Node) -> None:
        self._sorted = None
        for earlier in node.after:
            del earlier.before[node]
        for later in node.before:
            del later.after[node]
        node.after.clear()
        node.before.clear()

    def _enter(self, value: Value, name: str | Tag) -> None:
        if isinstance(name, Tag):
            value.tag, self._tagged[name] = name, value
            name = name.name
            if value.role is Role.VARIABLE and name in self.values:
                self._vacate(name, value.kind)
        value.name = self._unused(name)
        self.values[value.name] = value

    def _vacate(self, name: str, kind: Kind) -> None:
        """The host and checkpoints know a variable by its name, so it must have just that one."""
        holder = self.values[name]
        if holder.role in (Role.INPUT, Role.VARIABLE) or holder.initializer:
            raise Error(f"training needs the name {name!r} for its {kind.value}; rename the model's tensor")
        self.rename(holder, self._unused(name))

    def _unused(self, name: str) -> str:
        candidate = name
        while candidate in self.values:
            self._repeats[name] = self._repeats.get(name, 0) + 1
            candidate = f"{name}/{self._repeats[name]}"
        return candidate


def _topological(preferred: list[Node]) -> list[Node]:
    """Follow an order that is nearly one already. A node that is not ready waits for one that it lacks."""
    order: dict[Node, None] = {}
    waiting: dict[Node, list[tuple[int, Node]]] = {}
    woken: list[tuple[int, Node]] = []  # a heap
    for entry in enumerate(preferred):
        while True:
            node = entry[1]
            if lacking := _lacking(node, order):
                waiting.setdefault(lacking, []).append(entry)
            else:
                order[node] = None
                for each in waiting.pop(node, ()):
                    heapq.heappush(woken, each)
            if not woken:
                break
            entry = heapq.heappop(woken)
    if waiting:
        blocked = (node.name for node in preferred if node not in order)
        raise Error(f"the graph has a cycle, which blocks {listed(blocked)}")
    return list(order)


def _lacking(node: Node, done: Container[Node]) -> Node | None:
    """A predecessor that is not done. The last ones tend to be done last."""
    for earlier in reversed(node.after):
        if earlier not in done:
            return earlier
    for x in reversed(node.inputs):
        if x.producer and x.producer not in done:
            return x.producer
    return None


def _lines(graph: Graph) -> list[str]:
    lines = [f"graph {graph.name}({', '.join(map(repr, graph.inputs))}):"]
    stored = (value for value in graph.values.values() if value.role in (Role.VARIABLE, Role.CONSTANT))
    lines += [f"  {value} = {value.role.value}{_contents(value)}" for value in stored if not _inline(value)]
    lines += [f"  {_line(node)}" for node in graph.sorted()]
    outputs = (_use(y) if y.name == name else f"{_use(y)} as {name}" for name, y in graph.outputs.items())
    lines.append(f"  return {', '.join(outputs)}".rstrip())
    return lines


def _line(node: Node) -> str:
    arguments = [*map(_use, node.inputs), *changed_fields(node.op)]
    notes = changed_fields(node.settings)
    if node.overwrites is not None and node.op.updates is None:
        notes.append(f"overwrites={_use(node.inputs[node.overwrites])}")
    if node.after:
        notes.append(f"after={attribute(tuple(earlier.name for earlier in node.after))}")
    if node.spans:
        notes.append(f"call={'/'.join(span.function for span in node.spans)}")
    if node.name != node.op.type:
        notes.insert(0, node.name)
    comment = f"  # {' '.join(notes)}" if notes else ""
    return f"{', '.join(map(repr, node.outputs))} = {node.type}({', '.join(arguments)}){comment}"


def _inline(value: Value) -> bool:
    return not value.shape and value.scalar() is not None


def _use(value: Value) -> str:
    return attribute(value.scalar()) if _inline(value) else f"%{value.name}"


def _contents(value: Value) -> str:
    array = value.known() if value.type.size <= _LARGEST_SHOWN else None
    return "" if array is None else attribute(array.ravel().tolist())

"""Values, nodes and the graph. Every edit keeps the use lists current."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ipusim.dtypes import Array, DType, Shape
from ipusim.errors import Error, listed, unknown
from ipusim.ir.data import Data
from ipusim.ir.op import Op, Type
from ipusim.origin import Origin


class Role(Enum):
    INPUT = "input"  # streamed from the host, or a subgraph's argument
    VARIABLE = "variable"  # persists between runs, and ops may update it
    CONSTANT = "constant"
    RESULT = "result"  # a node's output


class Stored(Enum):
    """What an initialiser is to its model."""

    PARAMETER = "parameter"
    BUFFER = "buffer"  # part of the model's state, but not trained
    LITERAL = "literal"


class Context(Enum):
    """The part of the program in which a node runs."""

    NORMAL = "Normal"
    ACCUMULATE_OUTER = "AccumulateOuterFragment"
    OPTIMIZER_FROM_HOST = "OptimizerFromHostFragment"


@dataclass(frozen=True, slots=True)
class Settings:
    """Where and when a node runs. A node made from another inherits these."""

    ipu: int | None = None
    stage: int | None = None
    context: Context = Context.NORMAL
    priority: float = 0.0  # of the nodes that are ready, the highest runs first
    partials: DType | None = None  # for matmuls and convolutions; None follows the compile options
    memory_proportion: float | None = None
    excluded_patterns: frozenset[str] = frozenset()
    inplace_priorities: tuple[tuple[str, float], ...] = ()  # by `Node.variant`; the others have the default
    recompute: bool | None = None  # run it again for the backward pass; False makes it a checkpoint
    backward: bool = False  # a gradient or an update; autodiff leaves it its forward node's IPU and stage


@dataclass(eq=False, slots=True)
class Value:
    name: str
    type: Type
    role: Role
    producer: Node | None = None
    data: Data | None = None  # of a constant, or the initial contents of a variable
    consumers: dict[Node, None] = field(default_factory=dict)  # an ordered set
    initializer: bool = False  # a constant that the model stores under this name, and so may be a weight
    stored_as: Stored = Stored.PARAMETER  # of an initialiser
    is_trained: bool = False
    # Of an input that the host works out from those that the user feeds, which may include its own.
    host_formula: Callable[[Mapping[str, Array]], Array] | None = None
    mapped_like: Value | None = None  # of optimiser state: its weight
    is_remote: bool = False  # a variable in streaming memory
    whole_shape: Shape | None = None  # of a variable that is one replica's shard; its data is the whole

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def known(self) -> Array | None:
        """The contents, if this is a constant that the compiler may look at."""
        return self.data.peek() if self.role is Role.CONSTANT and self.data else None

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

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def type(self) -> str:
        """That of its op, or of the in-place variant that it has become."""
        chosen = self.overwrites is not None and self.op.updates is None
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
        return {**{x.producer: None for x in self.inputs if x.producer}, **self.after}

    def successors(self) -> dict[Node, None]:
        return {**{node: None for y in self.outputs for node in y.consumers}, **self.before}

    def __repr__(self) -> str:
        return f"{self.op.type} {self.name!r}"


class Graph:
    """A directed acyclic graph of nodes. `outputs` are named apart from the values that supply them."""

    def __init__(self, name: str = "main") -> None:
        self.name = name
        self.values: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}
        self.kept_in_float: dict[str, str] = {}  # why, by the name of the node, in a graph that is half
        self._nodes: dict[Node, None] = {}
        self.next_id = 0
        self._repeats: dict[str, int] = {}
        self._temporaries = 0

    def __iter__(self) -> Iterator[Node]:
        """The nodes that exist now, in order of creation or as last arranged, less any erased meanwhile."""
        return (node for node in list(self._nodes) if node in self._nodes)

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def __len__(self) -> int:
        return len(self._nodes)

    def __str__(self) -> str:
        from ipusim.ir.printer import print_graph

        return print_graph(self)

    @property
    def inputs(self) -> list[Value]:
        return self.with_role(Role.INPUT)

    def subgraphs(self) -> list[Graph]:
        """Those that its nodes call, at any depth, each once and before its callers."""
        called = {x: None for node in self for x in vars(node.op).values() if isinstance(x, Graph)}
        return list({each: None for graph in called for each in (*graph.subgraphs(), graph)})

    def with_role(self, role: Role) -> list[Value]:
        return [value for value in self.values.values() if value.role is role]

    def value(self, name: str) -> Value:
        if name not in self.values:
            raise unknown("tensor", name, self.values)
        return self.values[name]

    def is_output(self, value: Value) -> bool:
        return value in self.outputs.values()

    def add_value(self, name: str, type: Type, role: Role, data: Data | None = None) -> Value:
        """A name that is taken gets a suffix. A stored constant is an initialiser until it is renamed."""
        initializer = role is Role.CONSTANT and data is not None and data.stored
        value = Value(self._unused(name), type, role, data=data, initializer=initializer)
        self.values[value.name] = value
        return value

    def temporary_name(self, like: Value) -> str:
        self._temporaries += 1
        return f"{like.name}__t{self._temporaries - 1}"

    def rename(self, value: Value, name: str) -> None:
        del self.values[value.name]
        value.name, value.initializer = self._unused(name), False
        self.values[value.name] = value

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
        self._nodes[node] = None
        for x in inputs:
            x.consumers[node] = None
        for y in outputs:
            y.producer = node
        return node

    def set_input(self, node: Node, index: int, value: Value) -> None:
        old, node.inputs[index] = node.inputs[index], value
        value.consumers[node] = None
        if old not in node.inputs:
            del old.consumers[node]

    def replace(self, old: Value, new: Value) -> None:
        """Point every use of `old` at `new`, except that of the node which makes `new` from it."""
        for node in list(old.consumers):
            for index, x in enumerate(node.inputs):
                if x is old and node is not new.producer:
                    self.set_input(node, index, new)
        self.outputs.update({name: new for name, y in self.outputs.items() if y is old})

    def erase(self, node: Node) -> None:
        """Remove a node with its constraints, and those of its outputs that no other node has taken over."""
        del self._nodes[node]
        for x in node.inputs:
            x.consumers.pop(node, None)
        for y in node.outputs:
            if y.producer is node:
                del self.values[y.name]
        self._drop_constraints(node)

    def constrain(self, first: Node, second: Node) -> None:
        if first is not second:
            first.before[second] = second.after[first] = None

    def move_constraints(self, old: Node, new: Node) -> None:
        for earlier in old.after:
            self.constrain(earlier, new)
        for later in old.before:
            self.constrain(new, later)
        self._drop_constraints(old)

    def sorted(self, key: Callable[[Node], Any] = lambda node: node.position) -> list[Node]:
        """A topological order. Of the nodes that are ready, the one with the least key comes next."""
        waiting = {node: len(node.predecessors()) for node in self._nodes}
        ready = [(key(node), node.id, node) for node, count in waiting.items() if not count]
        heapq.heapify(ready)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[2])
            for node in order[-1].successors():
                waiting[node] -= 1
                if not waiting[node]:
                    heapq.heappush(ready, (key(node), node.id, node))
        if len(order) < len(waiting):
            raise Error(
                f"the graph has a cycle, which blocks {listed(n.name for n in waiting if waiting[n])}"
            )
        return order

    def arrange(self, order: Sequence[Node]) -> None:
        """Make `order`, a topological one, the order of iteration and of later ties."""
        self._nodes = dict.fromkeys(order)
        for position, node in enumerate(order):
            node.position = position

    def _drop_constraints(self, node: Node) -> None:
        for earlier in node.after:
            del earlier.before[node]
        for later in node.before:
            del later.after[node]
        node.after.clear()
        node.before.clear()

    def _unused(self, name: str) -> str:
        candidate = name
        while candidate in self.values:
            self._repeats[name] = self._repeats.get(name, 0) + 1
            candidate = f"{name}/{self._repeats[name]}"
        return candidate

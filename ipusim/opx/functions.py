"""The two sides of a call: what it is given, and the stand-ins from which its function is lowered."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from ipusim import ops, tile
from ipusim.dtypes import Shape
from ipusim.ir import Graph, Node, Role, Span, Value
from ipusim.ops.remote import RemoteLoad
from ipusim.origin import Origin
from ipusim.tile import Layout, Tensor
from ipusim.tile.frame import instance
from ipusim.tile.graph import NO_ORIGIN
from ipusim.tile.labels import blank
from ipusim.tile.mapping import shifted
from ipusim.tile.tensor import Concatenation, Fill, Variable


@dataclass(frozen=True)
class Lowered:
    """A function, for arguments of one form."""

    function: tile.Function
    parameters: list[Variable]
    given: list[Layout]  # those of the parameters, before it mapped what was unmapped
    results: list[Tensor | None]  # None for one that stays inside an inner call
    origins: list[Origin]
    sharded: dict[Variable, Shape]

    def suits(self, layouts: Sequence[Layout]) -> bool:
        """Each argument must be laid out as the first call's was, before that call or after it."""
        cases = zip(layouts, self.given, self.parameters, strict=True)
        return all(layout is given or layout is parameter.layout for layout, given, parameter in cases)


class CallSite:
    """A span or a subgraph, with the tensors that it reads."""

    def __init__(
        self,
        callee: Span | Graph,
        tensor: Callable[[Value], Tensor],
        micro_batch: Callable[[Node], Tensor],
        tiles: int,
    ) -> None:
        self.callee = callee
        self.nodes = list(callee) if isinstance(callee, Graph) else callee.nodes
        self.results = [y for node in self.nodes for y in node.outputs]
        self.operands = self._operands()
        stashes = [node for node in self.nodes if isinstance(node.op, (ops.Stash, ops.Restore))]
        self.tensors = [*map(tensor, self.operands), *map(micro_batch, stashes[:1])]
        self._numbers: dict[Variable, int] = {}
        views = tuple([self._view(x) for x in self.tensors])
        self.variables = list(self._numbers)

        self.ipu = self.nodes[0].settings.ipu or 0 if isinstance(callee, Span) else 0
        # A call that is all on one IPU is laid out on the first, so that its function serves any.
        is_helped = any(isinstance(node.op, RemoteLoad) and node.op.helpers for node in self.nodes)
        is_alone = not is_helped and all(x.home.start // tiles == self.ipu for x in self.variables)
        self._ipus_back = self.ipu * is_alone
        self.shift = self._ipus_back * tiles
        self.layouts = [shifted(x.layout, -self.shift) if self.shift else x.layout for x in self.variables]
        function = callee.function if isinstance(callee, Span) else callee
        storage = [(x.dtype, x.shape, x.constant, x.partial_axes) for x in self.variables]
        self.form: Hashable = function, self.ipu - self._ipus_back, views, *storage
        """With `layouts`, all that lowering can see of the arguments: their views, and which are one."""

    def names(self, origins: Sequence[Origin]) -> list[str]:
        """For the blanks of `stand_ins` and `parameters`."""
        return [x.name for each in (origins, self.operands, self.results, self.variables) for x in each]

    def stand_ins(self) -> tuple[list[Node], dict[Value, Value]]:
        """Copies with blanks for names and no data, so that an Opx sees nothing that is one call's alone."""
        values = enumerate(self.operands + self.results, len(self.nodes))
        twins = {x: Value(blank(number), x.type, Role.INPUT) for number, x in values}
        copies = {node: self._stand_in(node, number, twins) for number, node in enumerate(self.nodes)}
        for span in {span: None for node in self.nodes for span in node.spans if span is not self.callee}:
            inner = Span(span.function, tuple(copies[node] for node in span.nodes))
            for node in inner.nodes:
                node.spans += (inner,)
        return list(copies.values()), twins

    def parameters(self) -> dict[Variable, Variable]:
        """A new one for each of `variables`."""
        first = len(self.nodes) + len(self.operands) + len(self.results)
        return {
            x: replace(instance(x, blank(number), NO_ORIGIN, -self.shift), initial=None)
            for number, x in enumerate(self.variables, first)
        }

    def _operands(self) -> list[Value]:
        """A region brings its own weights."""
        made = set(self.results)
        read = {x: None for node in self.nodes for x in node.inputs if x not in made}
        regions = self.callee.subgraphs() if isinstance(self.callee, Graph) else ()
        return [*read, *(x for each in regions for x in each.values.values() if x.data)]

    def _view(self, tensor: Tensor) -> Hashable:
        match source := tensor.source:
            case Variable():
                return self._numbers.setdefault(source, len(self._numbers)), tensor.moves
            case Fill():
                return source.dtype, source.shape, repr(source.value)  # which tells -0.0 from 0.0
            case Concatenation():
                return tuple(map(self._view, source.parts)), source.axis, tensor.moves

    def _stand_in(self, node: Node, number: int, twins: dict[Value, Value]) -> Node:
        settings = replace(node.settings, ipu=(node.settings.ipu or 0) - self._ipus_back, stage=None)
        inputs, outputs = [twins[x] for x in node.inputs], [twins[y] for y in node.outputs]
        origin = Origin(blank(number), node.origin.type)
        twin = Node(node.op, inputs, outputs, origin, settings, number, number, node.overwrites)
        for x in inputs:
            x.consumers[twin] = None
        for y in outputs:
            y.role, y.producer = Role.RESULT, twin
        return twin

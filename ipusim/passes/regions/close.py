"""Turn each open region into a closed graph, whose parameters are all that it reads from outside.

A closed region is pure, so a random key is drawn outside it, and a loop varies the key by its trip.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ipusim import ops
from ipusim.dtypes import UINT32
from ipusim.errors import Error
from ipusim.ir import Builder, Graph, Node, Value
from ipusim.ir.walks import ancestors
from ipusim.ops.elementwise import cast_to, mapped
from ipusim.ops.scopes import End, EndIf, EndLoop, Scope, enclosing, home_of, scope_of
from ipusim.passes.regions.copying import Copier


def close_regions(graph: Graph) -> None:
    ends = [node for node in graph if isinstance(node.op, End)]
    if not ends:
        return
    for name, y in graph.outputs.items():
        if scope := home_of(y):
            raise Error(f"cannot return {name!r}: it exists only inside {scope.name!r}")
    members: dict[Scope | None, list[Node]] = defaultdict(list)
    for node in graph:
        members[scope_of(node)].append(node)
    for end in sorted(ends, key=lambda node: -len(list(enclosing(scope_of(node))))):
        assert isinstance(end.op, End)
        inside = [node for scope in end.op.scopes for node in members.pop(scope, ()) if node in graph]
        members[scope_of(end)] += _Closing(graph, end, inside).close()


class _Closing:
    def __init__(self, graph: Graph, end: Node, members: list[Node]) -> None:
        self._graph, self._end, self._members = graph, end, members
        self._b = Builder(graph, added_by=end.origin.added_by).like(end)
        self._keys = [node for node in members if isinstance(node.op, ops.RandomKey)]
        for node in sorted(members, key=lambda node: (node.position, node.id)):
            if node.settings.stage != end.settings.stage:
                raise Error(
                    f"a pipeline stage cannot end inside the loop {end.name!r}, as it would after "
                    f"{node.name!r}; split at {end.name!r} itself or after it, or turn pipeline off"
                )

    def close(self) -> list[Node]:
        """Returns the nodes that now stand in the region's place."""
        graph, end = self._graph, self._end
        assert isinstance(end.op, EndLoop | EndIf)
        if isinstance(end.op, EndLoop):
            closed, entries = self._loop(end.op)
        else:
            closed, entries = self._branches(end.op), []
        graph.move_constraints(end, closed)
        for key in self._keys:
            key.settings = replace(key.settings, scope=scope_of(end))
        for node in (end, *entries, *self._members):
            if node in graph and node not in self._keys:
                graph.erase(node)
        return [closed, *self._keys]

    def _loop(self, form: EndLoop) -> tuple[Node, list[Node]]:
        [scope], b = form.scopes, self._b
        trip, *parameters = form.split(self._end.inputs)[0]
        inside, carried = b.with_settings(scope=scope), parameters[: form.carried]
        for key in self._keys:
            self._graph.replace(key.output, mapped(inside, _key_of_trip, key.output, trip))
        results = form.split(self._end.inputs)[1]
        nexts = [cast_to(inside, y, x.dtype) for x, y in zip(carried, results, strict=False)]
        entries = [x.producer for x in (trip, *carried, *parameters[form.carried :]) if x.producer]
        [body], captured = self._bodies([scope], entries, [[*nexts, *results[form.carried :]]])
        closed: ops.Loop
        if form.is_while:
            closed = ops.While(body, len(carried), form.scanned, form.length, scope.runs)
        else:
            closed = ops.Scan(body, len(carried), form.scanned, form.length or 0, form.reverse)
        operands = (entry.inputs[0] for entry in entries[1:])
        return b.node(closed, *operands, *captured, outputs=self._end.outputs), entries

    def _branches(self, form: EndIf) -> Node:
        own, results = self._end.outputs, []
        for scope, given in zip(form.scopes, form.split(self._end.inputs), strict=True):
            inside = self._b.with_settings(scope=scope)
            results.append([cast_to(inside, x, y.dtype) for x, y in zip(given, own, strict=True)])
        (then, otherwise), captured = self._bodies(form.scopes, [], results)
        return self._b.node(ops.If(then, otherwise), self._end.inputs[0], *captured, outputs=own)

    def _bodies(
        self, scopes: Sequence[Scope], entries: list[Node], results: list[list[Value]]
    ) -> tuple[list[Graph], list[Value]]:
        """A graph for each scope, and the values that they capture. Single numbers are copied in instead."""
        parameters, keys = [entry.output for entry in entries], {key.output for key in self._keys}

        def is_outside(x: Value) -> bool:
            return x in keys or x.producer is None or scope_of(x.producer) not in scopes

        nodes = ancestors((y for each in results for y in each), is_outside)
        self._members += nodes
        read = [*(x for node in nodes for x in node.inputs), *(y for each in results for y in each)]
        captured = [x for x in dict.fromkeys(read) if is_outside(x) and x.scalar() is None]
        captured = [x for x in captured if x not in parameters]
        bodies = []
        for scope, own in zip(scopes, results, strict=True):
            b = Builder(Graph(scope.name))
            copier = Copier(b, [(x, b.input(x.name, x.type)) for x in (*parameters, *captured)])
            b.graph.outputs = {f"result{index}": y for index, y in enumerate(copier.copy(own))}
            bodies.append(b.graph)
        return bodies, captured


def _key_of_trip(key: Any, trip: Any) -> Any:
    """Scrambled before the sum, so that the trips of nested loops cannot make up for each other."""
    return (key ^ (key >> 15)) * 0x2C1B3C6D + trip.astype(UINT32)

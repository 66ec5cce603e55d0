"""A named pass, and the runner of a list of them."""

from collections import deque
from collections.abc import Callable, Collection, Sequence

from ipusim.errors import Error, unknown
from ipusim.ir import Graph, verify


class Pass:
    """`function(graph, *arguments)`, under a name."""

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        *arguments: object,
        when: bool = True,  # the options call for it
        everywhere: bool = False,  # it runs on each region too, before the graph that holds it
        optional: bool = False,  # it may be disabled; for ours, that changes the cost but not the results
        verified: bool = False,  # the graph is verified after it, even if it is after no other
    ) -> None:
        self.name, self.function, self._arguments = name, function, arguments
        self.when, self.everywhere, self.optional, self.verified = when, everywhere, optional, verified

    def run(self, graph: Graph) -> None:
        for each in (*graph.subgraphs(), graph) if self.everywhere else (graph,):
            self.function(each, *self._arguments)


class PassRunner:
    """Takes one graph through a list of passes, in one go or in several."""

    def __init__(
        self, graph: Graph, passes: Sequence[Pass], disabled: Collection[str] = (), verify_each: bool = False
    ) -> None:
        by_name = {each.name: each for each in passes}
        for name in disabled:
            if name not in by_name:
                raise unknown("pass", name, by_name)
            if not by_name[name].optional:
                optional = ", ".join(name for name, each in by_name.items() if each.optional)
                raise Error(f"the pass {name} cannot be left out; the optional ones are {optional}")
        self._graph, self._remaining = graph, deque(passes)
        self._disabled, self._verify_each = disabled, verify_each

    def run(self, last: str | None = None) -> None:
        """Stop after the next pass named `last`, if given."""
        if last is not None and last not in (names := [each.name for each in self._remaining]):
            raise unknown("pass", last, dict.fromkeys(names))
        verified = None
        while self._remaining:
            each = self._remaining.popleft()
            if each.when and each.name not in self._disabled:
                each.run(self._graph)
                # Most passes change nothing.
                if (self._verify_each or each.verified) and (current := _snapshot(self._graph)) != verified:
                    _verify_after(self._graph, each)
                    verified = current
            if each.name == last:
                return


def _snapshot(graph: Graph) -> list[object]:
    """Everything that `verify` looks at."""
    parts: list[object] = []
    for each in (*graph.subgraphs(), graph):
        parts += (each.updates_are_ordered, *each.outputs.values())
        for name, x in each.values.items():
            parts.append((name, x, x.name, x.type, x.role, x.data, x.producer, [*x.consumers]))
        for node in each:
            edges = node.inputs, node.outputs, node.after, node.before
            parts.append((node, node.op, node.settings, node.overwrites, *map(tuple, edges)))
    return parts


def _verify_after(graph: Graph, culprit: Pass) -> None:
    try:
        for each in (*graph.subgraphs(), graph):
            verify(each)
    except AssertionError as error:
        error.add_note(f"after the pass {culprit.name}")
        raise

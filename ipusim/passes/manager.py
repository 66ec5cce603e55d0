"""A named pass, and the runner of a list of them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ipusim.errors import Error, unknown
from ipusim.ir import Graph, verify


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph], object]
    optional: bool = False  # leaving it out changes the cost, but not what the model computes


def on_every_graph(*passes: Pass) -> list[Pass]:
    """The same passes, which now run on each subgraph as well."""

    def run(each: Pass, graph: Graph) -> None:
        for one in (*graph.subgraphs(), graph):
            each.run(one)

    return [replace(each, run=partial(run, each)) for each in passes]


def run_passes(
    graph: Graph,
    passes: Sequence[Pass],
    *,
    disabled: Collection[str] = (),
    last: str | None = None,
    verify_each: bool = False,
) -> None:
    """Stop after the first pass named `last`, if given."""
    by_name = {each.name: each for each in passes}
    for name in (*disabled, *filter(None, [last])):
        if name not in by_name:
            raise unknown("pass", name, by_name)
    if required := [name for name in disabled if not by_name[name].optional]:
        optional = ", ".join(name for name, each in by_name.items() if each.optional)
        raise Error(f"the pass {required[0]} cannot be left out; the optional ones are {optional}")
    verified = None
    for each in passes:
        if each.name not in disabled:
            each.run(graph)
            if verify_each and (current := _snapshot(graph)) != verified:  # most passes change nothing
                _verify_after(graph, each)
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

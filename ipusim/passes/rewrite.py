"""Patterns, and the worklist that applies them until none matches."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ipusim.ir import Builder, Graph, Node, Op, Role, Value, joint_sources
from ipusim.passes.prune import erase_dead

Rewrite: TypeAlias = Callable[[Builder, Node], Value | Sequence[Value] | None]


@dataclass(frozen=True)
class Pattern:
    name: str
    roots: tuple[type[Op], ...]
    apply: Rewrite


def pattern(*roots: type[Op], name: str | None = None) -> Callable[[Rewrite], Pattern]:
    """Declare a function that returns replacements for the outputs of a node with such an op, or None.

    What it builds inherits the node's name, placement and provenance. It need not erase anything, or look
    out for anchors: a node stays as long as one of its outputs is wanted.
    """
    return lambda function: Pattern(name or function.__name__, roots, function)


def rewrite(graph: Graph, patterns: Iterable[Pattern], added_by: str | None = None) -> bool:
    """Returns whether anything changed."""
    patterns = list(patterns)
    by_root: dict[type[Op], list[Pattern]] = {}
    builder = Builder(graph, added_by=added_by)
    worklist = deque(graph)
    changed = False
    while worklist:
        node = worklist.popleft()
        if node not in graph:
            continue
        if (kind := type(node.op)) not in by_root:
            by_root[kind] = [each for each in patterns if issubclass(kind, each.roots)]
        for candidate in by_root[kind]:
            first_new = graph.next_id
            if candidate.name in node.settings.excluded_patterns:
                continue
            if (result := candidate.apply(builder.like(node), node)) is not None:
                worklist += _substitute(graph, node, result, first_new)
                changed = True
                break
    return changed


def _substitute(graph: Graph, node: Node, result: Value | Sequence[Value], first_new: int) -> list[Node]:
    """Put `result` in the node's place, and return the nodes that deserve another look."""
    values = [result] if isinstance(result, Value) else result
    made = _made_since(values, first_new)
    for old, new in zip(node.outputs, values, strict=True):
        graph.replace(old, new)
    if made:
        graph.move_constraints(node, made[-1])
    erased = erase_dead(graph, [node])
    sources = joint_sources(reversed(erased))
    for each in made:
        each.origin = replace(each.origin, sources=sources or each.origin.sources)
    for old, new in zip(node.outputs, values, strict=True):
        if new.role is Role.RESULT and new.producer in made and old.name not in graph.values:
            graph.rename(new, old.name)
    return [*made, *(consumer for new in values for consumer in new.consumers)]


def _made_since(values: Sequence[Value], first_new: int) -> list[Node]:
    made: dict[Node, None] = {}
    stack = list(values)
    while stack:
        if (node := stack.pop().producer) and node.id >= first_new and node not in made:
            made[node] = None
            stack += node.inputs
    return sorted(made, key=lambda node: node.id)

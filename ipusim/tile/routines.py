"""The smallest functions: single steps that differ only in where their temporaries are.

They come from inside the ops, as the serial slices of a convolution and the last stage of a reduction do, so
no pass over the graph can see them.
"""

from collections.abc import Hashable, Iterator

from ipusim.tile.graph import Graph
from ipusim.tile.program import Call, CopyPrefetched, Execute, Function, Program, accesses, leaves
from ipusim.tile.work import structure_of

_Shared = Execute | CopyPrefetched


def share_routines(graph: Graph) -> None:
    """For a finished graph. A step that touches a weight would have to copy it, so it keeps its own code."""
    alike: dict[Hashable, list[_Shared]] = {}
    for step in _steps(graph):
        if not any(variable.initial for x, _ in accesses(step) for variable in x.variables()):
            alike.setdefault(_structure(step), []).append(step)
    for number, steps in enumerate(each for each in alike.values() if len(each) > 1):
        routine = Function(f"routine_{number}", steps[0])
        for step in steps:
            step.routine = routine


def _structure(step: _Shared) -> Hashable:
    if isinstance(step, Execute):
        return structure_of(step)
    return tuple((x.dtype, x.layout, y.layout) for x, y in step.pairs)


def _steps(graph: Graph) -> Iterator[_Shared]:
    bodies: list[Program] = list(graph.programs.values())
    seen: set[_Shared | Function] = set()
    for body in bodies:  # they grow in number as calls are found
        for each in leaves(body):
            if isinstance(each, _Shared) and each not in seen:
                seen.add(each)
                yield each
            elif isinstance(each, Call) and each.function not in seen:
                seen.add(each.function)
                bodies.append(each.function.body)

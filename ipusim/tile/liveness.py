"""When each variable must keep its value.

Steps are numbered in program order, with each loop body once, and each function at its first call. A variable
is live from its first write to its last use, or always if a run can read what it has not written.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ipusim.dtypes import Ints
from ipusim.errors import Error
from ipusim.origin import Origin
from ipusim.tile import mapping
from ipusim.tile.compute import Access
from ipusim.tile.graph import NO_ORIGIN, Graph
from ipusim.tile.layout import Layout
from ipusim.tile.program import Call, Function, If, Program, Repeat, Sequence, Step, Test, While, accesses
from ipusim.tile.tensor import Tensor, Variable


@dataclass(frozen=True)
class Liveness:
    steps: list[tuple[Step | Test | Call, Origin]]
    always: list[Variable]
    temporaries: list[Variable]
    first: Ints
    last: Ints
    """Temporary i is live from step `first[i]` to step `last[i]`, both included."""

    @cached_property
    def persistent(self) -> frozenset[Variable]:
        return frozenset(self.always)


def analyse(graph: Graph) -> Liveness:
    walk = _Walk()
    for program in graph.programs.values():
        walk.written = {}
        walk.visit(program, NO_ORIGIN)
    if foreign := walk.first.keys() - set(graph.variables):
        raise Error(f"the program uses {min(v.name for v in foreign)!r}, which belongs to another graph")
    always = [v for v in graph.variables if v.initial or v in walk.inherited]
    temporaries = [v for v in graph.variables if v in walk.first and not (v.initial or v in walk.inherited)]
    first, last = (np.array([times[v] for v in temporaries], np.int64) for times in (walk.first, walk.last))

    # A later call uses whatever its function shares with the world outside.
    touched_first, touched_last = first.copy(), last.copy()
    number = {variable: index for index, variable in enumerate(temporaries)}
    shared = {}
    for function, body in walk.bodies.items():
        used = np.array([number[v] for v in body.variables if v in number], np.int64)
        shared[function] = used[(touched_first[used] < body.start) | (touched_last[used] >= body.stop)]
    for time, functions in walk.later_calls:
        for function in functions:
            last[shared[function]] = np.maximum(last[shared[function]], time)
    # What enters a loop must last through all of it.
    for start, stop in walk.loops:
        last[(first < start) & (start <= last) & (last < stop)] = stop - 1
    # A function's temporaries have one address, so they must avoid whatever is live at any of its calls.
    born = first.copy()
    for time, functions in walk.later_calls:
        live = (born <= time) & (time <= last)
        first[live] = np.minimum(first[live], min(walk.bodies[function].start for function in functions))
    return Liveness(walk.steps, always, temporaries, first, last)


@dataclass
class _Body:
    start: int
    stop: int = 0
    variables: dict[Variable, None] = field(default_factory=dict)
    callees: dict[Function, None] = field(default_factory=dict)  # those numbered before this body
    uses: list[tuple[Tensor, Access]] = field(default_factory=list)


class _Walk:
    def __init__(self) -> None:
        self.steps: list[tuple[Step | Test | Call, Origin]] = []
        self.first: dict[Variable, int] = {}
        self.last: dict[Variable, int] = {}
        self.inherited: set[Variable] = set()
        self.written: MutableMapping[Variable, Layout | None] = {}
        """Mapped where the variable is certain to have been written; None if all of it is."""
        self.loops: list[tuple[int, int]] = []
        self.bodies: dict[Function, _Body] = {}
        self.later_calls: list[tuple[int, list[Function]]] = []
        self._open: list[_Body] = []

    def visit(self, program: Program, origin: Origin) -> None:
        match program:
            case Sequence(programs):
                for each in programs:
                    self.visit(each, program.origin or origin)
            case Repeat(count, body):
                if count:
                    start = len(self.steps)
                    self.visit(body, origin)
                    self.loops += [(start, len(self.steps))] * (count > 1)
            case If(then=then, otherwise=otherwise):
                self._step(program, origin)
                one, other = self._branch(then, origin), self._branch(otherwise, origin)
                self.written.update({v: None for v in one if one[v] is None and other.get(v, v) is None})
            case While(body=body):
                start = len(self.steps)
                self._step(program, origin)
                self._branch(body, origin)  # it may not run at all
                self.loops.append((start, len(self.steps)))
            case Call(function):
                self._call(program, function, origin)
            case _:
                self._step(program, origin)

    def _branch(self, program: Program, origin: Origin) -> dict[Variable, Layout | None]:
        outer = self.written
        inner: dict[Variable, Layout | None] = {}
        self.written = ChainMap(inner, outer)
        self.visit(program, origin)
        self.written = outer
        return inner

    def _call(self, call: Call, function: Function, origin: Origin) -> None:
        if function not in self.bodies:
            self._open.append(body := _Body(len(self.steps)))
            self.bodies[function] = body
            self.visit(function.body, origin)
            self._open.pop().stop = len(self.steps)
            return
        body = self.bodies[function]
        functions = [function, *body.callees]
        self.later_calls.append((len(self.steps), functions))
        self.steps.append((call, origin))
        for outer in self._open:
            outer.callees |= {each: None for each in functions if self.bodies[each].start < outer.start}
        # The first call may have been in a branch or another program, whose writes do not reach this one.
        variables = (v for each in functions for v in self.bodies[each].variables)
        if not all(self._defined(variable) for variable in variables):
            for each in functions:
                for tensor, access in self.bodies[each].uses:
                    if Access.INPUT in access:
                        self._read(tensor)

    def _step(self, step: Step | Test, origin: Origin) -> None:
        time, uses = len(self.steps), accesses(step)
        self.steps.append((step, origin))
        for tensor, access in uses:
            if Access.INPUT in access:
                self._read(tensor)
        for tensor, access in uses:
            if Access.OUTPUT in access:
                self._write(tensor)
            for variable in tensor.variables():
                self.first.setdefault(variable, time)
                self.last[variable] = time
                for body in self._open:
                    body.variables[variable] = None
        for body in self._open:
            body.uses += uses

    def _defined(self, variable: Variable) -> bool:
        return (
            bool(variable.initial)
            or variable in self.inherited
            or self.written.get(variable, variable) is None
        )

    def _read(self, tensor: Tensor) -> None:
        if not all(map(self._defined, tensor.variables())):
            for variable, read in tensor.unwind(Layout.uniform(tensor.shape, 0)):
                if not self._defined(variable):
                    written = self.written.get(variable) or mapping.unmapped(variable.shape)
                    if mapping.filled_in(written, read).elements.total() > written.elements.total():
                        self.inherited.add(variable)

    def _write(self, tensor: Tensor) -> None:
        if isinstance(tensor.source, Variable) and not tensor.is_sliced:
            self.written[tensor.source] = None
            return
        for variable, part in tensor.unwind(Layout.uniform(tensor.shape, 0)):
            if not self._defined(variable):
                union = mapping.filled_in(
                    self.written.get(variable) or mapping.unmapped(variable.shape), part
                )
                self.written[variable] = None if union.is_complete else union

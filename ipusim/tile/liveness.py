"""When each variable must keep its value.

Steps are numbered in program order, with each loop body once. A function with variables of its own is
numbered at each of its calls, and any other at its first. A variable is live from its first write to its last
use, or always if a run can read what it has not written.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Ints
from ipusim.errors import Error
from ipusim.origin import Origin
from ipusim.tile import mapping
from ipusim.tile.compute import Access
from ipusim.tile.frame import Frame
from ipusim.tile.graph import NO_ORIGIN, Graph
from ipusim.tile.layout import Layout
from ipusim.tile.program import Call, Function, If, Program, Repeat, Sequence, Step, Test, While, accesses
from ipusim.tile.tensor import Tensor, Variable


class Moment(NamedTuple):
    code: Step | Test | Call
    frame: Frame
    origin: Origin


@dataclass(frozen=True)
class Liveness:
    steps: list[Moment]
    calls: list[tuple[Call, Frame]]
    """Those of functions with variables, each with the frame of its caller."""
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
        walk.written, walk.called = {}, set()
        walk.visit(program, graph.frame, NO_ORIGIN)
    frames = dict.fromkeys(caller.enter(call) for call, caller in walk.calls)
    variables = [*graph.variables, *(x for frame in frames for x in frame.locals)]
    if foreign := walk.first.keys() - set(variables):
        raise Error(f"the program uses {min(v.name for v in foreign)!r}, which belongs to another graph")
    always = [v for v in variables if v.initial or v in walk.inherited]
    temporaries = [v for v in variables if v in walk.first and not (v.initial or v in walk.inherited)]
    first, last = (np.array([times[v] for v in temporaries], np.int64) for times in (walk.first, walk.last))

    # A later call uses whatever its function shares with the world outside.
    touched_first, touched_last = first.copy(), last.copy()
    number = {variable: index for index, variable in enumerate(temporaries)}
    shared = {}
    for function, body in walk.bodies.items():
        used = np.array([number[v] for v in walk.variables_of(body) if v in number], np.int64)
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
    return Liveness(walk.steps, walk.calls, always, temporaries, first, last)


class _Uses(NamedTuple):
    """What a step touches, whichever call runs it. Each part is mapped where it is touched; None is all."""

    reads: list[tuple[Variable, Layout | None]]
    writes: list[tuple[Variable, Layout | None]]
    variables: list[Variable]


def _uses_of(step: Step | Test) -> _Uses:
    touched = accesses(step)
    reads = [part for x, access in touched if access is not Access.OUTPUT for part in _parts(x)]
    writes = [part for x, access in touched if access is not Access.INPUT for part in _parts(x)]
    return _Uses(reads, writes, list({variable: None for variable, _ in reads + writes}))


def _parts(tensor: Tensor) -> list[tuple[Variable, Layout | None]]:
    if isinstance(tensor.source, Variable) and not tensor.is_sliced:
        return [(tensor.source, None)]
    return list(tensor.unwind(Layout.uniform(tensor.shape, 0)))


@dataclass
class _Body:
    start: int
    stop: int = 0
    callees: dict[Function, None] = field(default_factory=dict)  # those numbered before this body


class _Walk:
    def __init__(self) -> None:
        self.steps: list[Moment] = []
        self.calls: list[tuple[Call, Frame]] = []
        self.first: dict[Variable, int] = {}
        self.last: dict[Variable, int] = {}
        self.inherited: set[Variable] = set()
        self.written: MutableMapping[Variable, Layout | None] = {}
        """Mapped where the variable is certain to have been written; None if all of it is."""
        self.called: set[Function] = set()  # for certain, so that their reads have been checked
        self.loops: list[tuple[int, int]] = []
        self.bodies: dict[Function, _Body] = {}
        self.later_calls: list[tuple[int, list[Function]]] = []
        self._open: list[_Body] = []
        self._uses: dict[Step | Test | Call, _Uses] = {}

    def visit(self, program: Program, frame: Frame, origin: Origin) -> None:
        match program:
            case Sequence():
                origin = frame.origin(program.origin) if program.origin else origin
                for each in program.programs:
                    self.visit(each, frame, origin)
            case Call() if frame.has_own_variables(program):
                self.calls.append((program, frame))
                self.visit(program.function.body, frame.enter(program), origin)
            case Call():
                self._call(program, frame, origin)
            case Repeat(count, body):
                if count:
                    start = len(self.steps)
                    self.visit(body, frame, origin)
                    self.loops += [(start, len(self.steps))] * (count > 1)
            case If(then=then, otherwise=otherwise):
                self._step(program, frame, origin)
                one, other = self._branch(then, frame, origin), self._branch(otherwise, frame, origin)
                self.written.update({v: None for v in one if one[v] is None and other.get(v, v) is None})
            case While(body=body):
                start = len(self.steps)
                self._step(program, frame, origin)
                self._branch(body, frame, origin)  # it may not run at all
                self.loops.append((start, len(self.steps)))
            case _:
                self._step(program, frame, origin)

    def variables_of(self, body: _Body) -> set[Variable]:
        return {frame.variable(x) for uses, frame in self._steps_of(body) for x in uses.variables}

    def _steps_of(self, body: _Body) -> list[tuple[_Uses, Frame]]:
        steps = self.steps[body.start : body.stop]
        return [(self._uses[code], frame) for code, frame, _ in steps if code in self._uses]

    def _branch(self, program: Program, frame: Frame, origin: Origin) -> dict[Variable, Layout | None]:
        outer = self.written, self.called
        inner: dict[Variable, Layout | None] = {}
        self.written, self.called = ChainMap(inner, self.written), set(self.called)
        self.visit(program, frame, origin)
        self.written, self.called = outer
        return inner

    def _call(self, call: Call, frame: Frame, origin: Origin) -> None:
        if (function := call.function) not in self.bodies:
            self._open.append(body := _Body(len(self.steps)))
            self.bodies[function] = body
            self.visit(function.body, frame, origin)
            self._open.pop().stop = len(self.steps)
            self.called.add(function)
            return
        functions = [function, *self.bodies[function].callees]
        self.later_calls.append((len(self.steps), functions))
        self.steps.append(Moment(call, frame, origin))
        for outer in self._open:
            outer.callees |= {each: None for each in functions if self.bodies[each].start < outer.start}
        # The first call may have been in a branch or another program, whose writes do not reach this one.
        for each in functions:
            if each not in self.called:
                for uses, inner in self._steps_of(self.bodies[each]):
                    self._read(uses, inner)
        self.called.update(functions)

    def _step(self, step: Step | Test, frame: Frame, origin: Origin) -> None:
        if (uses := self._uses.get(step)) is None:
            uses = self._uses[step] = _uses_of(step)
        self._read(uses, frame)
        self._write(uses, frame)
        time = len(self.steps)
        for variable in map(frame.variable, uses.variables):
            self.first.setdefault(variable, time)
            self.last[variable] = time
        self.steps.append(Moment(step, frame, origin))

    def _defined(self, variable: Variable) -> bool:
        return (
            variable.initial is not None
            or self.written.get(variable, variable) is None
            or variable in self.inherited
        )

    def _read(self, uses: _Uses, frame: Frame) -> None:
        for x, part in uses.reads:
            if not self._defined(variable := frame.variable(x)):
                written = self.written.get(variable) or mapping.unmapped(variable.shape)
                read = part or Layout.uniform(variable.shape, 0)
                if mapping.filled_in(written, read).elements.total() > written.elements.total():
                    self.inherited.add(variable)

    def _write(self, uses: _Uses, frame: Frame) -> None:
        for x, part in uses.writes:
            variable = frame.variable(x)
            if part is None:
                self.written[variable] = None
            elif not self._defined(variable):
                union = mapping.filled_in(
                    self.written.get(variable) or mapping.unmapped(variable.shape), part
                )
                self.written[variable] = None if union.is_complete else union

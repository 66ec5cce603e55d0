"""When each step runs. IPUs go side by side, and wait for each other at a step that they share.

A loop, a stage, a branch or a phase is timed once, as a block that all its IPUs enter together. A function
with variables of its own is costed once, and its steps take their places at each call.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Literal, TypeAlias

from ipusim.origin import Origin
from ipusim.profile import streams
from ipusim.profile.phases import Cycles, added, barrier, step_cycles
from ipusim.tile.frame import Frame
from ipusim.tile.graph import NO_ORIGIN
from ipusim.tile.memory import MemoryMap
from ipusim.tile.program import (
    Call,
    Function,
    If,
    Program,
    Repeat,
    Sequence,
    Step,
    StreamIn,
    StreamOut,
    Sync,
    Test,
    While,
)
from ipusim.tile.work import Work

Kind: TypeAlias = Literal["main", "loop", "call", "branch", "phase"]
_END = attrgetter("end")


@dataclass(eq=False, slots=True)
class TimedStep:
    step: Step | Test
    frame: Frame
    origin: Origin
    work: Work
    ipus: list[int]
    cycles: Cycles

    @property
    def duration(self) -> int:
        return sum(self.cycles)


@dataclass(eq=False, slots=True)
class Event:
    what: TimedStep | Block
    count: int
    start: int  # cycles from the start of the block
    waited_for: Event | None
    end: int = field(init=False)

    def __post_init__(self) -> None:
        self.end = self.start + self.count * self.what.duration


@dataclass(frozen=True, eq=False)
class Block:
    name: str
    events: list[Event]
    kind: Kind
    stage: int | None = None

    @cached_property
    def ipus(self) -> list[int]:
        return sorted({ipu for event in self.events for ipu in event.what.ipus})

    @cached_property
    def duration(self) -> int:
        return max((event.end for event in self.events), default=0)

    @cached_property
    def critical_events(self) -> list[Event]:
        path = []
        event = max(self.events, key=_END, default=None)
        while event:
            path.append(event)
            event = event.waited_for
        return path[::-1]

    @cached_property
    def executions(self) -> Counter[TimedStep]:
        """How often each step runs."""
        return _tally(self.events, "executions")

    @cached_property
    def critical_executions(self) -> Counter[TimedStep]:
        """How often each step lies on the critical path."""
        return _tally(self.critical_events, "critical_executions")

    @cached_property
    def phases(self) -> dict[str, int]:
        """The cycles of the critical path in each phase, such as a pipeline's fill."""
        totals: Counter[str] = Counter()
        for event in self.critical_events:
            if isinstance(inner := event.what, Block):
                parts = {inner.name: inner.duration} if inner.kind == "phase" else inner.phases
                totals.update({name: event.count * cycles for name, cycles in parts.items()})
        return dict(totals)


_Part: TypeAlias = tuple[TimedStep | Block, int]  # and how often it runs


def _tally(events: list[Event], which: str) -> Counter[TimedStep]:
    parts: Counter[TimedStep | Block] = Counter()
    for event in events:
        parts[event.what] += event.count
    steps: Counter[TimedStep] = Counter()
    for part, count in parts.items():
        for step, times in getattr(part, which).items() if isinstance(part, Block) else [(part, 1)]:
            steps[step] += count * times
    return steps


def timeline(memory: MemoryMap) -> Block:
    """Transfers on I/O tiles stay in their place, and last only as long as the other tiles wait for them."""

    def timed(exposed: float) -> Block:
        return _Timer(memory, exposed).block(
            "main", "main", memory.graph.program, memory.graph.frame, NO_ORIGIN
        )

    main = timed(1)
    if not memory.graph.io_tiles:
        return main
    background = [
        (step.ipus, step.duration, count)
        for step, count in main.executions.items()
        if streams.is_in_background(step.work, memory.graph)
    ]
    return timed(streams.exposed_share(background, timed(0).duration))


class _Timer:
    def __init__(self, memory: MemoryMap, exposed: float) -> None:
        self._graph, self._work, self._exposed = memory.graph, memory.work, exposed
        self._functions: dict[Function, Block] = {}
        self._ipus = memory.ipus
        self._costs: dict[tuple[Work, int], tuple[list[int], Cycles]] = {}

    def block(self, kind: Kind, name: str, program: Program, frame: Frame, origin: Origin) -> Block:
        parts: list[_Part] = []
        self._collect(parts, program, frame, origin)
        latest: dict[int, Event] = {}
        events = []
        for what, count in parts:
            if ipus := what.ipus:
                before = latest.get(ipus[0])
                if len(ipus) > 1:
                    before = max((latest[ipu] for ipu in ipus if ipu in latest), key=_END, default=None)
                if before and isinstance(what, TimedStep) and self._continues(what, before.what):
                    what = replace(what, cycles=streams.merged(what.cycles, self._graph.target))
                events.append(event := Event(what, count, before.end if before else 0, before))
                for ipu in ipus:
                    latest[ipu] = event
        return Block(name, events, kind)

    def _continues(self, step: TimedStep, last: TimedStep | Block) -> bool:
        return (
            isinstance(step.step, (StreamIn, StreamOut))
            and isinstance(last, TimedStep)
            and (type(last.step), last.ipus) == (type(step.step), step.ipus)
            and not streams.is_in_background(step.work, self._graph)
        )

    def _collect(self, parts: list[_Part], program: Program, frame: Frame, origin: Origin) -> None:
        match program:
            case Sequence() if program.phase is None:
                origin = frame.origin(program.origin) if program.origin else origin
                for each in program.programs:
                    self._collect(parts, each, frame, origin)
            case Sequence():
                inner = replace(program, phase=None)
                parts.append((self.block("phase", str(program.phase), inner, frame, origin), 1))
            case Call() if frame.has_own_variables(program):
                self._collect(parts, program.function.body, frame.enter(program), origin)
            case Call(function):
                if function not in self._functions:
                    block = self.block("call", function.name, function.body, frame, origin)
                    self._functions[function] = replace(block, stage=function.stage)
                parts.append((self._functions[function], 1))
            case Repeat(count, body):
                if count == 1:
                    self._collect(parts, body, frame, origin)
                elif count:
                    parts.append((self.block("loop", "repeat", body, frame, origin), count))
            case If(then=then, otherwise=otherwise):
                branches = (
                    self.block("branch", "then", then, frame, origin),
                    self.block("branch", "else", otherwise, frame, origin),
                )
                dearer = max(branches, key=lambda branch: branch.duration)
                parts += [(self._test(program, frame, origin, *branches), 1), (dearer, 1)]
            case While(body=body, trips=trips):
                trip = self.block("loop", "while", body, frame, origin)
                test = self._test(program, frame, origin, trip)
                again = Event(test, 1, trip.duration, max(trip.events, key=_END, default=None))
                parts.append((test, 1))
                if trips:
                    parts.append((replace(trip, events=[*trip.events, again]), trips))
            case Sync():
                graph, work = self._graph, self._work[program]
                cycles = barrier(graph.target, graph.ipus * graph.replicas)
                parts.append((TimedStep(program, frame, origin, work, list(range(graph.ipus)), cycles), 1))
            case _:
                work = self._work[program]
                if (cost := self._costs.get(key := (work, frame.shift))) is None:
                    cost = self._costs[key] = self._cost(program, frame)
                parts.append((TimedStep(program, frame, origin, work, *cost), 1))

    def _cost(self, step: Step, frame: Frame) -> tuple[list[int], Cycles]:
        """The cycles are the same on every IPU, except that each has its own links to the other replicas."""
        graph, work = self._graph, self._work[step]
        if frame.shift and work.reduced_bytes:
            work = replace(work, reduced_bytes=work.reduced_bytes.shifted(frame.shift))
        cycles = step_cycles(work, graph.target, graph.ipus, graph.replicas)
        if graph.io_tiles and streams.is_in_background(work, graph):
            cycles = streams.overlapped(cycles, self._exposed)
        return self._ipus(step, frame), cycles

    def _test(self, test: Test, frame: Frame, origin: Origin, *bodies: Block) -> TimedStep:
        """Every IPU that has work in a body must learn the predicate."""
        target = self._graph.target
        holders = (test.predicate.layout.elements.tiles() + frame.shift) // target.tiles
        ipus = sorted({*holders.tolist(), *(ipu for body in bodies for ipu in body.ipus)})
        cycles = added(barrier(target, len(ipus)), Cycles(exchange=target.exchange_latency_cycles))
        return TimedStep(test, frame, origin, self._work[test], ipus, cycles)

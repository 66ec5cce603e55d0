"""When each step runs. IPUs go side by side, and wait for each other at a step that they share.

A loop, a stage, a branch or a phase is timed once, as a block that all its IPUs enter together. A function
with variables of its own is costed once, and its steps take their places at each call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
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

    @property
    def end(self) -> int:
        return self.start + self.count * self.what.duration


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
        event = max(self.events, key=lambda each: each.end, default=None)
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
        self._cycles: dict[tuple[Work, int], Cycles] = {}

    def block(self, kind: Kind, name: str, program: Program, frame: Frame, origin: Origin) -> Block:
        latest: dict[int, Event] = {}
        events = []
        for what, count in self._parts(program, frame, origin):
            if what.ipus:
                before = max((latest[ipu] for ipu in what.ipus if ipu in latest), key=_end, default=None)
                if before and isinstance(what, TimedStep) and self._continues(what, before.what):
                    what = replace(what, cycles=streams.merged(what.cycles, self._graph.target))
                events.append(Event(what, count, before.end if before else 0, before))
                latest |= dict.fromkeys(what.ipus, events[-1])
        return Block(name, events, kind)

    def _continues(self, step: TimedStep, last: TimedStep | Block) -> bool:
        return (
            isinstance(step.step, StreamIn | StreamOut)
            and isinstance(last, TimedStep)
            and (type(last.step), last.ipus) == (type(step.step), step.ipus)
            and not streams.is_in_background(step.work, self._graph)
        )

    def _parts(
        self, program: Program, frame: Frame, origin: Origin
    ) -> Iterator[tuple[TimedStep | Block, int]]:
        graph = self._graph
        match program:
            case Sequence(programs, own, str(phase)):
                yield self.block("phase", phase, Sequence(programs, own), frame, origin), 1
            case Sequence(programs):
                origin = frame.origin(program.origin) if program.origin else origin
                for each in programs:
                    yield from self._parts(each, frame, origin)
            case Call(function) if frame.has_own_variables(program):
                yield from self._parts(function.body, frame.enter(program), origin)
            case Repeat(count, body):
                if count == 1:
                    yield from self._parts(body, frame, origin)
                elif count:
                    yield self.block("loop", "repeat", body, frame, origin), count
            case Call(function):
                if function not in self._functions:
                    block = self.block("call", function.name, function.body, frame, origin)
                    self._functions[function] = replace(block, stage=function.stage)
                yield self._functions[function], 1
            case If(then=then, otherwise=otherwise):
                branches = (
                    self.block("branch", "then", then, frame, origin),
                    self.block("branch", "else", otherwise, frame, origin),
                )
                yield self._test(program, frame, origin, *branches), 1
                yield max(branches, key=lambda branch: branch.duration), 1
            case While(body=body, trips=trips):
                trip = self.block("loop", "while", body, frame, origin)
                test = self._test(program, frame, origin, trip)
                last = max(trip.events, key=_end, default=None)
                yield test, 1
                if trips:
                    yield replace(trip, events=[*trip.events, Event(test, 1, trip.duration, last)]), trips
            case Sync():
                cycles = barrier(graph.target, graph.ipus * graph.replicas)
                yield (
                    TimedStep(program, frame, origin, self._work[program], list(range(graph.ipus)), cycles),
                    1,
                )
            case _:
                work = self._work[program]
                cycles = self._cycles_of(work, frame.shift)
                yield TimedStep(program, frame, origin, work, self._ipus(program, frame), cycles), 1

    def _cycles_of(self, work: Work, shift: int) -> Cycles:
        """They are the same on every IPU, except that each has its own links to the other replicas."""
        if (cycles := self._cycles.get((work, shift))) is None:
            graph, placed = self._graph, work
            if shift and work.reduced_bytes:
                placed = replace(work, reduced_bytes=work.reduced_bytes.shifted(shift))
            cycles = step_cycles(placed, graph.target, graph.ipus, graph.replicas)
            if graph.io_tiles and streams.is_in_background(work, graph):
                cycles = streams.overlapped(cycles, self._exposed)
            self._cycles[work, shift] = cycles
        return cycles

    def _test(self, test: Test, frame: Frame, origin: Origin, *bodies: Block) -> TimedStep:
        """Every IPU that has work in a body must learn the predicate."""
        target = self._graph.target
        holders = (test.predicate.layout.elements.tiles() + frame.shift) // target.tiles
        ipus = sorted({*holders.tolist(), *(ipu for body in bodies for ipu in body.ipus)})
        cycles = added(barrier(target, len(ipus)), Cycles(exchange=target.exchange_latency_cycles))
        return TimedStep(test, frame, origin, self._work[test], ipus, cycles)


def _end(event: Event) -> int:
    return event.end

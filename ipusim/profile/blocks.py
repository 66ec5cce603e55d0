"""Steps in time. IPUs go side by side, and wait for each other at a step that they share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from operator import attrgetter
from typing import Literal, TypeAlias

from ipusim.origin import Origin
from ipusim.profile.phases import Cycles
from ipusim.tile.frame import Frame
from ipusim.tile.program import RemoteLoad, RemoteStore, Step, Test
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

    @staticmethod
    def of(name: str, parts: Iterable[Part], kind: Kind, stage: int | None = None) -> Block:
        """Each part starts as soon as all its IPUs are free."""
        latest: dict[int, Event] = {}
        events = []
        for what, count in parts:
            if ipus := what.ipus:
                before = latest.get(ipus[0])
                if len(ipus) > 1:
                    before = max((latest[ipu] for ipu in ipus if ipu in latest), key=_END, default=None)
                events.append(event := Event(what, count, before.end if before else 0, before))
                for ipu in ipus:
                    latest[ipu] = event
        return Block(name, events, kind, stage)

    def retimed(self, cycles: Mapping[TimedStep, Cycles]) -> Block:
        """With other cycles for some steps."""

        @cache
        def new(what: TimedStep | Block) -> TimedStep | Block:
            if isinstance(what, TimedStep):
                return replace(what, cycles=cycles[what]) if what in cycles else what
            return rebuilt(what)

        def rebuilt(block: Block) -> Block:
            if cycles.keys().isdisjoint(block.executions.keys()):
                return block
            parts = [(new(what), count) for what, count in block.parts]
            return Block.of(block.name, parts, block.kind, block.stage)

        return rebuilt(self)

    @property
    def parts(self) -> list[Part]:
        return [(event.what, event.count) for event in self.events]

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

    @property
    def streaming_cycles(self) -> int:
        """Those that the critical path spends on loads and stores."""
        counts = self.critical_executions.items()
        return sum(
            count * x.cycles.host for x, count in counts if isinstance(x.step, RemoteLoad | RemoteStore)
        )

    @cached_property
    def phases(self) -> dict[str, int]:
        """The cycles of the critical path in each phase, such as a pipeline's fill."""
        totals: Counter[str] = Counter()
        for event in self.critical_events:
            if isinstance(inner := event.what, Block):
                parts = {inner.name: inner.duration} if inner.kind == "phase" else inner.phases
                totals.update({name: event.count * cycles for name, cycles in parts.items()})
        return dict(totals)


Part: TypeAlias = tuple[TimedStep | Block, int]  # and how often it runs


def _tally(events: list[Event], which: str) -> Counter[TimedStep]:
    parts: Counter[TimedStep | Block] = Counter()
    for event in events:
        parts[event.what] += event.count
    steps: Counter[TimedStep] = Counter()
    for part, count in parts.items():
        for step, times in getattr(part, which).items() if isinstance(part, Block) else [(part, 1)]:
            steps[step] += count * times
    return steps

"""When each step of a program runs.

A loop, a stage, a branch or a phase is timed once, as a block that all its IPUs enter together. A function
with variables of its own is costed once, and its steps take their places at each call.
"""

from __future__ import annotations

from dataclasses import replace

from ipusim.origin import Origin
from ipusim.profile import streams
from ipusim.profile.blocks import Block, Kind, Part, TimedStep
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
    Sync,
    Test,
    While,
)
from ipusim.tile.work import Work


def timeline(memory: MemoryMap, program: Program | None = None) -> Block:
    graph = memory.graph
    main = _Timer(memory).block("main", "main", program or graph.program, graph.frame, NO_ORIGIN)
    main = main.retimed(streams.sharing_links(main, graph))
    main = main.retimed(streams.prefetched(main, graph))
    return main.retimed(streams.overlapped(main, graph))


class _Timer:
    """Times each step as if it had the host to itself, and the IPU waited for it."""

    def __init__(self, memory: MemoryMap) -> None:
        self._graph, self._work = memory.graph, memory.work
        self._functions: dict[Function, Block] = {}
        self._ipus = memory.ipus
        self._costs: dict[tuple[Work, int], tuple[list[int], Cycles]] = {}

    def block(self, kind: Kind, name: str, program: Program, frame: Frame, origin: Origin) -> Block:
        parts: list[Part] = []
        self._collect(parts, program, frame, origin)
        block = Block.of(name, parts, kind)
        return block.retimed(joined) if (joined := streams.joined(block, self._graph)) else block

    def _collect(self, parts: list[Part], program: Program, frame: Frame, origin: Origin) -> None:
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
                parts.append((test, 1))
                if trips:
                    parts.append((Block.of(trip.name, [*trip.parts, (test, 1)], trip.kind), trips))
            case Sync():
                graph, work = self._graph, self._work[program]
                cycles = barrier(graph.target, graph.system.size)
                parts.append((TimedStep(program, frame, origin, work, list(range(graph.ipus)), cycles), 1))
            case _:
                work = self._work[program]
                if (cost := self._costs.get(key := (work, frame.shift))) is None:
                    cost = self._costs[key] = self._cost(program, frame)
                parts.append((TimedStep(program, frame, origin, work, *cost), 1))

    def _cost(self, step: Step, frame: Frame) -> tuple[list[int], Cycles]:
        """The cycles are the same on every IPU, except that each has its own way to the host."""
        graph, work = self._graph, self._work[step]
        if frame.shift and work.host_bytes:
            work = replace(work, host_bytes=work.host_bytes.shifted(frame.shift))
        return self._ipus(step, frame), step_cycles(work, graph.target, graph.system)

    def _test(self, test: Test, frame: Frame, origin: Origin, *bodies: Block) -> TimedStep:
        """Every IPU that has work in a body must learn the predicate."""
        target = self._graph.target
        holders = (test.predicate.layout.elements.tiles() + frame.shift) // target.tiles
        ipus = sorted({*holders.tolist(), *(ipu for body in bodies for ipu in body.ipus)})
        cycles = added(barrier(target, len(ipus)), Cycles(exchange=target.exchange_latency_cycles))
        return TimedStep(test, frame, origin, self._work[test], ipus, cycles)

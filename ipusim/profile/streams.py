"""What transfers off the chip do to each other. Each function gives the steps whose cycles change.

They share their latency, compete for their machine's link, or hide behind the computation.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Set
from functools import cache
from typing import NamedTuple

import numpy as np

from ipusim.profile.blocks import Block, TimedStep
from ipusim.profile.phases import Cycles, added, host_loads
from ipusim.target.links import by_machine, channel
from ipusim.tile.graph import Graph
from ipusim.tile.program import RemoteLoad, RemoteStore, StreamIn, StreamOut, accesses
from ipusim.tile.tensor import Variable

_STREAMS = (StreamIn, StreamOut)


def joined(block: Block, graph: Graph) -> dict[TimedStep, Cycles]:
    """A transfer that directly follows another in the same direction goes with it, and has no latency."""
    return {
        step: Cycles(host=max(step.cycles.host - _latency(step, graph), 0))
        for event in block.events
        if isinstance(step := event.what, TimedStep) and isinstance(step.step, _STREAMS)
        if event.waited_for and isinstance(last := event.waited_for.what, TimedStep)
        if (type(last.step), last.ipus) == (type(step.step), step.ipus) and not _is_on_io_tiles(step, graph)
    }


class _Flow(NamedTuple):
    """One step's use of one link, in cycles."""

    step: TimedStep
    start: int
    end: int
    link_cycles: float  # what its bytes take at the link's whole rate


def sharing_links(main: Block, graph: Graph) -> dict[TimedStep, Cycles]:
    """A transfer lasts until its link has carried all that the machine's IPUs ask of it meanwhile.

    A loop is judged by its first trip, and a step that runs at several times by the worst of them.
    """
    if graph.ipus == 1:
        return {}
    transfers = {x for x in main.executions if _is_transfer(x) and not _is_buffered(x, graph)}
    demands = {step: _demands(step, graph, step.work.is_remote) for step in transfers}
    by_link: defaultdict[Hashable, list[_Flow]] = defaultdict(list)
    # A prefetch flows for all its own time, although the steps after it start sooner.
    for step, start in _starts(main, main.retimed(prefetched(main, graph)), transfers, 0):
        end = start + step.duration
        flowing = step.cycles.host - _latency(step, graph) * bool(
            step.cycles.sync
        )  # one that is joined has neither
        for link, cycles in demands[step].items():
            by_link[link].append(_Flow(step, end - max(flowing, 1), end, cycles))
    delays: Counter[TimedStep] = Counter()
    for flows in by_link.values():
        for flow, delay in zip(flows, _delays(flows), strict=True):
            delays[flow.step] = max(delays[flow.step], delay)
    return {step: step.cycles._replace(host=step.cycles.host + delay) for step, delay in (+delays).items()}


def _delays(flows: list[_Flow]) -> list[int]:
    start, end, cycles = np.array([flow[1:] for flow in flows], float).T
    times, rates = np.concatenate([start, end]), cycles / (end - start)
    order = times.argsort()
    pressure = np.concatenate([rates, -rates])[order].cumsum()
    asked = np.append(0, np.cumsum(pressure[:-1] * np.diff(times[order])))  # of the link, up to each time
    meanwhile = np.interp(end, times[order], asked) - np.interp(start, times[order], asked)
    return [round(delay) for delay in (meanwhile - (end - start)).tolist()]


def _starts(
    block: Block, retimed: Block, steps: Set[TimedStep], start: int
) -> Iterator[tuple[TimedStep, int]]:
    """When the steps of a block start, once it is retimed."""
    for event, timed in zip(block.events, retimed.events, strict=True):
        if isinstance(event.what, TimedStep):
            if event.what in steps:
                yield event.what, start + timed.start
        elif isinstance(timed.what, Block) and not event.what.executions.keys().isdisjoint(steps):
            yield from _starts(event.what, timed.what, steps, start + timed.start)


def _demands(step: TimedStep, graph: Graph, is_remote: bool) -> dict[Hashable, float]:
    """The cycles for which it would fill each link. The host's has two directions, and the memory's one."""
    target = graph.target
    replicas = min(graph.replicas, target.machine_ipus)  # further ones lie in their machines as these do
    loads = host_loads(step.work, target, graph.system._replace(replicas=replicas), step.frame.shift)
    rate = channel(target, is_remote).machine_bytes_per_second / target.clock_hz
    way = None if is_remote else type(step.step)
    return {(way, machine): size / rate for machine, size in by_machine(target, loads).items()}


def prefetched(main: Block, graph: Graph) -> dict[TimedStep, Cycles]:
    """A load to the I/O tiles stays in its place, and counts only for as long as the IPU waits for it.

    It hides behind what its IPU does until a step needs the I/O tiles' copy, except behind other transfers
    with the streaming memory, which take the same wire.
    """
    waits: dict[TimedStep, int] = {}
    blocks = [main] * bool(graph.io_tiles and graph.remote)
    for block in blocks:  # they grow in number as inner ones are found
        blocks += {x.what for x in block.events if isinstance(x.what, Block)}.difference(blocks)
        flowing: defaultdict[int, list[TimedStep]] = defaultdict(list)  # by IPU, the earliest first
        for what, _ in block.parts:
            for ipu in what.ipus:
                if isinstance(what, Block) or any(_waits_for(what, load) for load in flowing[ipu]):
                    flowing[ipu].clear()
                elif isinstance(what.step, RemoteLoad) and _is_on_io_tiles(what, graph):
                    flowing[ipu].append(what)
                    waits[what] = what.cycles.host
                elif not what.work.is_remote:
                    spare = what.duration
                    for load in flowing[ipu]:
                        waits[load], spare = max(waits[load] - spare, 0), max(spare - waits[load], 0)
    return {load: load.cycles._replace(host=wait) for load, wait in waits.items()}


def _waits_for(step: TimedStep, load: TimedStep) -> bool:
    return not _variables(load).isdisjoint(_variables(step))


def _variables(step: TimedStep) -> set[Variable]:
    return {step.frame.variable(x) for tensor, _ in accesses(step.step) for x in tensor.variables()}


def overlapped(main: Block, graph: Graph) -> dict[TimedStep, Cycles]:
    """A transfer stays in its place, and what it does in the background counts only as the IPU waits for it.

    I/O tiles and a prefetching host both work one micro-batch ahead. So the first round of transfers is never
    hidden, and each later one only by what the IPU has done since the round before.
    """
    if not (graph.io_tiles or graph.prefetch):
        return {}
    runs = main.executions
    backgrounds = {step: lanes for step in runs if (lanes := _background(step, graph))}
    if not backgrounds:
        return {}
    by_lane: defaultdict[Hashable, dict[TimedStep, float]] = defaultdict(dict)
    for step, lanes in backgrounds.items():
        for lane, cycles in lanes.items():
            by_lane[lane][step] = runs[step] * cycles
    busiest = max(by_lane.values(), key=lambda steps: sum(steps.values()))
    pacer = max(busiest, key=lambda step: runs[step])
    one_round = sum(busiest.values()) / runs[pacer]

    def lasting(share: float) -> dict[TimedStep, Cycles]:
        """If the IPU waits for this share of each step's background."""
        waits = {step: math.ceil(share * max(lanes.values())) for step, lanes in backgrounds.items()}
        own = {step: Cycles() if _is_on_io_tiles(step, graph) else step.cycles for step in waits}
        return {step: added(own[step], Cycles(host=wait)) for step, wait in waits.items()}

    hidden = main.retimed(lasting(0))
    gaps = _spacing(hidden, pacer).gaps.items()
    waiting = one_round + sum(count * max(one_round - gap, 0) for gap, count in gaps)
    if (waiting_for_all := main.retimed(lasting(1)).duration - hidden.duration) <= 0:
        return lasting(0)  # another IPU is the last to finish in any case
    return lasting(waiting / waiting_for_all)


def _background(step: TimedStep, graph: Graph) -> dict[Hashable, float]:
    """The cycles for which it keeps each IPU's I/O tiles, and each link, busy while the IPU computes."""
    lanes: dict[Hashable, float] = {}
    if _is_buffered(step, graph):
        lanes |= dict.fromkeys(step.ipus, step.duration) | _demands(step, graph, step.work.is_remote)
    if isinstance(step.step, StreamIn) and step.work.is_remote and step.work.host_bytes:
        lanes |= _demands(step, graph, is_remote=False)
    return lanes


class _Spacing(NamedTuple):
    """When a step starts within a block."""

    first: int
    last: int
    gaps: Counter[int]  # from one start to the next, and how often


def _spacing(main: Block, step: TimedStep) -> _Spacing:
    """`main` may have been retimed since."""

    @cache
    def within(what: Block | TimedStep) -> _Spacing | None:
        if isinstance(what, TimedStep):
            return _Spacing(0, 0, Counter()) if (what.step, what.frame) == (step.step, step.frame) else None
        starts: list[int] = []
        gaps: Counter[int] = Counter()
        for event in what.events:
            if found := within(event.what):
                first, last, inner = found
                gaps.update({gap: event.count * count for gap, count in inner.items()})
                gaps[event.what.duration - last + first] += event.count - 1
                if starts:
                    gaps[event.start + first - starts[-1]] += 1
                starts += [event.start + first, event.end - event.what.duration + last]
        return _Spacing(starts[0], starts[-1], gaps) if starts else None

    spacing = within(main)
    assert spacing
    return spacing


def _latency(step: TimedStep, graph: Graph) -> int:
    return graph.target.cycles(channel(graph.target, step.work.is_remote).latency_seconds)


def _is_transfer(step: TimedStep) -> bool:
    return isinstance(step.step, (*_STREAMS, RemoteLoad, RemoteStore)) and bool(step.work.host_bytes)


def _is_buffered(step: TimedStep, graph: Graph) -> bool:
    """Whether it is a host stream that goes through the I/O tiles."""
    return isinstance(step.step, _STREAMS) and _is_on_io_tiles(step, graph)


def _is_on_io_tiles(step: TimedStep, graph: Graph) -> bool:
    """Whether it is a transfer in which only I/O tiles take part."""
    if not (graph.io_tiles and _is_transfer(step)):
        return False
    places = step.work.host_bytes.tiles() % graph.target.tiles
    return bool(places.min() >= graph.target.tiles - graph.io_tiles)

"""The timeline in the Trace Event format, which ui.perfetto.dev opens.

Each IPU is a process with one track, on which slices nest: loop or stage, op, step, phase. The shards of a
layer do the same, so they share one. A long run is not spelt out in full: after its first few times, a block
is one slice with nothing inside.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec

from ipusim.profile.figures import Figures
from ipusim.profile.records import Block, Event, Step
from ipusim.profile.shards import ipus_named

_MOST_EVENTS = 30_000  # steps and calls; each step is about four slices
_IN_TIME_ORDER = ("sync", "host", "link", "exchange", "compute")


def trace(profile: Figures) -> bytes:
    events: list[dict[str, Any]] = []
    for ipu in range(profile.one_shard.ipus):
        track = {"ph": "M", "pid": ipu + 1, "tid": ipu + 1}
        events.append({**track, "name": "process_name", "args": {"name": ipus_named(ipu, profile.shards)}})
        events.append({**track, "name": "thread_name", "args": {"name": "tiles"}})
    events += _Writer(profile.one_shard).inside(profile.one_shard.blocks[-1], 0)
    about = {"model": profile.setup.model, "target": profile.target.name, "clock_hz": profile.target.clock_hz}
    return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about})


class _Writer:
    def __init__(self, profile: Figures) -> None:
        self._steps, self._blocks = profile.steps, profile.blocks
        self._nanoseconds = 1e9 / profile.target.clock_hz
        self._allowed = _times_spelt_out(self._blocks)
        self._spelt: Counter[int] = Counter()

    def inside(self, block: Block, start: int) -> Iterator[dict[str, Any]]:
        for event in block.events:
            if event.block is not None:
                yield from self._repeats(event.block, event.repeats, start + event.start)
        for ipu in block.ipus:
            here = [each for each in block.events if ipu in self._part(each).ipus]
            for origin, run in groupby(
                here, lambda x: None if x.step is None else self._steps[x.step].origin
            ):
                timed = [(self._steps[x.step], start + x.start) for x in run if x.step is not None]
                if origin:
                    end = timed[-1][1] + timed[-1][0].cycles.total
                    about = {"type": origin.type, "nodes": origin.sources, "added by": origin.added_by}
                    yield self._slice(origin.name, "op", ipu, timed[0][1], end, about)
                for step, at in timed:
                    yield from self._step(step, ipu, at)

    def _part(self, event: Event) -> Step | Block:
        return self._blocks[event.block or 0] if event.step is None else self._steps[event.step]

    def _repeats(self, number: int, count: int, start: int) -> Iterator[dict[str, Any]]:
        block = self._blocks[number]
        spelt = min(count, self._allowed - self._spelt[number])
        self._spelt[number] += spelt
        for at in (start + turn * block.duration for turn in range(spelt)):
            yield from (
                self._slice(block.name, block.kind, ipu, at, at + block.duration) for ipu in block.ipus
            )
            yield from self.inside(block, at)
        if spelt < count:
            first, end = start + spelt * block.duration, start + count * block.duration
            about = {"times": count - spelt, "note": "as spelt out earlier"}
            yield from (self._slice(block.name, block.kind, ipu, first, end, about) for ipu in block.ipus)

    def _step(self, step: Step, ipu: int, start: int) -> Iterator[dict[str, Any]]:
        about = {"vertices": step.vertices, "moves": [move.reason for move in step.moves]}
        yield self._slice(step.name, "step", ipu, start, start + step.cycles.total, about)
        for phase in _IN_TIME_ORDER:
            if cycles := getattr(step.cycles, phase):
                yield self._slice(phase, phase, ipu, start, start := start + cycles)

    def _slice(
        self, name: str, category: str, ipu: int, start: int, end: int, about: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Perfetto counts in nanoseconds. Rounding both ends to those keeps the slices nested."""
        first, last = round(start * self._nanoseconds), round(end * self._nanoseconds)
        args = {"cycles": end - start, **{key: value for key, value in (about or {}).items() if value}}
        when = {"ts": first / 1000, "dur": (last - first) / 1000}
        return {
            "name": name,
            "cat": category,
            "ph": "X",
            "pid": ipu + 1,
            "tid": ipu + 1,
            **when,
            "args": args,
        }


def _times_spelt_out(blocks: Sequence[Block]) -> int:
    """The most times that each block can be, in powers of two, and at least once."""
    runs = [0] * (len(blocks) - 1) + [1]
    for number in reversed(range(len(blocks))):
        for event in blocks[number].events:
            if event.block is not None:
                runs[event.block] += runs[number] * event.repeats

    def events(times: int) -> int:
        return sum(min(times, count) * len(block.events) for block, count in zip(blocks, runs, strict=True))

    times = 1
    while times < max(runs) and events(2 * times) <= _MOST_EVENTS:
        times *= 2
    return times

"""The memory map of every tile.

    0                                                                                      peak
    | stack | code | vertex state | always-live variables | temporaries and exchange buffers |

Steps that differ only in their variables, as those of repeated layers do, share their code and vertex state.
Shared code has fixed addresses, so each such step first copies its own weights to where the code reads them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from ipusim.dtypes import Ints, device_bytes
from ipusim.errors import Error
from ipusim.tile.allocator import allocate
from ipusim.tile.compute import Access
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.liveness import analyse
from ipusim.tile.mapping import LEAST_BYTES
from ipusim.tile.pertile import PerTile
from ipusim.tile.program import Call, Execute, Step, Test, accesses
from ipusim.tile.tensor import Tensor, Variable, view_of
from ipusim.tile.work import Work, mapped, work_of


@dataclass(frozen=True, slots=True)
class Buffer:
    """A variable, or the exchange buffer of a step, with the steps in which it is live."""

    owner: Variable | Step | Test
    bytes: PerTile
    first: int
    last: int


class MemoryMap:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.liveness = live = analyse(graph)
        self.work = {
            step: work_of(step, graph.target) for step, _ in live.steps if not isinstance(step, Call)
        }
        for work in set(self.work.values()):
            if work.compute_cycles.first < 0 or work.compute_cycles.end > graph.tile_count:
                raise Error(f"a vertex is on a tile outside 0 to {graph.tile_count - 1}")
        self._calls = self._outline()
        self.ipus = {work: work.ipus(graph.target) for work in set(self.work.values())}
        """Those that take part in each step's work."""
        end = max(len(live.steps) - 1, 0)
        self.always = [Buffer(v, self._bytes(v), 0, end) for v in live.always]
        lives = zip(live.temporaries, live.first.tolist(), live.last.tolist(), strict=True)
        self.temporaries = [Buffer(v, self._bytes(v), first, last) for v, first, last in lives]
        self.temporaries += self._exchange_buffers()
        self.reserved = self._reserved()
        """Bytes on each tile that are not variables, by category."""
        self.reserved_bytes: Ints = np.sum(list(self.reserved.values()), axis=0)
        self.always_live_bytes: Ints = self.reserved_bytes + self.dense(b.bytes for b in self.always)

    @cached_property
    def peak_bytes(self) -> Ints:
        """The highest address in use on each tile."""
        spans = [span for _, span in self._allocations(range(self.graph.tile_count))]
        return self.always_live_bytes + np.array(spans, np.int64)

    def addresses(self, tiles: range) -> Iterator[Ints]:
        """For each of `tiles`, the address of every buffer of `always`, then of `temporaries`."""
        sizes = np.array([buffer.bytes.dense(tiles.start, tiles.stop) for buffer in self.always], np.int64)
        sizes = sizes.reshape(-1, len(tiles))
        stacked = self.reserved_bytes[tiles.start : tiles.stop] + np.cumsum(sizes, axis=0) - sizes
        for column, (placed, _) in enumerate(self._allocations(tiles)):
            yield np.concatenate([stacked[:, column], self.always_live_bytes[tiles[column]] + placed])

    def dense(self, terms: Iterable[PerTile]) -> Ints:
        """The sum, on every tile."""
        return PerTile.sum(terms).dense(0, self.graph.tile_count)

    def _allocations(self, tiles: range) -> Iterator[tuple[Ints, int]]:
        sizes = [buffer.bytes for buffer in self.temporaries]
        first, last = np.array([(b.first, b.last) for b in self.temporaries], np.int64).reshape(-1, 2).T
        per_ipu = self.graph.target.tiles
        for start in range(tiles.start - tiles.start % per_ipu, tiles.stop, per_ipu):
            yield from allocate(
                sizes, first, last, range(max(start, tiles.start), min(start + per_ipu, tiles.stop))
            )

    def _bytes(self, variable: Variable) -> PerTile:
        layout = mapped(view_of(variable))
        return _footprint(layout, device_bytes(variable.dtype), self.graph.target.vector_bytes)

    def _outline(self) -> list[Work]:
        """Charge the copies of weights to the steps that share code. Returns the work of each such step."""
        sharing: dict[Work, list[Execute]] = {}
        for step, work in self.work.items():
            if isinstance(step, Execute):
                sharing.setdefault(work, []).append(step)
        calls = []
        for work, steps in sharing.items():
            if len(steps) > 1 and (weights := self._weights(steps[0])):
                copied = PerTile.sum(x.layout.elements * device_bytes(x.dtype) for x in weights)
                keys = {x.key for x in weights}
                differ = any(keys != {x.key for x in self._weights(step)} for step in steps[1:])
                if differ and copied.max() > LEAST_BYTES:  # smaller ones are cheaper to point at
                    outlined = replace(
                        work, copied_bytes=work.copied_bytes + copied, buffer_bytes=work.buffer_bytes + copied
                    )
                    self.work |= dict.fromkeys(steps, outlined)
                    calls += [outlined] * len(steps)
        return calls

    def _weights(self, step: Execute) -> list[Tensor]:
        read = (x.before_broadcast() for x, access in accesses(step) if access is Access.INPUT)
        return [x for x in read if isinstance(x.source, Variable) and x.source.initial]

    def _exchange_buffers(self) -> list[Buffer]:
        """A step that stands in the program twice has one buffer, which lasts from the first to the last."""
        times: dict[Step | Test, list[int]] = {}
        for time, (step, _) in enumerate(self.liveness.steps):
            if not isinstance(step, Call):
                times.setdefault(step, []).append(time)
        sizes = {w: w.buffer_bytes.aligned(self.graph.target.vector_bytes) for w in set(self.work.values())}
        needed = {work for work, size in sizes.items() if size}
        return [
            Buffer(s, sizes[self.work[s]], t[0], t[-1]) for s, t in times.items() if self.work[s] in needed
        ]

    def _reserved(self) -> dict[str, Ints]:
        target = self.graph.target
        works: list[Work] = list(dict.fromkeys(self.work.values()))
        codelets: dict[Hashable, Ints] = {}
        for work in works:
            for key, size in work.code.items():
                codelets[key] = np.maximum(codelets.get(key, 0), self.dense([size]))
        steps_on_ipu = np.bincount(
            [ipu for w in works + self._calls for ipu in self.ipus[w]], minlength=self.graph.ipus
        )
        ports = (port for work in works for each in work.traffic for port in (each.sent, each.received))
        bytes_by_category: dict[str, Ints | int] = {
            "stack": target.stack_bytes,
            "control code": target.startup_code_bytes
            + steps_on_ipu.repeat(target.tiles) * target.step_code_bytes,
            "vertex code": sum(codelets.values()),
            "exchange code": self.dense(port.messages for port in ports) * target.message_code_bytes,
            "vertex state": self.dense(work.state_bytes for work in works),
        }
        everywhere = np.zeros(self.graph.tile_count, np.int64)
        return {
            category: -(-(everywhere + size) // target.vector_bytes) * target.vector_bytes
            for category, size in bytes_by_category.items()
        }


@lru_cache(4096)
def _footprint(layout: Layout, item_bytes: int, alignment: int) -> PerTile:
    return (layout.elements * item_bytes).aligned(alignment)

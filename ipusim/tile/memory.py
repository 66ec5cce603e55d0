"""The memory map of every tile.

    0                                                                                        tile_bytes
    | code | stack | vertex state | always-live variables | temporaries ->    free    <- partial sums |
    `----- executable -----'`--------------------------- interleaved ---------------------------------'

Each step of the program has code and vertex state of its own. A function's steps have theirs once on each IPU
that calls it, and each call adds the addresses of its arguments.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Ints, device_bytes
from ipusim.errors import Error
from ipusim.tile.allocator import Constraints, Regions, Rivals, allocate, broken_rules
from ipusim.tile.banks import Demands, Holder, demands_of
from ipusim.tile.frame import Frame
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.liveness import Moment, analyse
from ipusim.tile.pertile import PerTile
from ipusim.tile.program import Call, CopyPrefetched, Execute, Function, Step, Test, accesses
from ipusim.tile.tensor import Variable, view_of
from ipusim.tile.work import mapped, work_of

CODE = ("control code", "vertex code", "exchange code")
"""The reserved categories that must lie in executable memory."""


class Buffer(NamedTuple):
    """A variable, or the exchange buffer of a step, with the steps in which it is live."""

    holds: Variable | Moment
    bytes: PerTile
    first: int
    last: int

    @property
    def owner(self) -> Variable | Step | Test | Call:
        return self.holds if isinstance(self.holds, Variable) else self.holds.frame.own(self.holds.code)


class MemoryMap:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.liveness = live = analyse(graph)
        self._stored = {
            (code, frame.shift): None for code, frame, _ in live.steps if not isinstance(code, Call)
        }
        """Each step's code, with the shift of each IPU that holds it."""
        codes = dict.fromkeys(code for code, _ in self._stored)
        self.work = {code: work_of(code, graph.target, graph.system) for code in codes}
        """On the tiles where the code is laid out, so before its frame's shift."""
        for work in self.work.values():
            if work.compute_cycles.first < 0 or work.compute_cycles.end > graph.tile_count:
                raise Error(f"a vertex is on a tile outside 0 to {graph.tile_count - 1}")
        self._ipus = {work: work.ipus(graph.target) for work in set(self.work.values())}
        end = max(len(live.steps) - 1, 0)
        self.regions = Regions.of(graph.target)
        demands = demands_of(live, graph.target) if self.regions.interleaved_bytes else Demands({}, [])
        banked = _banked(live.persistent, demands)
        self.always = [Buffer(v, self._bytes(v), 0, end) for v in live.always if v not in banked]
        """The always-live variables that lie end to end."""
        self.temporaries = [Buffer(v, self._bytes(v), 0, end) for v in live.always if v in banked]
        """The buffers that the allocator places, with any always-live variable that banks constrain."""
        lives = zip(live.temporaries, live.first.tolist(), live.last.tolist(), strict=True)
        self.temporaries += [Buffer(v, self._bytes(v), first, last) for v, first, last in lives]
        self.temporaries += self._exchange_buffers()
        self.constraints = self._constraints(demands)
        self.reserved = self._reserved()
        """Bytes on each tile that are not variables, by category."""
        self.reserved_bytes: Ints = np.sum(list(self.reserved.values()), axis=0)
        self.code_bytes: Ints = np.sum([self.reserved[category] for category in CODE], axis=0)
        self.always_live_bytes: Ints = self.reserved_bytes + self.dense(b.bytes for b in self.always)

    @cached_property
    def peak_bytes(self) -> Ints:
        """What each tile needs: all but the stretch in its middle that is always free."""
        return np.array([needed for _, needed in self.allocated(range(self.graph.tile_count))], np.int64)

    def ipus(self, code: Step | Test, frame: Frame) -> list[int]:
        """Those that take part in a step."""
        ipus, further = self._ipus[self.work[code]], frame.shift // self.graph.target.tiles
        return [ipu + further for ipu in ipus] if further else ipus

    def addresses(self, tiles: range) -> Iterator[Ints]:
        """For each of `tiles`, those of `always` and then of `temporaries`, without the free stretch."""
        sizes = np.array([buffer.bytes.dense(tiles.start, tiles.stop) for buffer in self.always], np.int64)
        columns = sizes.reshape(-1, len(tiles)).T
        for tile, column, (placed, _) in zip(tiles, columns, self.allocated(tiles), strict=True):
            yield end_to_end(self.reserved_bytes[tile], column, placed - self.always_live_bytes[tile])

    def allocated(self, tiles: range) -> Iterator[tuple[Ints, int]]:
        """What `allocate` gives for `temporaries`."""
        sizes, first, last = self._to_allocate
        per_ipu = self.graph.target.tiles
        for start in range(tiles.start - tiles.start % per_ipu, tiles.stop, per_ipu):
            here = range(max(start, tiles.start), min(start + per_ipu, tiles.stop))
            for addresses, needed in allocate(sizes, first, last, here, self.constraints):
                yield addresses[:-1], needed

    def bank_needs(self, tiles: range, addresses: Mapping[int, Ints]) -> Iterator[tuple[int, int, Ints]]:
        """The banks' rules that some of `tiles` cannot keep: from when, until when, and the bytes needed.

        `addresses` are what `allocated` gave the `temporaries` that those tiles hold, by their numbers.
        """
        needed = self.peak_bytes[tiles.start : tiles.stop]
        if needed.max() <= self.regions.tile_bytes:
            return
        sizes, first, last = self._to_allocate
        with_stack = {**addresses, len(self.temporaries): np.zeros_like(needed)}
        for buffers, need in broken_rules(sizes, with_stack, needed, tiles, self.constraints):
            yield int(first[buffers].max()), int(last[buffers].min()), need

    @cached_property
    def _to_allocate(self) -> tuple[list[PerTile], Ints, Ints]:
        """The sizes and lives of `temporaries`. All that is stacked is one more buffer, the last."""
        sizes = [*(buffer.bytes for buffer in self.temporaries), PerTile(0, self.always_live_bytes)]
        lives = [*((x.first, x.last) for x in self.temporaries), (-1, len(self.liveness.steps) + 1)]
        first, last = np.array(lives, np.int64).T
        return sizes, first, last

    def dense(self, terms: Iterable[PerTile]) -> Ints:
        """The sum, on every tile."""
        return self._total((term, 0) for term in terms)

    def _total(self, terms: Iterable[tuple[PerTile, int]]) -> Ints:
        """Each term has a shift."""
        total = np.zeros(self.graph.tile_count, np.int64)
        for (term, shift), times in Counter(terms).items():
            total[term.first + shift : term.end + shift] += term.counts * times if times > 1 else term.counts
        return total

    def _bytes(self, variable: Variable) -> PerTile:
        layout = variable.layout if variable.layout.is_complete else mapped(view_of(variable))
        return _footprint(layout, device_bytes(variable.dtype), self.graph.target.vector_bytes)

    def _constraints(self, demands: Demands) -> Constraints:
        numbers: dict[object, int] = {x.holds: len(self.temporaries) for x in self.always}
        for number, x in enumerate(self.temporaries):
            numbers[x.holds if isinstance(x.holds, Variable) else x.holds[:2]] = number
        rivals = [Rivals(numbers[x], numbers[y], tiles) for x, y, tiles in demands.apart]
        return Constraints(self.regions, {numbers[x] for x in demands.interleaved}, rivals)

    def _exchange_buffers(self) -> list[Buffer]:
        """A step that stands in the program twice has one buffer, which lasts from the first to the last."""
        alignment = self.graph.target.vector_bytes
        aligned = {work: work.buffer_bytes.aligned(alignment) for work in self._ipus if work.buffer_bytes}
        needed = {(self.work[code], shift) for code, shift in self._stored if self.work[code] in aligned}
        moved = {(work, shift): aligned[work].shifted(shift) for work, shift in needed}
        sizes: dict[tuple[object, int], PerTile | None] = {
            (code, shift): moved.get((self.work[code], shift)) for code, shift in self._stored
        }
        buffers: dict[tuple[object, Frame], Buffer] = {}
        for time, moment in enumerate(self.liveness.steps):
            if (size := sizes.get((moment.code, moment.frame.shift))) is not None:
                earlier = buffers.get(key := (moment.code, moment.frame))
                buffers[key] = Buffer(moment, size, earlier.first if earlier else time, time)
        return list(buffers.values())

    def _reserved(self) -> dict[str, Ints]:
        target = self.graph.target
        once = {(_routine_of(code) or code, shift): self.work[code] for code, shift in self._stored}
        stored = [(work, shift) for (_, shift), work in once.items()]
        codelets: dict[Hashable, Ints] = {}
        for work, shift in dict.fromkeys(stored):
            for key, size in work.code.items():
                if key not in codelets:
                    codelets[key] = np.zeros(self.graph.tile_count, np.int64)
                held = codelets[key][size.first + shift : size.end + shift]
                np.maximum(held, size.counts, out=held)
        steps_on_ipu = np.bincount(
            [ipu + shift // target.tiles for work, shift in stored for ipu in self._ipus[work]],
            minlength=self.graph.ipus,
        )
        control = target.startup_code_bytes + steps_on_ipu * target.step_code_bytes
        bytes_by_category: dict[str, Ints | int] = {
            "control code": control.repeat(target.tiles) + self._call_words() * target.pointer_bytes,
            "vertex code": sum(codelets.values()),
            "exchange code": self._total((w.messages, shift) for w, shift in stored)
            * target.message_code_bytes,
            "stack": target.stack_bytes,
            "vertex state": self._total((work.state_bytes, shift) for work, shift in stored),
        }
        everywhere = np.zeros(self.graph.tile_count, np.int64)
        return {
            category: -(-(everywhere + size) // target.vector_bytes) * target.vector_bytes
            for category, size in bytes_by_category.items()
        }

    def _call_words(self) -> Ints:
        """A branch for each call, and an address for each argument that varies, on the tiles that hold it.

        A function with one call on an IPU stands in that call's place, at no cost.
        """
        calls: dict[tuple[Function, int], dict[Call, dict[Variable, Variable]]] = {}
        for call, caller in self.liveness.calls:
            calls.setdefault((call.function, caller.shift + call.shift), {})[call] = call.arguments
        tiles = self.graph.target.tiles
        everywhere = PerTile(0, np.ones(tiles, np.int64))
        words: list[tuple[PerTile, int]] = []
        for (_, shift), sites in calls.items():
            if len(sites) > 1:
                first, *others = sites.values()
                varying = (x for x in first if any(each.get(x) is not first[x] for each in others))
                words += [(everywhere, shift), *((_holders(x.layout), shift) for x in varying)] * len(sites)
        callers = Counter((_routine_of(code), shift) for code, shift in self._stored)
        for code, shift in self._stored:
            if (routine := _routine_of(code)) and callers[routine, shift] > 1:
                words += [(everywhere, shift + ipu * tiles) for ipu in self._ipus[self.work[code]]]
                words += [(_holders(x.layout), shift) for x, _ in accesses(code)]
        return self._total(words)


def _banked(always: frozenset[Variable], demands: Demands) -> set[Holder]:
    """The always-live variables that cannot simply be stacked."""
    pairs = ((x, y) for x, y, _ in demands.apart if x in always and y in always)
    return {*always.intersection(demands.interleaved), *(x for pair in pairs for x in pair)}


def _routine_of(step: Step | Test) -> Function | None:
    return step.routine if isinstance(step, Execute | CopyPrefetched) else None


def end_to_end(reserved: Ints | int, sizes: Ints, offsets: Ints) -> Ints:
    """The addresses of stacked variables of these sizes, and of buffers so far above them.

    For several tiles, each has a column.
    """
    starts = reserved + np.insert(sizes, 0, 0, axis=0).cumsum(axis=0)
    return np.concatenate([starts[:-1], starts[-1] + offsets])


@lru_cache(4096)
def _footprint(layout: Layout, item_bytes: int, alignment: int) -> PerTile:
    return (layout.elements * item_bytes).aligned(alignment)


@lru_cache(4096)
def _holders(layout: Layout) -> PerTile:
    return PerTile(layout.elements.first, np.sign(layout.elements.counts))

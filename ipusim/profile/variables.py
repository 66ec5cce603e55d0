"""Record the memory map, and read one tile's part of it back."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Ints, describe
from ipusim.profile import records
from ipusim.profile.collector import collector_paused
from ipusim.profile.counts import Counts
from ipusim.profile.execution import step_name, unnamed_origins
from ipusim.profile.notes import Notes
from ipusim.profile.records import Memory, Placement, Variable
from ipusim.tile import tensor
from ipusim.tile.graph import NO_ORIGIN
from ipusim.tile.memory import CODE, Buffer, MemoryMap, end_to_end
from ipusim.tile.pertile import PerTile
from ipusim.tile.program import Call

_OF_NO_OP = (records.STASHES, records.MODEL_STATE, records.OPTIMIZER_STATE)
_LARGEST_LISTED = 10
_LARGE = 0.1  # of the peak; such a variable gets a line of its own


@dataclass(frozen=True)
class Group:
    """A large variable, or the small ones with one cause, on one tile."""

    cause: str
    category: str
    bytes: int
    variables: list[Variable]  # largest first

    @property
    def label(self) -> str:
        count = len(self.variables)
        return self.variables[0].name if count == 1 else f"{self.cause} ({count:,} variables)"


@dataclass(frozen=True)
class TileMemory:
    ipu: int
    tile: int
    peak_bytes: int
    categories: dict[str, int]
    """Bytes at the peak. They add up to it."""
    groups: list[Group]
    """What is live at the peak, largest first."""
    peak_moment: int
    live_bytes: Ints
    """At each of the profile's `moments`, without gaps."""
    variable_bytes: Ints
    """Of each of the profile's `variables`."""

    @property
    def largest_variables(self) -> dict[str, int]:
        return {group.label: group.bytes for group in self.groups[:_LARGEST_LISTED]}


@collector_paused()
def record_memory(memory: MemoryMap, notes: Notes) -> Memory:
    counts, steps, unnamed = Counts(), memory.liveness.steps, unnamed_origins(memory)
    moments = [frame.name(step_name(code)) for code, frame, _ in steps]

    def variable(buffer: Buffer, interleaved: bool = False) -> Variable:
        always = isinstance(buffer.holds, tensor.Variable) and buffer.holds in memory.liveness.persistent
        step, _, origin = steps[buffer.first] if steps else (None, None, NO_ORIGIN)
        origin = unnamed.get(step, origin)
        if isinstance(owner := buffer.holds, tensor.Variable):
            name, type = owner.name, describe(owner.dtype, owner.shape)
            category = notes.category(owner) or _category(owner, always)
            origin = owner.origin if owner.origin.name or always else origin
        else:
            name, type, category = f"exchange buffer of {moments[buffer.first]}", "", records.EXCHANGE_BUFFERS
        of_an_op = origin.name and category not in _OF_NO_OP
        cause = f"{category} of {origin.type}" if of_an_op else category
        cause += f", added by {origin.added_by}" if origin.added_by else ""
        row = counts.add(buffer.bytes)
        return Variable(
            name, type, category, cause, origin, always, buffer.first, buffer.last, row, interleaved
        )

    placed = (variable(x, n in memory.constraints.interleaved) for n, x in enumerate(memory.temporaries))
    return Memory(
        [*map(variable, memory.always), *placed],
        moments or ["start"],
        _moments_by_ipu(memory),
        {category: counts.add(PerTile(0, size)) for category, size in memory.reserved.items()},
        counts,
    )


def _moments_by_ipu(memory: MemoryMap) -> list[list[int]]:
    """Those of its steps, and those at which it gains a variable. The first concerns all."""
    target, moments = memory.graph.target, [{0} for _ in range(memory.graph.ipus)]
    for moment, (step, frame, _) in enumerate(memory.liveness.steps):
        for ipu in () if isinstance(step, Call) else memory.ipus(step, frame):
            moments[ipu].add(moment)
    for x in memory.temporaries:
        for ipu in range(x.bytes.first // target.tiles, -(-x.bytes.end // target.tiles)):
            moments[ipu].add(x.first)
    return list(map(sorted, moments))


def _category(variable: tensor.Variable, always: bool) -> str:
    return (
        records.WEIGHTS if variable.initial else records.OTHER_ALWAYS_LIVE if always else records.TEMPORARIES
    )


@collector_paused()
def record_placement(memory: MemoryMap) -> Placement:
    """An IPU at a time, since a buffer seldom reaches beyond one."""
    per_ipu = memory.graph.target.tiles
    parts: list[list[PerTile]] = [[] for _ in memory.temporaries]
    shared: dict[tuple[int, bytes], PerTile] = {}
    for start in range(0, memory.graph.tile_count, per_ipu):
        stop = start + per_ipu
        here = [n for n, x in enumerate(memory.temporaries) if x.bytes.first < stop and start < x.bytes.end]
        columns = np.array(here, np.int64)
        offsets = np.array([each[columns] for each, _ in memory.allocated(range(start, stop))])
        offsets -= memory.always_live_bytes[start:stop, None]
        for number, row in zip(here, offsets.T, strict=True):
            size = memory.temporaries[number].bytes
            low, high = max(start, size.first), min(stop, size.end)
            held = row[low - start : high - start] * (size.dense(low, high) > 0)
            parts[number].append(shared.setdefault((low, held.tobytes()), PerTile(low, held)))
    counts = Counts()
    return Placement([counts.add(PerTile.sum(each)) for each in parts], counts)


def tile_memory(memory: Memory, peak_bytes: Ints, ipu: int, tile: int) -> TileMemory:
    column = memory.counts.on_tile(ipu * peak_bytes.shape[1] + tile)
    sizes = column[[x.bytes_row for x in memory.variables]]
    categories = Counter({category: int(column[row]) for category, row in memory.reserved_rows.items()})
    changes = np.zeros(len(memory.moments) + 1, np.int64)
    np.add.at(changes, [x.first for x in memory.variables], sizes)
    np.subtract.at(changes, [x.last + 1 for x in memory.variables], sizes)
    live_bytes = categories.total() + changes[:-1].cumsum()
    moment, peak = int(live_bytes.argmax()), int(peak_bytes[ipu, tile])
    held = zip(memory.variables, sizes.tolist(), strict=True)
    groups = _grouped(((x, size) for x, size in held if size and x.first <= moment <= x.last), peak)
    for group in groups:
        categories[group.category] += group.bytes
    categories[records.GAPS] = peak - categories.total()
    return TileMemory(ipu, tile, peak, dict(categories), groups, moment, live_bytes, sizes)


def _grouped(sized: Iterable[tuple[Variable, int]], peak_bytes: int) -> list[Group]:
    by_cause: dict[str | int, list[tuple[Variable, int]]] = {}
    for number, (x, size) in enumerate(sorted(sized, key=lambda each: -each[1])):
        by_cause.setdefault(number if size >= _LARGE * peak_bytes else x.cause, []).append((x, size))
    groups = [
        Group(
            members[0][0].cause,
            members[0][0].category,
            sum(size for _, size in members),
            [x for x, _ in members],
        )
        for members in by_cause.values()
    ]
    return sorted(groups, key=lambda group: -group.bytes)


def code_bytes_of(memory: Memory, shape: tuple[int, ...]) -> Ints:
    """By [ipu, tile]."""
    rows = (memory.counts.rows[row] for category, row in memory.reserved_rows.items() if category in CODE)
    return PerTile.sum(rows).dense(0, math.prod(shape)).reshape(shape)


def addresses_on(memory: Memory, placement: Placement, tile: int) -> Ints:
    """Of each variable; -1 if the tile holds none of it."""
    column = memory.counts.on_tile(tile)
    sizes = column[[x.bytes_row for x in memory.variables]]
    always = len(sizes) - len(placement.offset_rows)
    reserved = column[list(memory.reserved_rows.values())].sum()
    offsets = placement.counts.on_tile(tile)[placement.offset_rows]
    return np.where(sizes > 0, end_to_end(reserved, sizes[:always], offsets), -1)

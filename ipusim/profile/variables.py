"""Record the memory map: the variables, and their addresses."""

from __future__ import annotations

import math

import numpy as np

from ipusim.dtypes import Ints, describe
from ipusim.profile import records
from ipusim.profile.collector import collector_paused
from ipusim.profile.counts import Counts
from ipusim.profile.execution import step_name, unnamed_origins
from ipusim.profile.notes import Notes
from ipusim.profile.places import layer_of
from ipusim.profile.records import BankNeed, Memory, Placement, Variable
from ipusim.tile import tensor
from ipusim.tile.graph import NO_ORIGIN
from ipusim.tile.memory import CODE, Buffer, MemoryMap
from ipusim.tile.pertile import PerTile
from ipusim.tile.program import Call

_OF_NO_OP = (records.STASHES, records.MODEL_STATE, records.OPTIMIZER_STATE)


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
        module = notes.module(owner if isinstance(owner, tensor.Variable) else None, origin)
        return Variable(
            name=name,
            type=type,
            category=category,
            cause=cause,
            origin=origin,
            always_live=always,
            first=buffer.first,
            last=buffer.last,
            bytes_row=counts.add(buffer.bytes),
            interleaved=interleaved,
            module=module,
            layer=layer_of(module),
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
def record_placement(memory: MemoryMap, tiles: range) -> Placement:
    """Of these tiles alone. An IPU at a time, since a buffer seldom reaches beyond one."""
    per_ipu, counts = memory.graph.target.tiles, Counts()
    parts: list[list[PerTile]] = [[] for _ in memory.temporaries]
    shared: dict[tuple[int, bytes], PerTile] = {}
    bank_needs = []
    for start in tiles[::per_ipu]:
        stop = min(start + per_ipu, tiles.stop)
        here = [n for n, x in enumerate(memory.temporaries) if x.bytes.first < stop and start < x.bytes.end]
        columns = np.array(here, np.int64)
        table = np.array([each[columns] for each, _ in memory.allocated(range(start, stop))])
        addresses = dict(zip(here, table.T, strict=True))
        for first, last, needed in memory.bank_needs(range(start, stop), addresses):
            bank_needs.append(BankNeed(first, last, counts.add(PerTile(start, needed))))
        table -= memory.always_live_bytes[start:stop, None]
        for number, offsets in zip(here, table.T, strict=True):
            size = memory.temporaries[number].bytes
            low, high = max(start, size.first), min(stop, size.end)
            held = offsets[low - start : high - start] * (size.dense(low, high) > 0)
            parts[number].append(shared.setdefault((low, held.tobytes()), PerTile(low, held)))
    return Placement([counts.add(PerTile.sum(each)) for each in parts], counts, bank_needs)


def code_bytes_of(memory: Memory, shape: tuple[int, ...]) -> Ints:
    """By [ipu, tile]."""
    rows = (memory.counts.rows[row] for category, row in memory.reserved_rows.items() if category in CODE)
    return PerTile.sum(rows).dense(0, math.prod(shape)).reshape(shape)

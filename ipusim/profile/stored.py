"""The records as JSON, and back."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sized
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ipusim.errors import Error
from ipusim.profile.counts import Counts
from ipusim.profile.findings import Finding
from ipusim.profile.measured_error import MEMORY_ERROR, MeasuredError
from ipusim.profile.ops import critical_cycles
from ipusim.profile.records import Execution, Memory, Placement, Setup
from ipusim.target import Target

FORMAT = 1
FILE = "profile.json"


@dataclass(frozen=True)
class Detail:
    execution: Execution
    memory: Memory
    placement: Placement


@dataclass(frozen=True)
class _Tiles:
    peak_bytes: list[list[int]]


@dataclass(frozen=True)
class Stored:
    """The keys of profile.json that are read back. The others follow from them."""

    setup: Setup
    target: Target
    replicas: int
    cycles: dict[str, int]
    findings: list[Finding]
    tiles: _Tiles
    detail: Detail
    shards: int = 1
    memory_error: float = MEMORY_ERROR
    measured_error: MeasuredError = MeasuredError("the predictions of ipusim 0.1.0")  # noqa: RUF009


def as_json(record: object) -> Any:
    """In the types that `json.load` would give."""
    return msgspec.json.decode(msgspec.json.encode(record, enc_hook=Counts.packed))


def read(path: str | os.PathLike[str]) -> Stored:
    """From a profile.json, or the folder that holds one."""
    path = Path(path, FILE) if os.path.isdir(path) else Path(path)
    try:
        data = msgspec.json.decode(path.read_text(encoding="utf-8-sig"))
        if not isinstance(data, dict) or not {"format", "cycles", "fits"} <= data.keys():
            raise ValueError("it is other JSON")
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']!r}, and this ipusim reads format {FORMAT}")
        data["target"] = asdict(Target.restored(msgspec.convert(data.get("target"), dict[str, Any])))
        stored = msgspec.convert(data, Stored, dec_hook=lambda _, packed: Counts.unpacked(packed))
        _check(stored)
    except OSError as error:
        raise Error(f"cannot read the profile {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.MsgspecError, Error) as error:
        raise Error(f"{path} is not a whole ipusim profile: {error}") from None
    return stored


def _check(stored: Stored) -> None:
    """The types are right already. Here, every number that points at something must find it."""
    execution, memory, placement = stored.detail.execution, stored.detail.memory, stored.detail.placement
    steps, variables, real, shards = execution.steps, memory.variables, stored.tiles.peak_bytes, stored.shards
    if {len(row) for row in real} != {stored.target.tiles} or min(stored.replicas, shards) < 1:
        raise ValueError("its tiles do not match its target")
    ipus = real[::shards]
    if len(real) % shards or (shards > 1 and np.shape(execution.shard_bytes) != (len(ipus), shards, shards)):
        raise ValueError("its IPUs do not divide into its shards")
    if critical_cycles(steps).to_dict() != stored.cycles:
        raise ValueError("its steps do not add up to its cycles")
    if (
        not execution.blocks
        or len(memory.moments_by_ipu) != len(ipus)
        or not all(step.ipus for step in steps)
    ):
        raise ValueError("its program is missing")
    if not sum(not x.always_live for x in variables) <= len(placement.offset_rows) <= len(variables):
        raise ValueError("its addresses do not match its variables")
    rows = (row for s in steps for row in (s.compute_row, s.sent_row, s.received_row, s.external_row))
    _within("a row of counts", rows, execution.counts.rows)
    rows = (row for each in ([x.bytes_row for x in variables], memory.reserved_rows.values()) for row in each)
    _within("a row of counts", rows, memory.counts.rows)
    _within("a row of counts", placement.offset_rows, placement.counts.rows)
    _within("a row of counts", (x.bytes_row for x in placement.bank_needs), placement.counts.rows)
    ends = (row.end - 1 for part in (execution, memory, placement) for row in part.counts.rows if row.end)
    _within("a tile", ends, range(len(ipus) * stored.target.tiles))
    _within("a variable", (number for s in steps for number in s.variables), variables)
    lives = [(x.first, x.last) for each in (variables, placement.bank_needs) for x in each]
    _within("a moment", (moment for life in lives for moment in life), memory.moments)
    if any(first > last for first, last in lives):
        raise ValueError("a variable's life ends before it begins")
    _within("a moment", (moment for each in memory.moments_by_ipu for moment in each), memory.moments)
    _within("an IPU", (ipu for each in (steps, execution.blocks) for x in each for ipu in x.ipus), ipus)
    _within("an IPU", (ipu for s in steps for link in s.links for ipu in link[:2]), ipus)
    for number, block in enumerate(execution.blocks):
        _within("a step", (-1 if x.step is None else x.step for x in block.events if x.block is None), steps)
        _within("a block", (x.block for x in block.events if x.block is not None), range(number))


def _within(what: str, numbers: Iterable[int], things: Sized) -> None:
    if not all(0 <= number < len(things) for number in numbers):
        raise ValueError(f"it refers to {what} that it lacks")

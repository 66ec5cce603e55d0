"""A sweep's CSV file, and the record beside it that lets the sweep resume.

The CSV says which points are finished. The record says what each was computed from, and keeps the figures
exact when a spreadsheet rounds them.
"""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import msgspec

from ipusim.compiler.kinds import CountByGlob
from ipusim.compiler.options import SCHEMA, Options
from ipusim.errors import Error, listed
from ipusim.explore.sweep import released
from ipusim.explore.sweep.grid import Grid, Point, meaning, text
from ipusim.explore.sweep.point import Result, compiler, digest, fingerprints
from ipusim.files import replacing, write_csv

FORMAT = 1
_AFRESH = "write to another file, or delete this one to start afresh"


@dataclass(frozen=True)
class _Entry:
    point: Point
    inputs: dict[str, str]  # fingerprints of the model, the compiler and the options
    result: Result
    globs: tuple[str, ...] = ()  # in their order, which fingerprints leave out


@dataclass(frozen=True)
class _Record:
    sweep_format: int
    entries: list[_Entry]
    probes: dict[str, Result] = field(default_factory=dict)  # by `probe_key`


def record_path(table: Path) -> Path:
    return table.with_name(f"{table.name}.json")


def probe_key(options: Options) -> str:
    """The model and the compiler are those of the finished rows, without which no probe is kept."""
    return digest((fingerprints(options), _ordered_globs(options)))


class Table:
    def __init__(
        self, path: Path, grid: Grid, tasks: Mapping[Point, Options], model: Mapping[str, str]
    ) -> None:
        """`model` has the parcel's fingerprints."""
        common = {**model, "compiler": compiler()}
        self._inputs = {point: common | fingerprints(options) for point, options in tasks.items()}
        self._globs = {point: _ordered_globs(options) for point, options in tasks.items()}
        self._tasks = tasks
        self._path, self._record = path, record_path(path)
        self._columns, self._points = grid.columns, grid.points
        self._headings = [*grid.names, *grid.columns]
        self._last_seen = _contents(self._record)
        self.probes: dict[str, Result] = {}
        """The profiles behind the sweep's notes. `finished` reads them, and `save` writes them."""

    def finished(self) -> dict[Point, Result]:
        """The rows of an earlier run that hold results. Refuses a file that this sweep must not replace."""
        record = self._read_record()
        entries = {_key(entry.point): entry for entry in record.entries}
        points = {_key(point): point for point in self._points}
        results = {}
        for line, labels, cells in self._rows():
            where = f"line {line} of {self._path}"
            if not any(cells[:-1]):
                continue
            if not entries:
                raise Error(
                    f"{self._path} cannot be resumed without {self._record.name} beside it; {_AFRESH}"
                )
            entry = entries.get(_key(labels))
            if not entry or not all(map(_agrees, cells, entry.result.cells(self._columns).values())):
                raise Error(f"{where} is not what the sweep wrote; delete that row, or write to another file")
            if (point := points.get(_key(labels))) is None:
                setting = " ".join(f"{x}={label}" for x, label in zip(self._headings, labels, strict=False))
                raise Error(f"{where} holds {setting}, which this sweep leaves out; include it, {_AFRESH}")
            old, new = entry.inputs, self._inputs.get(point, {})
            is_current, stored = True, old.get("optimizer")
            if new.get("optimizer", stored) != stored and released.is_same_optimizer(
                self._tasks[point], stored
            ):
                is_current = released.is_same_program(self._tasks[point], stored)
                old = old | {"optimizer": new["optimizer"]}
            if old.get("target") != new.get("target") and released.is_same_target(
                self._tasks.get(point), old.get("target")
            ):
                old, new = ({**each, "target": ""} for each in (old, new))
            if changed := [name for name in old | new if old.get(name) != new.get(name)]:
                cause = f"differs in: {listed(changed)}" if new else "has options that are refused"
                raise Error(f"{self._path} is from another sweep, and this one {cause}; {_AFRESH}")
            if (
                is_current and entry.globs == self._globs[point]
            ):  # else it is the same sweep, but the row is stale
                results[point] = entry.result
        self.probes = record.probes if results else {}
        return results

    def save(self, results: Mapping[Point, Result]) -> None:
        if _contents(self._record) != self._last_seen:
            raise Error(f"another sweep is writing {self._path}")
        points = [point for point in self._points if point in results]
        entries = [
            _Entry(x, self._inputs[x], results[x], self._globs[x]) for x in points if not results[x].error
        ]
        probes = {key: result for key, result in self.probes.items() if not result.error}
        # The record goes first, so that wherever a kill strikes it covers every row.
        self._last_seen = msgspec.json.encode(_Record(FORMAT, entries, probes))
        with replacing(self._record) as scratch:
            scratch.write_bytes(self._last_seen)
        rows = ([*point, *results[point].cells(self._columns).values()] for point in points)
        write_csv(
            self._path, self._headings, ([text(x) if isinstance(x, bool) else x for x in r] for r in rows)
        )

    def _read_record(self) -> _Record:
        if not self._last_seen:
            return _Record(FORMAT, [])
        try:
            table = msgspec.json.decode(self._last_seen, type=dict)
            if (version := table.get("sweep_format", FORMAT)) != FORMAT:
                raise Error(f"{self._record} is sweep format {version!r}, and this ipusim reads {FORMAT}")
            return msgspec.convert(table, _Record)
        except msgspec.DecodeError:
            raise Error(f"{self._record} is in the way, and is no sweep's record; {_AFRESH}") from None

    def _rows(self) -> list[tuple[int, list[str], list[str]]]:
        """The line, the labels and the result's cells of each."""
        try:
            reader = csv.reader(io.StringIO(_contents(self._path).decode("utf-8-sig"), newline=""))
            rows = [(reader.line_num, _trimmed(row)) for row in reader if _trimmed(row)]
        except (UnicodeDecodeError, csv.Error):
            raise Error(f"{self._path} is not a CSV file in UTF-8; save it as one, {_AFRESH}") from None
        if not rows:
            return []
        (_, headings), *rows = rows
        count = len(self._columns)
        varied = len(headings) - count
        if headings[-count:] == self._headings[-count:] and not any(
            any(row[varied : len(headings) - 1]) for _, row in rows
        ):
            return []  # a sweep's table, whatever it varied, without one result to lose
        if list(map(meaning, headings)) != list(map(meaning, self._headings)):
            raise Error(
                f"{self._path} starts with {','.join(headings)[:200]!r}, and not with this sweep's headings "
                f"separated by commas, {','.join(self._headings)!r}; {_AFRESH}"
            )
        if long := [line for line, row in rows if len(row) > len(headings)]:
            raise Error(f"line {long[0]} of {self._path} has more cells than there are headings")
        return [(line, row[:varied], (row[varied:] + [""] * count)[:count]) for line, row in rows]


def _ordered_globs(options: Options) -> tuple[str, ...]:
    tables = (getattr(options, name) for name, x in SCHEMA.items() if isinstance(x.kind, CountByGlob))
    return tuple(glob for table in tables if len(table) > 1 for glob in table)


def _contents(path: Path) -> bytes:
    if not path.exists():
        return b""
    if not path.is_file():
        raise Error(f"{path} is not a file")
    try:
        return path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def _key(point: Point | Sequence[str]) -> tuple[str | float, ...]:
    return tuple(map(meaning, point))


def _trimmed(row: Sequence[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _agrees(cell: str, value: object) -> bool:
    """To as many digits as the cell shows."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return cell.lower() == text(value)
    try:
        shown = Decimal(cell.replace(",", ""))
        return abs(shown - Decimal(repr(value))) <= Decimal("0.5").scaleb(int(shown.as_tuple().exponent))
    except (ArithmeticError, ValueError):
        return False

"""Read a table of measurements.

The file is UTF-8, separated by commas, semicolons or tabs. Decimals take a point. They may take a comma if
all do, and one of them cannot be read as thousands, as 1,258 can.
"""

from __future__ import annotations

import csv
import difflib
import io
import json
import math
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ipusim.errors import Error, listed, unknown

PUBLISHED = Path(__file__).with_name("published.csv")
_NEEDED = ("id", "target", "kind", "workload", "metric", "value", "unit")
_KINDS = (
    "attention",
    "collective",
    "conv",
    "elementwise",
    "exchange",
    "host",
    "link",
    "matmul",
    "model",
    "reduce",
    "streaming",
    "sync",
)
_USES = ("score", "context")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")


@dataclass(frozen=True)
class Measurement:
    id: str
    target: str
    kind: str
    workload: dict[str, Any]
    metric: str
    value: float | None  # None asks for the prediction alone
    unit: str
    use: str = "score"  # or "context", which does not count towards the errors
    source: str = ""

    @property
    def is_scored(self) -> bool:
        """A verdict on memory is right or wrong, and has no error."""
        return self.use == "score" and bool(self.value) and self.metric != "fits"

    @property
    def fitted(self) -> bool | None:
        """Whether the workload fitted the tiles' memory. What was measured did."""
        return None if self.value is None else self.metric != "fits" or bool(self.value)

    def is_of(self, family: str) -> bool:
        return fnmatchcase(self.id, family)


def read_measurements(path: str | os.PathLike[str] | None = None) -> list[Measurement]:
    """From a CSV file, or the published ones."""
    path = PUBLISHED if path is None else Path(path)
    try:
        return _parsed(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"cannot read {path}: it is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except (csv.Error, Error) as error:
        raise Error(f"cannot read {path}: {error}") from None


def _parsed(text: str) -> list[Measurement]:
    """The heading is the first line that names the workload column, and it shows the delimiter."""
    lines = io.StringIO(text).readlines()
    heading = re.compile(r"""(^|[,;\t|])[\s"]*workload[\s"]*([,;\t|]|$)""", re.IGNORECASE)
    start, found = next(((n, m) for n, line in enumerate(lines) if (m := heading.search(line))), (0, None))
    if not found:
        raise Error(f"no line has the column names {listed(_NEEDED)}")
    reader = csv.reader(lines[start:], delimiter=found[1] or found[2] or ",", skipinitialspace=True)
    names = [name.strip().lower() for name in next(reader)]
    for name in (*_NEEDED, "use"):
        if names.count(name) > 1 or (name not in names and name in _NEEDED):
            raise Error(f"it needs one column named {name!r}; line {start + 1} has {listed(names)}")
    table = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    column = names.index("value")
    decimal = _decimal_mark([cells[column] for _, cells in table if column < len(cells)])
    rows = []
    for line, cells in table:
        try:
            if any(cells[len(names) :]):
                raise Error(f"it has {len(cells)} cells for {len(names)} columns; quote cells with commas")
            if any(cells):
                rows.append(_row(dict(zip(names, cells + [""] * len(names), strict=False)), decimal))
        except Error as error:
            raise Error(f"line {line}: {error}") from None
    if not rows:
        raise Error("it has no rows")
    return rows


def _decimal_mark(values: list[str]) -> str:
    """A comma, if no value has a point and some comma cannot be one that marks thousands."""
    is_comma = any("," in value and not _THOUSANDS.fullmatch(value) for value in values)
    return "," if is_comma and not any("." in value for value in values) else "."


def _kind(kind: str) -> str:
    """Any label makes a group of errors, so a slip of the pen would quietly split one."""
    if kind not in _KINDS and difflib.get_close_matches(re.sub(r"[\W_]", "", kind), _KINDS, cutoff=0.75):
        raise unknown("kind", kind, _KINDS)
    return kind


def _row(cells: dict[str, str], decimal: str) -> Measurement:
    if empty := [name for name in _NEEDED if not cells[name] and name != "value"]:
        raise Error(f"it has no {listed(empty)}")
    try:
        workload = json.loads(cells["workload"])
    except (ValueError, RecursionError) as error:
        raise Error(f"the workload is not JSON: {error}") from None
    if not isinstance(workload, dict):
        raise Error('the workload must be a JSON object, such as {"op": "matmul", ...}')
    if (use := cells.get("use", "").lower() or "score") not in _USES:
        raise unknown("use", use, _USES)
    value = cells["value"].replace(decimal, ".")
    if value and not (_NUMBER.fullmatch(value) and math.isfinite(float(value))):
        raise Error(f"the value {cells['value']!r} must be a plain number, such as 1234{decimal}5")
    target, kind, metric, unit = (cells[name] for name in ("target", "kind", "metric", "unit"))
    measured = float(value) if value else None
    return Measurement(
        cells["id"],
        target,
        _kind(kind.lower()),
        workload,
        metric.lower(),
        measured,
        unit,
        use,
        cells.get("source", ""),
    )

"""A compilation's options as TOML, and back. docs/guides/fit.md describes the format."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from ipusim.compiler.option_objects import check_keys
from ipusim.compiler.options import SCHEMA
from ipusim.compiler.schema import PythonOnly
from ipusim.errors import Error

FORMAT = 2


class Stored(NamedTuple):
    options: dict[str, Any]
    needs: list[str]  # the options that only Python can express


def options_as_toml(options: Mapping[str, Any]) -> str:
    entries: dict[str, Any] = {"format": FORMAT}
    for name, value in options.items():
        try:
            entries[name] = SCHEMA[name].kind.to_toml(value)
        except PythonOnly:
            entries.setdefault("needs", []).append(name)
    return tomli_w.dumps(entries)


def read_options(path: str | os.PathLike[str]) -> Stored:
    try:
        return _stored(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise Error(f"cannot read the plan {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"cannot read the plan {path}: a TOML file must be saved as UTF-8") from None
    except (tomllib.TOMLDecodeError, Error) as error:
        raise Error(f"cannot read the plan {path}: {error}") from None


def _stored(table: dict[str, Any]) -> Stored:
    if "format" not in table:
        raise Error(f"it does not start with `format = {FORMAT}`; `ipusim fit -o` writes plans")
    if (version := table.pop("format")) not in (1, FORMAT):
        raise Error(f"this is plan format {version!r}, and this ipusim reads only up to `format = {FORMAT}`")
    if not isinstance(needs := table.pop("needs", []), list):
        raise Error(f"needs must be a list of options, not {needs!r}")
    check_keys("option", [*table, *map(str, needs)], SCHEMA)
    if version == 1 and "optimizer" in (*table, *needs):
        _spell_out_format_1(table)
    options = {name: SCHEMA[name].kind.from_toml(name, entry) for name, entry in table.items()}
    for name, value in options.items():
        SCHEMA[name].check(SCHEMA[name].kind.normal(value))
    return Stored(options, needs)


def _spell_out_format_1(table: dict[str, Any]) -> None:
    """Its defaults for training were PopART's. Today's would need more memory, or refuse the plan."""
    if table.get("pipeline") and table.get("accumulation", 1) == 1:
        table.setdefault("stale_weights", True)
    optimizer = {"name": given} if isinstance(given := table.get("optimizer"), str) else given
    if isinstance(optimizer, dict):
        of_sgd = {"separate_accumulator": False} if optimizer.get("name") == "sgd" else {}
        table["optimizer"] = {"float_accumulators": False} | of_sgd | optimizer

"""A compilation's options as TOML in UTF-8, and back. Each key but `format` and `needs` is an option.

    format = 2
    precision = "half"
    ipus = 2
    split = ["encoder/layer6/attention/query"]
    needs = ["loss"]          # options that only Python can express; they are given again beside the plan

    [target]                  # a built-in base, an optional name, and the fields that differ from the base
    base = "gc200"
    tiles = 736

    [optimizer]               # its name, and the keywords that differ from its defaults
    name = "adam"
    lr = { tunable = 0.001 }  # Tunable(0.001)

`loss` is a tensor's name, or a table with the `name` "cross-entropy" or "mse" and that loss's keywords.

Format 1 has the same keys, and other defaults: an optimiser has `float_accumulators = false`, SGD has
`separate_accumulator = false`, and a pipeline that trains without accumulation has `stale_weights = true`.
"""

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

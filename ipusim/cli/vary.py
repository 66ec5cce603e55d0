"""Turn `--vary NAME=A,B,C` into a sweep's grid. A value means what it would after the flag of that name."""

import csv
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ipusim.cli.flags import FLAGS, LOAD, SET, Typed, files_of, keywords_of
from ipusim.cli.overwriting import File
from ipusim.compiler.kinds import ByName, SwitchOrMode, parsed
from ipusim.compiler.options import SCHEMA
from ipusim.decoder.either import has_lengths
from ipusim.errors import Error
from ipusim.explore.sweep.grid import DEFAULT, OPTIONS, Axis, Grid, Label, by_label, resolve, varies_lengths

_FIXED = (SCHEMA["dims"].flag.name, SET.name, LOAD.name)  # dimensions and fields vary under their own names
_NAMES = [name for name in dict.fromkeys([*OPTIONS, *FLAGS]) if name not in _FIXED]
_KINDS = {option.flag.name: option.kind for option in SCHEMA.values()}
_TRUTHS = dict.fromkeys(["true", "on", "yes", "1"], True) | dict.fromkeys(["false", "off", "no", "0"], False)


def is_of_decoder(texts: Sequence[str], typed: Typed) -> bool:
    return has_lengths(typed) or varies_lengths(map(_name, texts))


def grid_of(texts: Sequence[str], typed: Typed, dims: Collection[str], decodes: bool = False) -> Grid:
    axes = [_axis(text, dims, decodes) for text in texts]
    return Grid(axes, lambda varied: keywords_of(_changed(typed, varied)), decodes)


def grid_files(grid: Grid, typed: Typed) -> list[File]:
    """Those that any point reads."""
    changes = ({x.key: value} for x in grid.axes if x.kind == "option" for value in x.values.values())
    return [file for varied in ({}, *changes) for file in files_of(_changed(typed, varied))]


def _name(text: str) -> str:
    return text.partition("=")[0].strip().removeprefix("--")


def _axis(text: str, dims: Collection[str], decodes: bool) -> Axis:
    _, equals, listing = (each.strip() for each in text.partition("="))
    if not equals:
        raise Error(f"--vary takes NAME=VALUE,VALUE,..., not {text!r}")
    kind, key = resolve(name := _name(text), dims, decodes, _NAMES)
    cells = [cell.strip() for row in csv.reader(listing.splitlines(), skipinitialspace=True) for cell in row]
    if "" in cells:
        raise Error(f"--vary {name} has an empty value")
    values: list[object]
    if kind == "option":
        key = SCHEMA[key].flag.name if key in SCHEMA else key
        values = [_as_typed(f"--vary {name}", key, cell) for cell in cells]
    else:
        numbers = [parsed(f"--vary {name}", cell, int if kind == "dim" else float) for cell in cells]
        values = [int(x) if x % 1 == 0 else x for x in numbers]
    labels: list[Label] = [
        x if isinstance(x, int | float) and cell != DEFAULT else cell
        for cell, x in zip(cells, values, strict=True)
    ]
    return Axis(name, kind, key, by_label(name, zip(labels, values, strict=True)))


def _as_typed(where: str, flag: str, cell: str) -> object:
    """None is the default."""
    kind = FLAGS[flag].type
    if cell == DEFAULT:
        return None
    if kind is list:
        return cell.split("+")
    if kind is not bool:
        return parsed(where, cell, kind)
    if cell.lower() not in _TRUTHS and not isinstance(_KINDS.get(flag), SwitchOrMode):
        raise Error(f"{where} takes true or false, not {cell!r}")
    return _TRUTHS.get(cell.lower(), cell)


def _changed(typed: Typed, varied: Mapping[str, Any]) -> Typed:
    """An entry of a table by name, such as one input's shape, leaves the others."""
    tables = (flag for flag in varied if isinstance(_KINDS.get(flag), ByName))
    return {**typed, **varied, **{flag: [*(typed[flag] or ()), *(varied[flag] or ())] for flag in tables}}

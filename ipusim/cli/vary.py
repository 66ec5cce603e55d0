"""Turn `--vary NAME=A,B,C` into a sweep's grid. A value means what it would after the flag of that name."""

import csv
import inspect
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from ipusim.cli.flags import compile_keywords, option_files, parsed, target_or_planned
from ipusim.cli.overwriting import File
from ipusim.compiler.options import Options
from ipusim.errors import Error
from ipusim.explore.sweep.grid import DEFAULT, OPTIONS, Axis, Grid, Label, by_label, resolve

_TARGET_FLAGS = inspect.signature(target_or_planned).parameters
_COMPILE_FLAGS = inspect.signature(compile_keywords).parameters
_FLAGS = {**_TARGET_FLAGS, **_COMPILE_FLAGS}
_NAMES = [name for name in dict.fromkeys([*OPTIONS, *_FLAGS]) if name not in ("dim", "overrides")]
_TRUTHS = {
    "true": True,
    "on": True,
    "yes": True,
    "1": True,
    "false": False,
    "off": False,
    "no": False,
    "0": False,
}


def given_flags(**flags: Any) -> dict[str, Any]:
    """The compile flags as they were typed, since each point changes some before they are combined."""
    return flags


given_flags.__dict__["__signature__"] = inspect.Signature(list(_FLAGS.values()))


def grid_of(texts: Sequence[str], flags: Mapping[str, Any], dims: Collection[str]) -> Grid:
    return Grid([_axis(text, dims) for text in texts], lambda varied: _keywords(dict(flags), varied))


def grid_files(grid: Grid, flags: Mapping[str, Any]) -> list[File]:
    """The targets and plans that any point reads."""
    varied = (axis for axis in grid.axes if axis.kind == "option" and axis.key in ("target", "plan"))
    named = (option_files(**{axis.key: each}) for axis in varied for each in axis.values.values())
    return [*option_files(flags["target"], flags["plan"]), *chain.from_iterable(named)]


def _axis(text: str, dims: Collection[str]) -> Axis:
    name, equals, listing = (each.strip() for each in text.partition("="))
    if not equals:
        raise Error(f"--vary takes NAME=VALUE,VALUE,..., not {text!r}")
    kind, key = resolve(name := name.removeprefix("--"), dims, _NAMES)
    key = _flag_for(key) if kind == "option" else key
    cells = [cell.strip() for row in csv.reader(listing.splitlines(), skipinitialspace=True) for cell in row]
    if "" in cells:
        raise Error(f"--vary {name} has an empty value")
    values: list[object]
    if kind == "option":
        values = [_option(f"--vary {name}", key, cell) for cell in cells]
    else:
        numbers = [parsed(f"--vary {name}", cell, int if kind == "dim" else float) for cell in cells]
        values = [int(x) if x % 1 == 0 else x for x in numbers]
    labels: list[Label] = [
        x if isinstance(x, int | float) and cell != DEFAULT else cell
        for cell, x in zip(cells, values, strict=True)
    ]
    return Axis(name, kind, key, by_label(name, zip(labels, values, strict=True)))


def _flag_for(keyword: str) -> str:
    """The flag of a list is given once for each item, so its name is in the singular."""
    singulars = (keyword, keyword.removesuffix("s"), keyword.removesuffix("es"), keyword.removesuffix("ed"))
    return next((name for name in singulars if name in _FLAGS), keyword)


def _option(where: str, key: str, cell: str) -> object:
    """None is the default."""
    kind = _type(key)
    if cell == DEFAULT:
        return None
    if kind is list:
        return cell.split("+")
    if kind is bool and cell.lower() in _TRUTHS:
        return _TRUTHS[cell.lower()]
    if kind is bool and Options.__annotations__.get(key, "bool") == "bool":
        raise Error(f"{where} takes true or false, not {cell!r}")
    return parsed(where, cell, kind) if kind in (int, float) else cell


def _type(key: str) -> Any:
    if key not in _FLAGS:
        default = getattr(Options(), key)
        return list if default == () else type(default)
    kind = get_args(_FLAGS[key].annotation)[0]
    if get_origin(kind) is UnionType:
        kind = next(each for each in get_args(kind) if each is not NoneType)
    return get_origin(kind) or kind


def _keywords(flags: dict[str, Any], varied: Mapping[str, Any]) -> dict[str, Any]:
    flagless = {name: value for name, value in varied.items() if name not in _FLAGS}
    for name, value in varied.items():
        if name in ("shape", "fix"):  # the other inputs keep theirs
            flags[name] = [*(flags[name] or ()), *(value or ())]
        elif name in _FLAGS:
            flags[name] = _FLAGS[name].default if value is None else value
    target = target_or_planned(**{name: flags[name] for name in _TARGET_FLAGS})
    keywords = compile_keywords(**{name: flags[name] for name in _COMPILE_FLAGS})
    return {"target": target, **keywords, **flagless}

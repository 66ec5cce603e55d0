"""A compilation's options as TOML, and back. docs/fit.md describes the format."""

import inspect
import os
import tomllib
from collections.abc import Collection, Mapping, Set
from dataclasses import fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from ipusim import optim
from ipusim.errors import Error, unknown
from ipusim.optim import Optimizer, Tunable
from ipusim.optim.losses import CrossEntropy, MeanSquaredError
from ipusim.target import Target
from ipusim.target.target import builtin_names

FORMAT = 2
_LOSSES = {"cross-entropy": CrossEntropy, "mse": MeanSquaredError}
_CONSTANTS = [each.name for each in fields(Target) if each.metadata]


class Stored(NamedTuple):
    options: dict[str, Any]
    needs: list[str]  # the options that only Python can express


def options_as_toml(options: Mapping[str, Any]) -> str:
    entries: dict[str, Any] = {"format": FORMAT}
    for name, option in options.items():
        try:
            entries[name] = _plain(option)
        except _NoText:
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
    from ipusim.compiler.options import Options  # which reads plans

    if "format" not in table:
        raise Error(f"it does not start with `format = {FORMAT}`; `ipusim fit -o` writes plans")
    if (version := table.pop("format")) not in (1, FORMAT):
        raise Error(f"this is plan format {version!r}, and this ipusim reads only up to `format = {FORMAT}`")
    needs, defaults = table.pop("needs", []), _fields(Options())
    if not isinstance(needs, list):
        raise Error(f"needs must be a list of options, not {needs!r}")
    _check_keys("option", [*table, *map(str, needs)], defaults)
    if version == 1 and "optimizer" in (*table, *needs):
        _spell_out_format_1(table)
    return Stored({name: _option(name, entry, defaults[name]) for name, entry in table.items()}, needs)


def _spell_out_format_1(table: dict[str, Any]) -> None:
    """Its defaults for training were PopART's. Today's would need more memory, or refuse the plan."""
    if table.get("pipeline") and table.get("accumulation", 1) == 1:
        table.setdefault("stale_weights", True)
    optimizer = {"name": given} if isinstance(given := table.get("optimizer"), str) else given
    if isinstance(optimizer, dict):
        of_sgd = {"separate_accumulator": False} if optimizer.get("name") == "sgd" else {}
        table["optimizer"] = {"float_accumulators": False} | of_sgd | optimizer


def _option(name: str, entry: Any, default: object) -> Any:
    match name, entry:
        case "target" | "optimizer", str():
            return _option(name, {"base" if name == "target" else "name": entry}, default)
        case "target", {"base": str()}:
            return _target(dict(entry))
        case "optimizer", {"name": str(kind), **keywords}:
            return _built(type(optim.by_name(kind)), _tunables(keywords))
        case "loss", {"name": str(kind), **keywords}:
            _check_keys("loss", [kind], _LOSSES)
            return _built(_LOSSES[kind], {str(key): None if x is False else x for key, x in keywords.items()})
        case "loss", str():
            return entry
        case "target" | "optimizer" | "loss", _:
            raise Error(f"[{name}] must be a table with a {'base' if name == 'target' else 'name'}")
        case "loss_scaling" | "trips", _:
            return _tunables(entry)
    if isinstance(default, bool) and name != "recompute" and not isinstance(entry, bool):
        raise Error(f"{name} must be true or false, not {entry!r}")
    if default == {} and not isinstance(entry, dict):
        raise Error(f"{name} must be a table, not {entry!r}")
    if default == () and not isinstance(entry, list | str | dict):
        raise Error(f"{name} must be a list, not {entry!r}")
    return entry


def _target(constants: dict[Any, Any]) -> Target:
    base, name = constants.pop("base"), constants.pop("name", None)
    _check_keys("base", [base], builtin_names())
    _check_keys("target field", constants, _CONSTANTS)
    return replace(Target.load(base, **constants), name=str(name or base))


def _built(kind: type, keywords: Mapping[str, Any]) -> Any:
    _check_keys(f"{kind.__name__} keyword", keywords, _defaults(kind))
    if not isinstance(keywords.get("overrides", {}), dict):
        raise Error("the optimiser's overrides must be a table")
    return kind(**keywords)


def _check_keys(kind: str, keys: Collection[str], known: Collection[str]) -> None:
    if strange := [key for key in keys if key not in known]:
        raise unknown(kind, strange[0], known)


def _tunables(entry: Any) -> Any:
    if isinstance(entry, dict):
        is_tunable = list(entry) == ["tunable"]
        return Tunable(entry["tunable"]) if is_tunable else {key: _tunables(x) for key, x in entry.items()}
    return list(map(_tunables, entry)) if isinstance(entry, list) else entry


class _NoText(Exception):
    """An option that only Python can express."""


def _plain(option: Any) -> Any:
    """In the types of TOML."""
    match option:
        case bool() | str():
            return option
        case np.ndarray() | np.generic():
            if not option.size:  # a list would lose its shape
                raise _NoText
            return _plain(option.tolist())
        case Integral():
            return int(option)
        case Real():
            return float(option)
        case Tunable():
            return {"tunable": _plain(option.value)}
        case Target():
            return _target_table(option)
        case Optimizer():
            return _optimizer_table(option)
        case Mapping():
            return {key: _plain(each) for key, each in option.items()}
        case Collection():
            return list(map(_plain, sorted(option) if isinstance(option, Set) else option))
    for name, kind in _LOSSES.items():
        if type(option) is kind:
            changed = {key: x for key, x in _fields(option).items() if x != _defaults(kind)[key]}
            return _plain({"name": name} | {key: False if x is None else x for key, x in changed.items()})
    raise _NoText


def _target_table(target: Target) -> dict[str, Any]:
    """As its differences from the nearest built-in chip, so that it needs no other file."""
    changes = {
        base.name: {
            key: getattr(target, key) for key in _CONSTANTS if getattr(target, key) != getattr(base, key)
        }
        for base in map(Target.load, builtin_names())
    }
    base = target.name if target.name in changes else min(changes, key=lambda name: len(changes[name]))
    return {"base": base, **({} if target.name == base else {"name": target.name}), **changes[base]}


def _optimizer_table(optimizer: Optimizer) -> dict[str, Any]:
    kind = type(optimizer)
    if kind is Optimizer or getattr(optim, kind.__name__, None) is not kind:
        raise _NoText
    rule, defaults = vars(optimizer.rule), _defaults(kind)

    def keywords(values: Mapping[str, Any]) -> dict[str, Any]:
        renamed = {**values, "rho": values.get("alpha")}
        if "beta1" in values:
            renamed["betas"] = values["beta1"], values["beta2"]
        return {key: renamed[key] for key in defaults if renamed.get(key) is not None}

    switches = {
        "decoupled_weight_decay": rule.get("decoupled"),
        "separate_accumulator": not rule.get("combined"),
        "float_accumulators": None if optimizer.widen_long_sums else optimizer.accum_type is not None,
        "initial_accumulator_value": rule.get("initial"),
        "centered": getattr(rule.get("mode"), "name", "").startswith("CENTERED"),
        "overrides": {glob: keywords(values) for glob, values in optimizer.overrides.items()} or None,
    }
    given = {
        key: x for key, x in keywords({**rule, **switches, **optimizer.values}).items() if x != defaults[key]
    }
    if kind(**given) != optimizer:
        raise _NoText
    return {"name": kind.__name__.lower(), **_plain(given)}


def _defaults(kind: type) -> dict[str, Any]:
    parameters = inspect.signature(kind).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is not each.VAR_KEYWORD}


def _fields(instance: Any) -> dict[str, Any]:
    return {each.name: getattr(instance, each.name) for each in fields(instance)}

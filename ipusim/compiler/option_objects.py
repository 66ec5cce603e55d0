"""The kinds of option whose values are objects: the chip, the loss, the optimiser and its scalars."""

import inspect
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ipusim import optim
from ipusim.compiler.kinds import parsed
from ipusim.compiler.schema import Flag, Kind, PythonOnly, plain
from ipusim.errors import Error, unknown
from ipusim.optim import Optimizer, Tunable
from ipusim.optim.losses import CrossEntropy, Loss, MeanSquaredError
from ipusim.optim.values import Hyper
from ipusim.target import CONSTANTS, Target, builtin_names

_LOSSES = {"cross-entropy": CrossEntropy, "mse": MeanSquaredError}


class TargetKind(Kind):
    expected, metavar = "a chip's name, a TOML file or an ipusim.Target", "CHIP"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, str | os.PathLike | Target)

    def to_toml(self, value: Any) -> Any:
        """As its differences from the nearest built-in chip, so that it needs no other file."""
        target = Target.load(value)
        base = Target.load(target.name) if target.name in builtin_names() else target.nearest_builtin()
        label = {} if target.name == base.name else {"name": target.name}
        return {"base": base.name, **label, **target.changes_from(base)}

    def from_toml(self, name: str, entry: Any) -> Target:
        base, constants = _headed(name, entry, "base")
        label = constants.pop("name", base)
        check_keys("base", [base], builtin_names())
        check_keys("target field", constants, CONSTANTS)
        return replace(Target.load(base, **constants), name=str(label))


class LossKind(Kind):
    metavar = "LOSS"
    companions = (Flag("class_axis", int, "N", "The axis of cross-entropy's classes", "the last"),)

    def check(self, name: str, value: Any) -> None:
        if not isinstance(value, str | Loss):
            raise Error(f"{name} is a tensor's name, a CrossEntropy or a MeanSquaredError, not {value!r}")

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        (kind, _, output), axis = (typed or "").partition(":"), companions["class_axis"]
        if axis is not None and kind != "cross-entropy":
            raise Error("--class-axis is for --loss cross-entropy; give that too")
        keywords = {} if axis is None else {"axis": axis}
        return _LOSSES[kind](output or None, **keywords) if kind in _LOSSES else typed

    def to_toml(self, value: Any) -> Any:
        """TOML has no None, so false stands for it."""
        for name, kind in _LOSSES.items():
            if type(value) is kind:
                changed = {key: x for key, x in vars(value).items() if x != getattr(kind(), key)}
                return plain({"name": name} | {key: False if x is None else x for key, x in changed.items()})
        return plain(value)

    def from_toml(self, name: str, entry: Any) -> Any:
        if isinstance(entry, str):
            return entry
        kind, keywords = _headed(name, entry, "name")
        check_keys("loss", [kind], _LOSSES)
        return _built(_LOSSES[kind], {key: None if x is False else x for key, x in keywords.items()})


class OptimizerKind(Kind):
    metavar = "NAME"
    companions = (Flag("lr", float, "RATE", "The optimiser's learning rate"),)

    def check(self, name: str, value: Any) -> None:
        if not isinstance(value, Optimizer):
            raise Error(f"{name} must come from ipusim.optim, such as SGD(lr=0.1), not {value!r}")

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        if not typed:
            raise Error("--lr is for training; give --optimizer too")
        return optim.by_name(typed, companions["lr"])

    def to_toml(self, value: Any) -> Any:
        if value.name is None:
            raise PythonOnly
        return {"name": value.name, **plain(_to_tables(value.keywords))}

    def from_toml(self, name: str, entry: Any) -> Any:
        kind, keywords = _headed(name, entry, "name")
        if not isinstance(keywords.get("overrides", {}), dict):
            raise Error("the optimiser's overrides must be a table")
        return _built(type(optim.by_name(kind)), _from_tables(keywords))


class LossScale(Kind):
    """A number, a Tunable or "auto"."""

    metavar = "SCALE"

    def check(self, name: str, value: Any) -> None:
        """Left to the optimiser, since the front ends have scalings of their own."""

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        return typed if typed == "auto" else parsed(str(flag), typed, float)

    def to_toml(self, value: Any) -> Any:
        return plain(_to_tables(value))

    def from_toml(self, name: str, entry: Any) -> Any:
        return _from_tables(entry)


class Positive(Kind):
    flag_type, metavar = float, "X"

    def check(self, name: str, value: Any) -> None:
        if isinstance(value, Tunable):
            raise Error(f"{name} is baked into the program; give a number, not a Tunable")
        if Hyper.of(name, value).value <= 0:
            raise Error(f"{name} must be positive, not {value}")


def check_keys(kind: str, keys: Collection[str], known: Collection[str]) -> None:
    if strange := [key for key in keys if key not in known]:
        raise unknown(kind, strange[0], known)


def _headed(name: str, entry: Any, key: str) -> tuple[str, dict[str, Any]]:
    """The entry of a table that says what it is, and the others. A bare string is that entry alone."""
    table = {key: entry} if isinstance(entry, str) else entry
    if not isinstance(table, dict) or not isinstance(table.get(key), str):
        raise Error(f"[{name}] must be a table with a {key}")
    return table[key], {other: x for other, x in table.items() if other != key}


def _built(kind: type, keywords: Mapping[str, Any]) -> Any:
    check_keys(f"{kind.__name__} keyword", keywords, inspect.signature(kind).parameters)
    return kind(**keywords)


def _to_tables(value: Any) -> Any:
    """With {tunable = x} for each Tunable(x)."""
    if isinstance(value, Tunable):
        return {"tunable": value.value}
    if isinstance(value, Mapping):
        return {key: _to_tables(x) for key, x in value.items()}
    return list(map(_to_tables, value)) if isinstance(value, list | tuple) else value


def _from_tables(entry: Any) -> Any:
    if isinstance(entry, dict):
        is_tunable = list(entry) == ["tunable"]
        return Tunable(entry["tunable"]) if is_tunable else {key: _from_tables(x) for key, x in entry.items()}
    return list(map(_from_tables, entry)) if isinstance(entry, list) else entry

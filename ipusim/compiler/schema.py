"""How an option is declared. The declaration serves keywords, flags, plan files, sweeps and the manual."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ipusim.errors import Error


class Flag(NamedTuple):
    name: str  # "io_tiles" is typed as --io-tiles
    type: type  # bool, int, float or str; or list, for a flag that may be repeated
    metavar: str
    meaning: str  # in Markdown. The first sentence is the flag's help
    default: str = ""  # in words

    def __str__(self) -> str:
        return f"--{self.name.replace('_', '-')}"


class PythonOnly(Exception):
    """A value that a plan file cannot hold."""


class Kind:
    """The values that an option takes, in Python, after a flag and in a plan file."""

    expected = ""  # completes "ipus must be"
    flag_type: type = str
    metavar = ""
    companions: tuple[Flag, ...] = ()  # further flags that make up the value, as --lr does the optimiser

    def normal(self, given: Any) -> Any:
        """With any shorthand spelt out."""
        return _native(given)

    def accepts(self, value: Any) -> bool:
        raise NotImplementedError

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise Error(f"{name} must be {self.expected}, not {value!r}")

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        """Of which at least one was typed. The others are None."""
        return typed

    def to_flags(self, flag: Flag, value: Any) -> Iterator[str]:
        """The words of a command line."""
        yield from (str(flag), ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))

    def to_toml(self, value: Any) -> Any:
        return plain(value)

    def from_toml(self, name: str, entry: Any) -> Any:
        return entry


@dataclass(frozen=True)
class Option:
    """Annotates a field of `Options`."""

    section: str  # of docs/reference/options.md
    kind: Kind
    meaning: str  # as for a `Flag`
    flag_name: str = ""  # where it is not the keyword
    unset: str = ""  # the default in words, where its value does not say it
    for_training: bool = False  # refused without an optimiser
    name: str = ""  # this and the default are the field's
    default: Any = None

    @property
    def flag(self) -> Flag:
        default = self.unset or ("off" if self.default is False else "")
        if not default and type(self.default) in (str, int, float):
            default = f"`{self.default}`"
        return Flag(
            self.flag_name or self.name, self.kind.flag_type, self.kind.metavar, self.meaning, default
        )

    @property
    def flags(self) -> tuple[Flag, ...]:
        return self.flag, *self.kind.companions

    def check(self, value: Any) -> None:
        if value is not None or self.default is not None:
            self.kind.check(self.name, value)

    def is_default(self, value: Any) -> bool:
        return not value if self.default in ((), {}) else bool(value == self.default)

    def from_flags(self, typed: Mapping[str, Any]) -> Any:
        """None if none of its flags was typed, which leaves it to the plan or to the default."""
        if all(typed[flag.name] is None for flag in self.flags):
            return None
        companions = {flag.name: typed[flag.name] for flag in self.kind.companions}
        return self.kind.from_flags(self.flag, typed[self.flag.name], companions)


def schema_of(options: Any) -> dict[str, Option]:
    """From a dataclass whose every field has a default, and is annotated with an `Option`."""
    defaults = {
        x.name: x.default_factory() if callable(x.default_factory) else x.default for x in fields(options)
    }
    declared = {x.name: vars(x.type)["__metadata__"][0] for x in fields(options)}
    return {name: replace(option, name=name, default=defaults[name]) for name, option in declared.items()}


def plain(value: Any) -> Any:
    """In the types of TOML."""
    match value:
        case bool() | str():
            return value
        case np.ndarray() | np.generic() if value.size:  # an empty list would lose its shape
            return plain(value.tolist())
        case Integral():
            return int(value)
        case Real():
            return float(value)
        case Mapping():
            return {key: plain(each) for key, each in value.items()}
        case Collection() if not isinstance(value, np.ndarray):
            return list(map(plain, sorted(value) if isinstance(value, Set) else value))
    raise PythonOnly


def _native(given: Any) -> Any:
    """With Python's numbers and lists in place of NumPy's."""
    if isinstance(given, np.generic | np.ndarray):
        return given.tolist()
    if isinstance(given, dict):
        return {name: _native(each) for name, each in given.items()}
    if type(given) in (list, tuple):
        return type(given)(map(_native, given))
    return given

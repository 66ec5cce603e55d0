"""The kinds of option that are plain data: switches, numbers, names, and lists and tables of those."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from ipusim.compiler.schema import Flag, Kind
from ipusim.errors import Error, unknown

T = TypeVar("T")
_LARGEST = 2**63 - 1


class Switch(Kind):
    expected, flag_type = "True or False", bool

    def accepts(self, value: Any) -> bool:
        return value in (False, True)

    def to_flags(self, flag: Flag, value: Any) -> Iterator[str]:
        yield str(flag) if value else str(flag).replace("--", "--no-")

    def from_toml(self, name: str, entry: Any) -> Any:
        if not isinstance(entry, bool):
            raise Error(f"{name} must be true or false, not {entry!r}")
        return entry


class Choice(Kind):
    def __init__(self, *choices: str) -> None:
        self.choices, self.metavar = choices, "|".join(choices)

    def check(self, name: str, value: Any) -> None:
        if value not in self.choices:
            raise unknown(name, value, self.choices)


class SwitchOrMode(Kind):
    """On, off, or on in a way that the flag `mode` names."""

    flag_type = bool

    def __init__(self, mode: str, modes: Sequence[str], meaning: str) -> None:
        self._modes, self.companions = modes, (Flag(mode, str, "|".join(modes), meaning),)

    def check(self, name: str, value: Any) -> None:
        if value not in (False, True, *self._modes):
            raise unknown(f"{name} mode", value, ("True", *self._modes))

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        return companions[self.companions[0].name] or typed

    def to_flags(self, flag: Flag, value: Any) -> Iterator[str]:
        if isinstance(value, str):
            return super().to_flags(self.companions[0], value)
        return Switch().to_flags(flag, value)


class Whole(Kind):
    flag_type, metavar = int, "N"

    def __init__(self, least: int, most: int = _LARGEST) -> None:
        self._least, self._most = least, most
        span = f"of at least {least}" if most == _LARGEST else f"from {least} to {most}"
        self.expected = f"a whole number {span}"

    def accepts(self, value: Any) -> bool:
        is_whole = isinstance(value, Integral) and not isinstance(value, bool)
        return is_whole and self._least <= int(value) <= self._most

    def check(self, name: str, value: Any) -> None:
        if isinstance(value, int) and value > self._most == _LARGEST:
            raise Error(f"{name} must be a whole number below 2^63, not {value!r}")
        super().check(name, value)


class WholeChoice(Whole):
    def __init__(self, *choices: int) -> None:
        super().__init__(min(choices), max(choices))
        self._choices = choices
        self.metavar, self.expected = "|".join(map(str, choices)), " or ".join(map(str, choices))

    def accepts(self, value: Any) -> bool:
        return super().accepts(value) and value in self._choices


class IpuNumbers(Kind):
    expected, metavar = "a list of IPU numbers, from 0", "N,N,..."

    def __init__(self, ipus: int) -> None:
        self._number = Whole(0, ipus - 1)

    def accepts(self, value: Any) -> bool:
        return _is_list(value) and all(map(self._number.accepts, value))

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        return parsed(str(flag), typed, numbers)


class ShareByIpu(Kind):
    expected, metavar = "a number from 0 to 1, or one for each IPU", "P[,P,...]"

    def accepts(self, value: Any) -> bool:
        shares = value if _is_list(value) and value else [value]
        return all(isinstance(share, Real) and 0 <= float(share) <= 1 for share in shares)

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        shares = [parsed(str(flag), each, float) for each in typed.split(",")]
        return shares if len(shares) > 1 else shares[0]


class Names(Kind):
    """One name stands for a list of one."""

    expected, flag_type = "a list of names", list

    def __init__(self, metavar: str) -> None:
        self.metavar = metavar

    def normal(self, given: Any) -> Any:
        return [given] if isinstance(given, str) else super().normal(given)

    def accepts(self, value: Any) -> bool:
        return _are_names(value)

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        return _after_empty(typed)

    def to_flags(self, flag: Flag, value: Any) -> Iterator[str]:
        return (word for name in value for word in (str(flag), name))


class Anchors(Names):
    """A flag is NAME, or NAME=none for an output that is not to come back."""

    _DROPPED = "=none"

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        typed = _after_empty(typed)
        kinds = {x.removesuffix(self._DROPPED): "none" if x.endswith(self._DROPPED) else "all" for x in typed}
        return kinds if "none" in kinds.values() else typed

    def to_flags(self, flag: Flag, value: Any) -> Iterator[str]:
        kinds = value if isinstance(value, Mapping) else {}
        return super().to_flags(flag, [name + self._DROPPED * (kinds.get(name) == "none") for name in value])


class NodesInOrder(Names):
    expected = "a list of node names"

    def accepts(self, value: Any) -> bool:
        return _is_list(value) and _are_names(value)


class Table(Kind):
    """A dict, with a NAME=VALUE flag for each entry."""

    flag_type = list

    def __init__(self, metavar: str, parse: Callable[[str], object]) -> None:
        self.metavar, self._parse = metavar, parse

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        return assignments(str(flag), typed, self._parse)

    def to_flags(self, flag: Flag, value: Any) -> Iterator[str]:
        for name, entry in value.items():
            text = json.dumps(np.asarray(entry).tolist(), separators=(",", ":"))
            is_bare = self._parse is numbers  # as in 1,3,224
            yield from (str(flag), f"{name}={text.strip('[]') if is_bare else text}")


class ByName(Table):
    """The importer checks the entries against the model. One given beside a plan leaves its others."""

    expected = "a dict by name"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Mapping)


class NameByName(ByName):
    expected = "a dict of output names by input name"

    def __init__(self, metavar: str) -> None:
        super().__init__(metavar, str.strip)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Mapping) and _are_names(value) and _are_names(value.values())

    def to_flags(self, flag: Flag, value: Any) -> Iterator[str]:
        return (word for name, other in value.items() for word in (str(flag), f"{name}={other}"))


class Arrays(ByName):
    def __init__(self, metavar: str) -> None:
        super().__init__(metavar, literal)

    def normal(self, given: Any) -> Any:
        """Copies, so that the caller may go on to change its own."""
        if not isinstance(given, Mapping):
            return given
        arrays = {}
        for name, contents in given.items():
            try:
                arrays[name] = np.asarray(contents).copy()
            except (ValueError, TypeError, RuntimeError) as error:  # the last is PyTorch's
                raise Error(f"the fixed input {name!r} is not an array: {error}") from None
        return arrays


class CountByGlob(Table):
    """A count for each node that a glob matches. The last match wins, so the order matters."""

    def __init__(self, unit: str, count: Whole, one_for_all: bool = False) -> None:
        super().__init__("[GLOB=]N" if one_for_all else "GLOB=N", int)
        self._count, self._one_for_all = count, one_for_all
        self.expected = f"a dict of {unit} by node name or glob"

    def normal(self, given: Any) -> Any:
        return super().normal({"*": given} if self._one_for_all and not isinstance(given, Mapping) else given)

    def accepts(self, value: Any) -> bool:
        return isinstance(value, Mapping) and _are_names(value)

    def check(self, name: str, value: Any) -> None:
        super().check(name, value)
        for glob, count in value.items():
            self._count.check(f"{name} {glob!r}", count)

    def from_flags(self, flag: Flag, typed: Any, companions: Mapping[str, Any]) -> Any:
        texts = [
            f"*={text}" if self._one_for_all and "=" not in text else text for text in _after_empty(typed)
        ]
        return super().from_flags(flag, texts, companions)


def assignments(flag: str, texts: Sequence[str] | None, parse: Callable[[str], T]) -> dict[str, T]:
    values = {}
    for text in texts or ():
        name, equals, value = text.rpartition("=")
        if not equals:
            raise Error(f"{flag} takes NAME=VALUE, not {text!r}")
        values[name.strip()] = parsed(f"{flag} {name}", value, parse)
    return values


def numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",")] if text else []


def literal(text: str) -> Any:
    """A number, true or false; or several with commas between, in brackets where there are more axes."""

    def as_json(word: re.Match[str]) -> str:
        if word[0] in ("true", "false"):
            return word[0]
        return json.dumps(int(word[0]) if word[0].lstrip("+-").isdecimal() else float(word[0]))

    items = json.loads("[" + re.sub(r"[^\s,\[\]]+", as_json, text.lower()) + "]")
    if not items:
        raise ValueError(text)
    return items if len(items) > 1 else items[0]


def parsed(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError:
        kinds: dict[object, str] = {
            int: "a whole number",
            float: "a number",
            literal: "true, false, a number, or numbers such as 1,2,3 or [[1,2],[3,4]]",
        }
        kind = kinds.get(parse, "numbers such as 1,3,224")
        raise Error(f"{flag} takes {kind}, not {text!r}") from None


def _after_empty(texts: Sequence[str]) -> list[str]:
    """An empty value drops those before it, so `--split '' --split NODE` replaces an earlier split."""
    return list(takewhile(bool, reversed(texts)))[::-1]


def _is_list(given: object) -> bool:
    return isinstance(given, Sequence) and not isinstance(given, str | bytes)


def _are_names(given: object) -> bool:
    return isinstance(given, Collection) and all(isinstance(each, str) for each in given)

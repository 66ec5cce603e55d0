"""What `options._Popart.set` was given, as PopART's `SessionOptions`, whose table says what is supported."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from ipusim.errors import Error, unknown
from ipusim.popart.options import SessionOptions, check_supported

_WITHOUT_EFFECT = ("saveInitializersToFile", "enableExplicitIR")  # they are not fields
# The translated fields that `keywords` reads. PopTorch has setters of its own for the others.
_TRANSLATED = (
    "autoRecomputation",
    "automaticLossScalingSettings",
    "batchSerializationSettings",
    "convolutionOptions",
    "delayVarUpdates",
    "enableFloatingPointChecks",
    "enableOutlining",
    "enableStochasticRounding",
    "matmulOptions",
    "numIOTiles",
    "partialsTypeMatMuls",
    "scheduleNonWeightUpdateGradientConsumersEarly",
)


def session_options(given: Mapping[str, Any]) -> SessionOptions:
    """`given` is by dotted path."""
    session = SessionOptions()
    treatments = {each.name: each.metadata.get("treatment", "translated") for each in fields(session)}
    for key, value in given.items():
        if key in _WITHOUT_EFFECT:
            continue
        path = key.split(".")
        _assign(session, path, value, key)
        if treatments[path[0]] == "translated" and path[0] not in _TRANSLATED:
            raise Error(f"_Popart.set({key!r}) is not supported; use the setter that Options has for it")
    check_supported(session)
    return session


def _assign(settings: Any, path: list[str], value: Any, key: str) -> None:
    names = [each.name for each in fields(settings)] if is_dataclass(settings) else []
    if (name := path[0]) not in names:
        raise Error(f"_Popart.set({key!r}): {unknown('PopART option', name, names)}")
    default = getattr(settings, name)
    if path[1:]:
        _assign(default, path[1:], value, key)
    else:
        setattr(settings, name, _like(default, value, key))


def _like(default: Any, value: Any, key: str) -> Any:
    """The member of an enumeration may be given by its position."""
    if isinstance(default, Enum) and isinstance(value, int) and value in range(len(type(default))):
        return list(type(default))[value]
    for kind in (Enum, int | float, str, dict, list | set | tuple):
        if isinstance(default, kind) and not isinstance(value, type(default) if kind is Enum else kind):
            raise Error(f"_Popart.set({key!r}) takes a value such as {default!r}, not {value!r}")
    return value

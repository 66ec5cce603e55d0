"""The decorator that declares an op, and the list of all that it has declared."""

from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

from ipusim.ir.graph import Op

OpT = TypeVar("OpT", bound=Op)
_REGISTRY: list[type[Op]] = []


@dataclass_transform(frozen_default=True)
def op(cls: type[OpT]) -> type[OpT]:
    """Make an `Op` subclass a frozen dataclass, and register it."""
    _REGISTRY.append(dataclass(frozen=True)(cls))
    return cls


def registered_ops() -> list[type[Op]]:
    return list(_REGISTRY)

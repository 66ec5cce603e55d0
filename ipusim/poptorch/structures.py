"""The tuples, lists, dicts and users' own types in which a model takes and returns its tensors."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


class ICustomArgParser(ABC):
    """Takes the tensors out of a type of the user's, and puts others in their place."""

    @abstractmethod
    def yieldTensors(self, struct: Any) -> Iterator[Tensor]: ...

    @abstractmethod
    def reconstruct(self, structure: Any, tensor_iterator: Iterator[Tensor]) -> Any: ...


_PARSERS: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser) -> None:
    assert isinstance(arg_parser, ICustomArgParser), f"{arg_parser!r} is not an ICustomArgParser"
    _PARSERS[arg_data_type] = arg_parser


def parts(structure: Any) -> dict[Any, Any] | None:
    """By key or index. None for a tensor, or any other leaf."""
    if parser := _parser(structure):
        return dict(enumerate(parser.yieldTensors(structure)))
    if isinstance(structure, dict):
        return dict(structure.items())
    return dict(enumerate(structure)) if isinstance(structure, tuple | list) else None


def leaves(structure: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each with its path, such as `x.0.key`."""
    if (inside := parts(structure)) is None:
        yield path, structure
    else:
        for key, part in inside.items():
            yield from leaves(part, f"{path}.{key}")


def tensors(structure: Any, path: str = "") -> dict[str, Tensor]:
    return {name: leaf for name, leaf in leaves(structure, path) if isinstance(leaf, Tensor)}


def replaced(structure: Any, path: str, replacements: Mapping[str, Any]) -> Any:
    """A copy of the same types, with other leaves at these paths."""
    if (inside := parts(structure)) is None:
        return replacements.get(path, structure)
    new = {key: replaced(part, f"{path}.{key}", replacements) for key, part in inside.items()}
    if parser := _parser(structure):
        return parser.reconstruct(structure, iter(new.values()))
    if isinstance(structure, dict):
        result = copy.copy(structure)
        for key, part in new.items():
            result[key] = part
        return result
    return getattr(structure, "_make", type(structure))(list(new.values()))


def _parser(structure: Any) -> ICustomArgParser | None:
    return next((_PARSERS[kind] for kind in type(structure).__mro__ if kind in _PARSERS), None)

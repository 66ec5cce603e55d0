"""A module's attributes while it is captured: what `forward` does to them, and putting them back."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ipusim.errors import Error, SimulationWarning, listed

_MACHINERY = {*vars(nn.Module()), "_flat_weights"}  # the last is a recurrent layer's view of its parameters


class Attributes:
    def __init__(self, module: nn.Module) -> None:
        self._parts = dict(module.named_modules())
        self._before = {path: dict(vars(part)) for path, part in self._parts.items()}
        self._changed: dict[str, list[Any]] = {}  # the old leaves, by path
        self.rebound: dict[str, torch.Tensor] = {}
        """The new tensors that `forward` has assigned to buffers."""

    @contextmanager
    def restored(self) -> Iterator[None]:
        """With the contents of its lists and dicts, which hold its tensors and hooks."""
        held = [
            x for each in self._before.values() for x in each.values() if isinstance(x, dict | list | set)
        ]
        contents = list(map(copy, held))
        try:
            yield
        finally:
            for path, part in self._parts.items():
                _refill(vars(part), self._before[path])
            for container, old in zip(held, contents, strict=True):
                _refill(container, old)

    def replace_tensors(self, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Tied ones stay tied."""
        stand_ins: dict[int, torch.Tensor] = {}
        for part in self._parts.values():
            for table in (part._parameters, part._buffers, vars(part)):
                for name, x in table.items():
                    if nn.parameter.is_lazy(x):
                        raise Error(
                            f"{name!r} of a lazy {type(part).__name__} has no shape; call the module once"
                        )
                    if isinstance(x, torch.Tensor):
                        if id(x) not in stand_ins:
                            stand_ins[id(x)] = stand_in(x)
                        table[name] = stand_ins[id(x)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Round `forward` itself, since `torch.export` undoes some changes and overlooks others."""
        parameters, buffers, plain = self._table("_parameters"), self._table("_buffers"), self._plain()
        yield
        if paths := _replaced(parameters, self._table("_parameters")):
            raise Error(f"forward replaces the parameter {paths[0]!r}, which is not supported")
        now = self._table("_buffers")
        for path in _replaced(buffers, now):
            if buffers[path] is None:
                self._changed[path] = [None]
            elif isinstance(now.get(path), torch.Tensor):
                self.rebound[path] = now[path]
            else:
                raise Error(f"forward removes the buffer {path!r}, which is not supported")
        now = self._plain()
        self._changed |= {path: x for path, x in plain.items() if not _are_same(x, now.get(path, []))}

    def check_changes(self, program: ExportedProgram) -> None:
        """A plain attribute cannot carry anything from one run to the next."""
        read = {id(x) for x in program.constants.values()}
        advice = "to keep a value between runs, register it as a buffer"
        for path, old in self._changed.items():
            if not read.isdisjoint(map(id, old)):
                raise Error(f"forward reads the plain attribute {path!r}, and then replaces it; {advice}")
        if others := [
            repr(path) for path, old in self._changed.items() if not any(map(torch.is_tensor, old))
        ]:
            message = f"forward sets {listed(others, 3)}, but every run is compiled as the first; {advice}"
            warnings.warn(message, SimulationWarning, stacklevel=1)

    def _table(self, name: str) -> dict[str, Any]:
        tables = ((path, getattr(part, name)) for path, part in self._parts.items())
        return {f"{path}.{key}".lstrip("."): x for path, table in tables for key, x in table.items()}

    def _plain(self) -> dict[str, list[Any]]:
        """Each that is a number or None, or holds tensors; as its leaves."""
        own = {
            path: x
            for path, x in self._table("__dict__").items()
            if path.rpartition(".")[2] not in _MACHINERY
        }
        return {
            path: leaves
            for path, x in own.items()
            if any(map(torch.is_tensor, leaves := pytree.tree_leaves(x))) or isinstance(x, int | float | None)
        }


def _replaced(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [path for path, x in before.items() if after.get(path) is not x]


def _are_same(old: list[Any], new: list[Any]) -> bool:
    def identities(leaves: list[Any]) -> list[Any]:
        return [x if isinstance(x, int | float) else id(x) for x in leaves]

    return identities(old) == identities(new)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, set) or [*map(id, container.values())] != [*map(id, contents.values())]:
        container.clear()
        container.update(contents)

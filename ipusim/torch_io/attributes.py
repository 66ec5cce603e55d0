"""A module's attributes while it is captured: what `forward` does to them, and putting them back."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ipusim.errors import Error, SimulationWarning, listed

# How far to look into what a module holds, which may be a whole data set.
_DEEPEST = 4
_LONGEST = 10_000

_ABSENT = object()


class _Container:
    """A dict, list or set, with what it holds now. An object is there as its `vars`."""

    def __init__(self, path: str, live: Any) -> None:
        self.path, self._live = path, live
        self.before = self._entries()

    def changes(self) -> Iterator[tuple[str, Any, Any]]:
        """The path, the old value and the new."""
        now = self._entries()
        for key in self.before | now:
            if (old := self.before.get(key, _ABSENT)) is not (new := now.get(key, _ABSENT)):
                yield f"{self.path}.{key}".lstrip("."), old, new

    def restore(self) -> None:
        if any(self.changes()):
            self._live.clear()
            refill = self._live.update if isinstance(self._live, dict | set) else self._live.extend
            refill(self.before if isinstance(self._live, dict) else self.before.values())

    def _entries(self) -> dict[Any, Any]:
        return dict(self._live if isinstance(self._live, dict) else enumerate(self._live))


class Attributes:
    def __init__(self, module: nn.Module) -> None:
        self._parts = dict(module.named_modules())
        self._changed: dict[str, list[Any]] = {}  # the old leaves, by path
        self.rebound: dict[str, torch.Tensor] = {}
        """The new tensors that `forward` has assigned to buffers."""

    @contextmanager
    def restored(self) -> Iterator[None]:
        containers = [*self._tables("_parameters"), *self._tables("_buffers"), *self._plain()]
        try:
            yield
        finally:
            for each in containers:
                each.restore()

    @contextmanager
    def rebinding_undone(self) -> Iterator[None]:
        old = {path: self._parts[""].get_buffer(path) for path in self.rebound}
        yield
        for path, x in old.items():
            owner, _, name = path.rpartition(".")
            self._parts[owner]._buffers[name] = x

    def replace_tensors(self, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Tied ones stay tied."""
        stand_ins: dict[int, torch.Tensor] = {}
        for part in self._parts.values():
            for table in (part._parameters, part._buffers, vars(part)):
                for name, x in table.items():
                    if nn.parameter.is_lazy(x):
                        kind = type(part).__name__
                        raise Error(f"{name!r} of a lazy {kind} has no shape; call the module once")
                    if isinstance(x, torch.Tensor):
                        if id(x) not in stand_ins:
                            stand_ins[id(x)] = stand_in(x)
                        table[name] = stand_ins[id(x)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record what changes. This goes round `forward`, since `torch.export` hides some of the changes."""
        parameters, buffers, plain = self._tables("_parameters"), self._tables("_buffers"), self._plain()
        yield
        for path, _, _ in _changes(parameters):
            raise Error(f"forward replaces the parameter {path!r}, which is not supported")
        for path, old, new in _changes(buffers):
            if not torch.is_tensor(old):
                self._changed[path] = []
            elif torch.is_tensor(new):
                self.rebound[path] = new
            else:
                raise Error(f"forward removes the buffer {path!r}, which is not supported")
        for path, old, new in _changes(plain):
            olds, news = pytree.tree_leaves(old), pytree.tree_leaves(new)
            has_tensors = any(map(torch.is_tensor, [*olds, *news]))
            is_flag = old is _ABSENT and isinstance(new, bool)  # with which a library marks its own work
            is_count = isinstance(new, int | float) and new != old and not is_flag
            if has_tensors or is_count:
                self._changed[path] = olds

    def check_changes(self, program: ExportedProgram, is_harmless: Callable[[], bool]) -> None:
        """A plain attribute cannot carry anything from one run to the next."""
        read = {id(x) for x in program.constants.values()}
        advice = "to keep a value between runs, register it as a buffer when the module is made"
        for path, old in self._changed.items():
            if not read.isdisjoint(map(id, old)):
                raise Error(f"forward reads the plain attribute {path!r}, and then replaces it; {advice}")
        others = [repr(path) for path, old in self._changed.items() if not any(map(torch.is_tensor, old))]
        if others and not is_harmless():
            raise Error(
                f"forward sets {listed(others, 3)}, which changes what its next call computes; {advice}"
            )
        if counts := [repr(path) for path, old in self._changed.items() if _is_number(*old[:1])]:
            message = f"forward changes {listed(counts, 3)}, but every run is compiled as the first; {advice}"
            warnings.warn(message, SimulationWarning, stacklevel=1)

    def _tables(self, name: str) -> list[_Container]:
        return [_Container(path, getattr(part, name)) for path, part in self._parts.items()]

    def _plain(self) -> list[_Container]:
        """Each part's `vars`, and the containers and objects that it holds."""
        level = self._tables("__dict__")
        seen = {id(table) for part in self._parts.values() for table in (part._parameters, part._buffers)}
        found = list(level)
        for _ in range(_DEEPEST):
            outer, level = level, []
            for holder in outer:
                for key, x in holder.before.items():
                    if (live := _contents(x)) is not None and id(live) not in seen and len(live) <= _LONGEST:
                        seen.add(id(live))
                        level.append(_Container(f"{holder.path}.{key}", live))
            found += level
        return found


def _is_number(x: object = None) -> bool:
    """A number may be a counter, whose change shows only after many calls."""
    return isinstance(x, int | float) and not isinstance(x, bool)


def _contents(x: object) -> Any:
    if isinstance(x, dict | list | set | deque):
        return x
    return None if callable(x) or isinstance(x, torch.Tensor | ModuleType) else getattr(x, "__dict__", None)


def _changes(containers: list[_Container]) -> Iterator[tuple[str, Any, Any]]:
    return (change for each in containers for change in each.changes())

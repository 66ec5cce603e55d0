"""A module's attributes while it is captured: what `forward` does to them, and putting them back."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ipusim.errors import Error, SimulationWarning, listed


class Attributes:
    def __init__(self, module: nn.Module) -> None:
        self._parts = dict(module.named_modules())
        self._before = {path: dict(vars(part)) for path, part in self._parts.items()}
        self._changed: dict[str, Any] = {}  # the old values, by path
        self._stand_ins: dict[int, torch.Tensor] = {}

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
        for part in self._parts.values():
            for table in (part._parameters, part._buffers, vars(part)):
                for name, x in table.items():
                    if nn.parameter.is_lazy(x):
                        raise Error(
                            f"{name!r} of a lazy {type(part).__name__} has no shape; call the module once"
                        )
                    if isinstance(x, torch.Tensor):
                        if id(x) not in self._stand_ins:
                            self._stand_ins[id(x)] = stand_in(x)
                        table[name] = self._stand_ins[id(x)]

    def note_changes(self) -> None:
        """Call it as `forward` returns, since `torch.export` undoes some."""
        for path, part in self._parts.items():
            for name, old in self._before[path].items():
                new, full = vars(part).get(name), f"{path}.{name}".lstrip(".")
                if isinstance(old, torch.Tensor):
                    is_changed = new is not self._stand_ins[id(old)]
                else:
                    is_changed = isinstance(old, int | float | None) and (type(new), new) != (type(old), old)
                if is_changed:
                    self._changed[full] = old

    def check_changes(self, program: ExportedProgram) -> None:
        """A plain attribute cannot carry anything from one run to the next."""
        read = {id(x) for x in program.constants.values()}
        advice = "to keep a value between runs, register it as a buffer"
        for path, old in self._changed.items():
            if isinstance(old, torch.Tensor) and id(self._stand_ins[id(old)]) in read:
                raise Error(f"forward reads the plain attribute {path!r}, and then replaces it; {advice}")
        if others := [repr(path) for path, old in self._changed.items() if not isinstance(old, torch.Tensor)]:
            message = f"forward sets {listed(others, 3)}, but every run is compiled as the first; {advice}"
            warnings.warn(message, SimulationWarning, stacklevel=1)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, set) or [*map(id, container.values())] != [*map(id, contents.values())]:
        container.clear()
        container.update(contents)

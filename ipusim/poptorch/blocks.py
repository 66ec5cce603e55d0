"""Blocks: the parts of a model that an execution strategy puts on IPUs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import ContextDecorator
from itertools import count
from typing import Any

from torch import nn

from ipusim.errors import Error
from ipusim.poptorch import trace
from ipusim.poptorch.strategies import checked_ipu


class Block(ContextDecorator):
    """The ops inside `with Block(...)`, or inside a function that it decorates."""

    def __init__(self, user_id: object = None, ipu_id: int | None = None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id if ipu_id is None else checked_ipu(ipu_id)

    @staticmethod
    def useAutoId() -> None:
        """Blocks without an id count up from "0" again."""
        if now := trace.current():
            now.block_ids = count()

    @staticmethod
    def start(user_id: object = None, ipu_id: int | None = None) -> None:
        """All later ops are in this block, until another starts."""
        Block(user_id, ipu_id)._start()

    def __enter__(self) -> None:
        self._start()
        if (now := trace.current()) and now.position:
            now.enclosing.append(now.position)

    def __exit__(self, *error: object) -> None:
        if now := trace.current():
            now.enclosing.pop()
            now.position = now.enclosing[-1] if now.enclosing else None

    def _start(self) -> None:
        if now := trace.current():
            block = next(now.block_ids) if self._user_id is None else self._user_id
            now.position = now.placer.position(str(block), self._ipu_id)


BlockFunction = Block


class _StartsBlock(Block):
    """A module's pre-forward hook."""

    def __call__(self, module: nn.Module, args: Any) -> None:  # type: ignore[override]
        self._start()

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class Function(nn.Module):
    """A plain function as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(function):
            raise Error(f"a model is a torch.nn.Module or a function, not {function!r}")
        self.forward = function


def BeginBlock(
    layer_to_call: Callable[..., Any], user_id: object = None, ipu_id: int | None = None
) -> nn.Module:
    """Make each call of the module start a block, and return the same module."""
    module = layer_to_call if isinstance(layer_to_call, nn.Module) else Function(layer_to_call)
    if hooks := _hooks(module):
        raise Error(f"this module starts {next(iter(hooks.values()))} already; call removeBlocks on it first")
    module.register_forward_pre_hook(_StartsBlock(user_id, ipu_id))
    return module


def removeBlocks(module: nn.Module) -> None:
    """Undo `BeginBlock` on a module and all those inside it."""
    for each in module.modules():
        for key in _hooks(each):
            del each._forward_pre_hooks[key]


class _Text(str):
    __repr__ = str.__str__


def module_repr(m: nn.Module) -> str:
    """As `repr`, with the block that each module starts."""
    shown = copy.copy(m)
    vars(shown)["_modules"] = {
        name: _Text(module_repr(each)) for name, each in m._modules.items() if each is not None
    }
    return " ".join(map(repr, [*_hooks(m).values(), shown]))


def _hooks(module: nn.Module) -> dict[int, _StartsBlock]:
    return {key: hook for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _StartsBlock)}

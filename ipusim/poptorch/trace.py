"""What the calls inside `forward` tell the compilation that is tracing it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ipusim import torch_io
from ipusim.ir import Value
from ipusim.onnx_io.registry import OnnxBuilder
from ipusim.poptorch.strategies import Placer, Position

Rule: TypeAlias = Callable[[OnnxBuilder, list[Value]], Sequence[Value]]


class Printed(NamedTuple):
    tensor: Tensor
    title: str
    with_gradient: bool


@dataclass
class Trace:
    trains: bool
    placer: Placer
    position: Position | None
    """Of the block that is running. None between two `with Block(...)`."""
    enclosing: list[Position] = field(default_factory=list)  # of each `with Block(...)` that is open
    block_ids: Iterator[int] = field(default_factory=count)
    losses: list[Tensor] = field(default_factory=list)
    printed: list[Printed] = field(default_factory=list)
    overlaps_io: bool = False
    bodies: list[dict[int, tuple[Tensor, int | None]]] = field(default_factory=list)
    """For each open loop or branch, its tensors by id. Those from outside have their first version."""
    rules: list[Rule] = field(default_factory=list)
    checkpoints: list[str] = field(default_factory=list)  # these two become the options of their names
    serialize: dict[str, int] = field(default_factory=dict)

    def translated_by(self, rule: Rule, *xs: Tensor) -> list[Tensor]:
        """Stand-ins of the same types. When the translator gets here, the rule says what they are."""
        self.rules.append(rule)
        return list(_marker(list(xs), len(self.rules) - 1))

    def marked_as_loss(self, x: Tensor) -> Tensor:
        """The model goes on with a copy, so that arithmetic in place leaves the mark alone."""
        if not self.trains:
            return x
        self.losses.append(x)
        return x.clone()

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace | None:
    """None while the model runs on the CPU."""
    return _CURRENT.get()


def isRunningOnIpu() -> bool:
    return current() is not None


def _copies(xs: list[Tensor], rule: int) -> list[Tensor]:
    return [x.clone() for x in xs]


_marker = torch.library.custom_op("ipusim::poptorch_marker", _copies, mutates_args=())
_marker.register_fake(_copies)


@torch_io.translates(torch.ops.ipusim.poptorch_marker)
def _translate_marker(b: OnnxBuilder, xs: Sequence[Value], rule: int) -> list[Value]:
    now = current()
    assert now
    return list(now.rules[rule](b, list(xs)))

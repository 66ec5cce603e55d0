"""How a PyTorch operator is taught to the translator, where PyTorch's own account of it will not do.

    @decomposes(aten.hardtanh)
    def hardtanh(x: Tensor, low: float, high: float) -> Tensor:
        return torch.where((x > low) & (x < high), x, x.detach().clamp(low, high))

    @translates(aten.detach)
    def detach(b: TorchBuilder, x: Value) -> Value:
        return b(ops.Detach(), x)

Either gets every argument of the operator's schema, with the defaults filled in: by position, but for those
that the schema takes only by keyword. It may return `NotImplemented` to leave a call to PyTorch's account.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import torch

from ipusim.ir import Type
from ipusim.onnx_io.registry import OnnxBuilder

Operator: TypeAlias = Any
"""An overload such as `aten.add.Tensor`, or a higher-order operator. A rule may name all of `aten.add`."""
Function = TypeVar("Function", bound=Callable[..., Any])

aten: Any = torch.ops.aten

TRANSLATIONS: dict[Operator, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Operator, Callable[..., Any]] = {}
KEPT_WHOLE: set[Operator] = set()


@dataclass(frozen=True)
class TorchBuilder(OnnxBuilder):
    """Builds the ops of one call of an operator. The ONNX converters take it too."""

    results: tuple[Type | None, ...] = ()
    """What PyTorch says that the call returns. A rule's results are cast to these dtypes."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What `torch.fx.traceback.annotate` said of the call."""

    @property
    def result(self) -> Type:
        assert self.results[0]
        return self.results[0]


def translates(*operators: Operator) -> Callable[[Function], Function]:
    """Register a function that builds the operator from ops. It gets a `TorchBuilder`, and `Value`s."""
    return _registering(TRANSLATIONS, operators)


def decomposes(*operators: Operator) -> Callable[[Function], Function]:
    """Register a function that writes the operator in terms of others. It is traced, on fake tensors."""
    return _registering(DECOMPOSITIONS, operators)


def keep_whole(*operators: Operator) -> None:
    """These go through PyTorch's translation to ONNX, although it has a decomposition for them."""
    KEPT_WHOLE.update(_overloads(operators))


def _registering(
    table: dict[Operator, Callable[..., Any]], operators: tuple[Operator, ...]
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(_overloads(operators), function))
        return function

    return register


def _overloads(operators: tuple[Operator, ...]) -> list[Operator]:
    return [
        overload
        for each in operators
        for overload in (each.op_overloads() if hasattr(each, "op_overloads") else [each])
    ]

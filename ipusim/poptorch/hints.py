"""Ops that tell the compiler how to treat the op that made their operand. On the CPU they do nothing."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Node, Value
from ipusim.onnx_io.registry import OnnxBuilder
from ipusim.poptorch import structures, trace
from ipusim.poptorch.enums import MatMulSerializationMode

_PLANNED = ops.MatMul | ops.QuantizedMatMul | ops.Conv | ops.Gather | ops.ScatterAdd


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Recomputation keeps these tensors, and starts again from them."""

    def keep(now: trace.Trace, x: Value) -> None:
        while x.producer and x.producer.op.is_view:  # which has no storage of its own to keep
            x = x.producer.inputs[0]
        if x.producer:
            now.checkpoints.append(x.producer.name)

    given = tensors[0] if len(tensors) == 1 else tensors
    kept = {path: _hinted(x, keep) for path, x in structures.tensors(given).items()}
    return structures.replaced(given, "", kept)


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    """For the last matmul, convolution or look-up on the way to this tensor."""
    if not 0 < available_memory_proportion <= 1:
        raise Error(f"the available memory must be above 0 and at most 1, not {available_memory_proportion}")

    def limit(now: trace.Trace, x: Value) -> None:
        if node := _last_planned(x):
            node.settings = node.settings.but(memory_proportion=float(available_memory_proportion))

    return _hinted(tensor, limit)


def serializedMatMul(
    lhs: Tensor, rhs: Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> Tensor:
    """`lhs @ rhs` in `factor` pieces. The compiler chooses the axis."""
    assert isinstance(mode, MatMulSerializationMode), f"mode is a MatMulSerializationMode, not {mode!r}"

    def divide(now: trace.Trace, x: Value) -> None:
        if mode is not MatMulSerializationMode.Disabled and factor > 1 and (node := _last_planned(x)):
            now.serialize[node.name] = factor

    return _hinted(torch.matmul(lhs, rhs), divide)


def _hinted(tensor: Tensor, hint: Callable[[trace.Trace, Value], None]) -> Tensor:
    if not (now := trace.current()):
        return tensor

    def rule(b: OnnxBuilder, xs: list[Value]) -> list[Value]:
        hint(now, xs[0])
        return xs

    return now.translated_by(rule, tensor)[0]


def _last_planned(x: Value) -> Node | None:
    """The nearest op behind x whose temporaries a planner chooses."""
    seen, waiting = set(), deque([x.producer] if x.producer else [])
    while waiting:
        if isinstance((node := waiting.popleft()).op, _PLANNED):
            return node
        waiting += (earlier := [each for each in node.predecessors() if each not in seen])
        seen.update(earlier)
    return None

"""Tensors made from numbers. The translation to ONNX takes the numbers through float."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ipusim.dtypes import DOUBLE, INT64, Array, is_float
from ipusim.ir import Value
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, translates
from ipusim.torch_io.rules.operands import Operand, as_value


@translates(aten.full, aten.full_like, aten.fill, aten.scalar_tensor)
def full(b: TorchBuilder, *arguments: Any, **placement: object) -> Value:
    """The number is the last argument."""
    return b.broadcast(as_value(b, arguments[-1]), b.result.shape)


@translates(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty)
@translates(aten.new_empty_strided, aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
def zeros(b: TorchBuilder, *arguments: object, **placement: object) -> Value:
    return full(b, 0)


@translates(aten.arange)
def arange(b: TorchBuilder, *numbers: Operand, **placement: object) -> Value:
    start, step = numbers[0] if len(numbers) > 1 else 0, numbers[2] if len(numbers) > 2 else 1
    exact = DOUBLE if is_float(b.result.dtype) else INT64
    if isinstance(start, Value) or isinstance(step, Value):
        terms = (as_value(b, x, exact) for x in (start, b.positions(b.result.shape, 0), step))
        return b.map(lambda start, i, step: start + i * step, *terms)
    first, by, count = exact.type(start), exact.type(step), b.result.size
    return b.table("range", b.result, lambda: first + by * np.arange(count))


@decomposes(aten.linspace.default)
def linspace(start: float, end: float, steps: int, *, dtype: torch.dtype | None, **placement: object) -> Any:
    """For integers, PyTorch first drops the fractions of the ends. Its decomposition does not."""
    if not dtype or dtype.is_floating_point or (start, end) == (int(start), int(end)):
        return NotImplemented
    return torch.linspace(int(start), int(end), steps, dtype=dtype)


def _window(
    shape: Callable[..., Array],
    b: TorchBuilder,
    length: int,
    periodic: bool = True,
    *rest: float,
    **placement: object,
) -> Value:
    """`shape` is a function of an angle. ONNX has another Hamming window, and no `periodic` is translated."""
    angles = partial(np.linspace, 0, 2 * np.pi, length, endpoint=not periodic)
    return b.table("window", b.result, lambda: shape(angles(), *rest) if length > 1 else np.ones(1))


def _hamming(angles: Array, alpha: float = 0.54, beta: float = 0.46) -> Any:
    return alpha - beta * np.cos(angles)


translates(aten.hamming_window)(partial(_window, _hamming))
translates(aten.blackman_window)(partial(_window, lambda t: 0.42 - 0.5 * np.cos(t) + 0.08 * np.cos(2 * t)))

"""Tensors made from numbers. The translation to ONNX takes the numbers through float."""

from typing import Any

import numpy as np

from ipusim.dtypes import DOUBLE, INT64, is_float
from ipusim.ir import Value
from ipusim.torch_io.registry import TorchBuilder, aten, translates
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

"""How PyTorch reads its arguments: numbers beside tensors, promotion, and `dim`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from ipusim import ops
from ipusim.dtypes import DType, is_float
from ipusim.ir import Builder, Value
from ipusim.ops.elementwise import mapped
from ipusim.torch_io.registry import TorchBuilder
from ipusim.torch_io.tensors import dtype_of, empty_tensor

Operand: TypeAlias = Value | float
"""A number that `item()` gave is a `Value`, wherever the schema has a number."""
Dims: TypeAlias = int | Sequence[int] | None


def as_value(b: TorchBuilder, x: Operand, dtype: DType | None = None) -> Value:
    """In the result's dtype, unless another is given. A number overflows as a tensor would."""
    dtype = dtype or b.result.dtype
    if isinstance(x, Value):
        return b.cast(x, dtype)
    with np.errstate(all="ignore"):
        return b.constant(np.array(x).astype(dtype))


def common_dtype(x: Operand, y: Operand) -> DType:
    def example(x: Operand) -> torch.Tensor | float:
        return empty_tensor(x.type, "meta") if isinstance(x, Value) else x

    return dtype_of(torch.result_type(example(x), example(y)))


def axes_of(x: Value, dim: Dims) -> tuple[int, ...]:
    """None, like an empty list, means all. A tensor without axes may be given 0 or -1."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.type.rank)
    return tuple(sorted(each % x.type.rank for each in dims)) if x.shape else ()


def with_an_axis(b: TorchBuilder, x: Value) -> Value:
    return b.reshape(x, x.shape or (1,))


def with_slope(b: TorchBuilder, y: Value, slope: Callable[..., Any], x: Value, *others: Value) -> Value:
    """y, where the gradient of x is the element-wise `slope(dy, x, *others)`, however y was computed."""

    def rule(b: Builder, dy: Value, *operands: Value) -> list[Value | None]:
        alike = (b(ops.Cast(dy.dtype), each) if is_float(each.dtype) else each for each in operands)
        return [b(ops.Cast(operands[0].dtype), mapped(b, slope, dy, *alike)), *[None] * len(others)]

    return b(ops.WithGradient(b.name or "", rule), y, x, *others)

"""Running sums and products. Each takes log2(n) rounds, in which every element meets one further back."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, is_float, resized
from ipusim.ir import Value
from ipusim.onnx_io.registry import OnnxBuilder, Operand, converts


def _running(
    combine: Callable[[Any, Any], Any],
    neutral: float,
    b: OnnxBuilder,
    x: Value,
    axis: Operand = 0,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Value:
    along = b.axis(b.integer(axis, least=-x.type.rank), x)
    extent = x.shape[along]

    def shifted(y: Value, by: int) -> Value:
        margin = b.full(resized(x.shape, along, by), neutral, y.dtype)
        kept = b.slice(y, along, range(by, extent) if reverse else range(extent - by))
        return b(ops.Concat(along), *((kept, margin) if reverse else (margin, kept)))

    y = b.cast(x, FLOAT) if is_float(x.dtype) and x.dtype.itemsize < 4 else x
    y = shifted(y, 1) if exclusive and extent else y
    for level in range(max(extent - 1, 0).bit_length()):
        y = b.map(combine, y, shifted(y, 2**level))
    return b.cast(y, x.dtype)


def _log_add_exp(x: Any, y: Any) -> Any:
    high, low = np.maximum(x, y), np.where(x >= y, y, x)
    return high + np.log1p(np.exp(np.where(np.isinf(high), -math.inf, low - high)))


running_sum = converts("CumSum")(partial(_running, np.add, 0))
running_product = converts("CumProd")(partial(_running, np.multiply, 1))
running_log_sum_exp = converts("LogCumSumExp")(partial(_running, _log_add_exp, -math.inf))

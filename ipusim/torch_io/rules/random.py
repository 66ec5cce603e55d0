"""Random numbers. They have PyTorch's distributions, and the `seed` option decides them."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipusim import ops
from ipusim.dtypes import BOOL, FLOAT, INT64, is_float
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.kernels.expr import integer_range
from ipusim.onnx_io.converters import random
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, translates
from ipusim.torch_io.rules.operands import Operand, as_value
from ipusim.torch_io.tensors import torch_dtype

_BITS = 24  # of one uniform number
_SPARE_BITS = 16  # beyond those of a range of integers, so that all of it is as likely


@translates(aten.rand, aten.rand_like)
def rand(b: TorchBuilder, *like: object, **placement: object) -> Value:
    """For a narrow dtype it rounds down, since rounding to nearest could give 1."""
    y = random.uniform(b, b.result.shape, None)
    steps = 2 / torch.finfo(torch_dtype(b.result.dtype)).eps
    return y if steps >= 2**_BITS else b.map(lambda u: np.floor(u * steps) / steps, y)


@translates(aten.randn, aten.randn_like)
def randn(b: TorchBuilder, *like: object, **placement: object) -> Value:
    return random.random_normal(b, shape=b.result.shape)


@decomposes(aten.uniform)
def uniform(x: Tensor, low: float, high: float, *, generator: None) -> Tensor:
    return torch.rand_like(x) * (high - low) + low


@decomposes(aten.normal_functional)
def normal_like(x: Tensor, mean: float, std: float, *, generator: None) -> Tensor:
    return torch.randn_like(x) * std + mean


@translates(aten.normal)
def normal(b: TorchBuilder, mean: Operand, std: Operand, *size: object, **placement: object) -> Value:
    """The decomposition lets gradients reach the mean and the deviation."""
    noise = as_value(b, randn(b))
    return b(ops.Detach(), b(ops.Add(), b(ops.Mul(), noise, as_value(b, std)), as_value(b, mean)))


@translates(aten.bernoulli)
def bernoulli(b: TorchBuilder, x: Value, p: Operand | None = None, *, generator: None) -> Value:
    return b(ops.Less(), random.uniform(b, x.shape, None), as_value(b, x if p is None else p, FLOAT))


@translates(aten.randint.default, aten.randint.generator)
def below(b: TorchBuilder, high: int, size: object, **placement: object) -> Value:
    return _integers(b, 0, high)


@translates(aten.randint.low, aten.randint.low_generator)
def between(b: TorchBuilder, low: int, high: int, size: object, **placement: object) -> Value:
    return _integers(b, low, high)


@translates(aten.randint_like, aten.random)
def integers_like(b: TorchBuilder, like: Value, *bounds: int | None, **placement: object) -> Value:
    """With no upper bound, they go as far as the dtype holds every integer."""
    dtype = b.result.dtype
    if not bounds or (high := bounds[-1]) is None:
        exact = int(2 / torch.finfo(torch_dtype(dtype)).eps) if is_float(dtype) else None
        high = 1 + (exact or (1 if dtype == BOOL else integer_range(dtype)[1]))
    return _integers(b, bounds[0] or 0 if len(bounds) > 1 else 0, high)


def _integers(b: TorchBuilder, low: int, high: int) -> Value:
    if isinstance(low, Value) or isinstance(high, Value) or high - low > 2**63:
        raise Error("random integers need constant bounds, at most 2**63 apart")

    def integer(*draws: Any) -> Any:
        digits = [(u * 2**_BITS).astype(INT64) << _BITS * place for place, u in enumerate(draws)]
        bits = reduce(np.bitwise_or, digits) & 2**63 - 1
        return (bits if high - low == 2**63 else bits % (high - low)) + low

    count = min(math.ceil(((high - low).bit_length() + _SPARE_BITS) / _BITS), 3)
    return b.map(integer, *(random.uniform(b, b.result.shape, None) for _ in range(count)))


@decomposes(aten.randperm)
def randperm(n: int, **placement: object) -> Tensor:
    return torch.rand(n).argsort()


@decomposes(aten.multinomial)
def multinomial(weights: Tensor, count: int, replacement: bool, *, generator: None) -> Tensor:
    """The largest logits, after adding Gumbel noise. The translation always draws with replacement."""
    logits = weights.detach().float().log()
    if replacement:
        logits = logits.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    noisy = logits - (-torch.rand_like(logits).clamp(min=2.0**-_BITS).log()).log()
    return noisy.argmax(-1) if replacement else noisy.topk(count).indices

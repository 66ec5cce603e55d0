"""Random numbers and dropout. The `seed` option decides them, and a node's own seed varies them further."""

import math
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, UINT32, DType, is_float, wide_dtype
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.kernels import expr
from ipusim.onnx_io.converters.reductions import arg_max
from ipusim.onnx_io.registry import OnnxBuilder, Operand, check_rank, converts
from ipusim.onnx_io.tensors import element_type
from ipusim.ops import training_forms


def _salt(seed: float | None) -> int:
    return 0 if seed is None else zlib.crc32(repr(seed).encode())


def uniform(b: OnnxBuilder, shape: Iterable[int], seed: float | None) -> Value:
    """Floats in [0, 1)."""
    keys = b.broadcast(training_forms.random_key(b, _salt(seed)), shape)
    return b(ops.Map(expr.uniform(expr.placeholder(0, UINT32))), keys)


def _scaled(b: OnnxBuilder, x: Value, scale: float, shift: float, dtype: DType) -> Value:
    if not is_float(dtype):
        raise Error(f"it makes floats, not {dtype}")
    return b.map(lambda x: (x.astype(wide_dtype(dtype)) * scale + shift).astype(dtype), x)


@converts("RandomUniform", "RandomUniformLike")
def random_uniform(
    b: OnnxBuilder,
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _scaled(b, uniform(b, like.shape if like else shape, seed), high - low, low, _dtype(dtype, like))


@converts("RandomNormal", "RandomNormalLike")
def random_normal(
    b: OnnxBuilder,
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    """By the Box-Muller transform."""
    radius, angle = (uniform(b, like.shape if like else shape, seed) for _ in range(2))
    normal = b.map(lambda r, a: np.sqrt(-2 * np.log(1 - r)) * np.cos(2 * math.pi * a), radius, angle)
    return _scaled(b, normal, scale, mean, _dtype(dtype, like))


def _dtype(code: int | None, like: Value | None) -> DType:
    return element_type(code) if code is not None else like.dtype if like else FLOAT


@converts("Bernoulli")
def bernoulli(b: OnnxBuilder, p: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    return b.cast(b(ops.Less(), uniform(b, p.shape, seed), b.cast(p, FLOAT)), _dtype(dtype, p))


@converts("Multinomial")
def multinomial(
    b: OnnxBuilder, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    """The largest logit, after adding Gumbel noise."""
    check_rank(logits, 2)
    batch, classes = logits.shape
    noise = uniform(b, (batch, sample_size, classes), seed)
    logits = b.reshape(b.cast(logits, FLOAT), (batch, 1, classes))
    noisy = b.map(lambda logit, u: logit - np.log(-np.log(u)), logits, noise)
    return b.cast(arg_max(b, noisy, axis=2, keepdims=0), element_type(dtype))


@converts("Dropout")
def dropout(
    b: OnnxBuilder,
    x: Value,
    ratio: Operand | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    is_test: int = 0,
) -> tuple[Value, Value]:
    """From opset 7 to 11 the node does not say, so it drops whenever the model trains."""
    drops = b.training and not is_test if b.opset < 12 else training_mode and b.number(training_mode)
    share = 0 if not drops else 0.5 if ratio is None else b.number(ratio)
    return training_forms.dropout(b, x, share, _salt(seed))

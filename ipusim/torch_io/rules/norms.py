"""Normalisations, each as the IPU's routine. Their weights may be float where x is half."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim import ops
from ipusim.dtypes import wide_dtype
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.converters import normalization
from ipusim.ops import training_forms
from ipusim.torch_io.registry import TorchBuilder, aten, translates


def _affine(
    b: TorchBuilder, x: Value, shape: Sequence[int], scale: Value | None, bias: Value | None
) -> tuple[Value, Value]:
    scale, bias = scale or b.full(shape, 1, x.dtype), bias or b.full(shape, 0, x.dtype)
    return b.cast(scale, x.dtype), b.cast(bias, x.dtype)


def _last_axes(x: Value, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(range(x.type.rank - len(shape), x.type.rank))


@translates(aten.layer_norm, aten.native_layer_norm)
def layer_norm(
    b: TorchBuilder,
    x: Value,
    shape: list[int],
    scale: Value | None,
    bias: Value | None,
    eps: float,
    *cudnn: bool,
) -> list[Value]:
    op = ops.LayerNormalization(_last_axes(x, shape), eps)
    y, *statistics = b.node(op, x, *_affine(b, x, (), scale, bias)).outputs
    return [y, *(b(ops.Detach(), each) for each in statistics)]


@translates(aten.rms_norm)
def rms_norm(b: TorchBuilder, x: Value, shape: list[int], scale: Value | None, eps: float | None) -> Value:
    eps = float(np.finfo(wide_dtype(x.dtype)).eps) if eps is None else eps
    return b(ops.RMSNormalization(_last_axes(x, shape), eps), x, *_affine(b, x, (), scale, None))


@translates(aten.group_norm)
def group_norm(
    b: TorchBuilder, x: Value, groups: int, scale: Value | None, bias: Value | None, eps: float, cudnn: bool
) -> Value:
    return normalization.normalize_groups(b, x, *_affine(b, x, x.shape[1:2], scale, bias), groups, eps)[0]


@translates(aten.instance_norm)
def instance_norm(
    b: TorchBuilder,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    by_input: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Value:
    if not by_input:
        assert mean and variance
        return batch_norm_in_eval(b, x, scale, bias, mean, variance, momentum, eps)
    if mean or variance:
        raise Error(
            "torch.export loses the update of the running statistics; compile the nn.InstanceNorm module"
        )
    return group_norm(b, x, x.shape[1], scale, bias, eps, cudnn)


@translates(aten._native_batch_norm_legit_no_training)
def batch_norm_in_eval(
    b: TorchBuilder,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Value:
    affine = _affine(b, mean, mean.shape, scale, bias)
    return normalization.batch_normalization(b, x, *affine, mean, variance, epsilon=eps)[0]


@translates(aten._native_batch_norm_legit.no_stats)
def by_batch_statistics(
    b: TorchBuilder,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    """The result, the mean, and the inverse standard deviation."""
    op = ops.BatchNormalization((0, *range(2, x.type.rank)), eps)
    return b.node(
        op, x, *(b.per_channel(each, x) for each in _affine(b, x, x.shape[1:2], scale, bias))
    ).outputs


@translates(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    b: TorchBuilder,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """The result, two that only PyTorch's backward reads, and the new running statistics."""
    if not training:
        return NotImplemented
    y, batch_mean, inverse_std = by_batch_statistics(b, x, scale, bias, training, momentum, eps)
    batch_variance = b(training_forms.unbiased_variance(x.type, inverse_std.type, eps), inverse_std)

    def moved(old: Value, seen: Value) -> Value:
        return b(ops.RunningAverage(1 - momentum), old, b.reshape(seen, old.shape))

    return [y, None, None, moved(mean, batch_mean), moved(variance, batch_variance)]

"""Softmax and the normalisations. Statistics are kept in float or wider, whatever `stash_type` allows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from ipusim import ops
from ipusim.dtypes import wide_dtype
from ipusim.errors import Error
from ipusim.ir import Role, Value
from ipusim.onnx_io.converters.reductions import arg_max
from ipusim.onnx_io.converters.views import flatten
from ipusim.onnx_io.registry import OnnxBuilder, converts
from ipusim.onnx_io.tensors import element_type
from ipusim.ops import training_forms

AlongAxis: TypeAlias = Callable[[OnnxBuilder, Value, int], Value]


def _along_axis(function: AlongAxis, b: OnnxBuilder, x: Value, *, axis: int = -1) -> Value:
    return function(b, x, b.axis(axis, x))


def _from_axis_on(function: AlongAxis, b: OnnxBuilder, x: Value, *, axis: int = 1) -> Value:
    if b.axis(axis, x) == x.type.rank - 1:
        return _along_axis(function, b, x)
    return b.reshape(function(b, flatten(b, x, axis=axis), 1), x.shape)


def _hardmax(b: OnnxBuilder, x: Value, axis: int) -> Value:
    return b.cast(b(ops.Equal(), arg_max(b, x, axis=axis), b.positions(x.shape, axis)), x.dtype)


_ALONG_AXIS: dict[str, AlongAxis] = {
    "Softmax": lambda b, x, axis: b(ops.Softmax(axis), x),
    "LogSoftmax": lambda b, x, axis: b(ops.LogSoftmax(axis), x),
    "Hardmax": _hardmax,
}
for _name, _function in _ALONG_AXIS.items():
    converts(_name)(partial(_from_axis_on, _function))
    converts(_name, since=13)(partial(_along_axis, _function))


@converts("LayerNormalization")
def layer_normalization(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Sequence[Value]:
    op = ops.LayerNormalization(tuple(range(b.axis(axis, x), x.type.rank)), epsilon)
    y, *statistics = b.node(op, x, scale, bias or 0).outputs
    return [y, *(b.cast(each, element_type(stash_type)) for each in statistics)]


@converts("RMSNormalization")
def rms_normalization(
    b: OnnxBuilder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    op = ops.RMSNormalization(tuple(range(b.axis(axis, x), x.type.rank)), epsilon)
    if scale.dtype == x.dtype:
        return b(op, x, scale, 0)
    return b(ops.Mul(), b.cast(b(op, x, 1, 0), scale.dtype), scale)


@converts("GroupNormalization")
def group_normalization(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """Scale and bias are for each group in opset 18, and for each channel since."""
    return normalize_groups(b, x, scale, bias, num_groups, epsilon)[0]


def normalize_groups(
    b: OnnxBuilder, x: Value, scale: Value, bias: Value, num_groups: int, epsilon: float
) -> list[Value]:
    if num_groups < 1 or _channels(x) % num_groups:
        raise Error(f"the channels of {x.type} do not make {num_groups} groups")
    grouped = b.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, math.prod(x.shape[2:])))
    scale, bias = (b.reshape(each, (num_groups, each.type.size // num_groups, 1)) for each in (scale, bias))
    y, *statistics = b.node(ops.GroupNormalization((2, 3), epsilon), grouped, scale, bias).outputs
    return [b.reshape(y, x.shape), *statistics]


@converts("InstanceNormalization")
def instance_normalization(
    b: OnnxBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    return group_normalization(b, x, scale, bias, num_groups=_channels(x), epsilon=epsilon)


@converts("BatchNormalization")
def batch_normalization(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 0,
) -> Sequence[Value]:
    """A model that trains updates the running statistics in place, and returns those same tensors."""
    statistics = scale, bias, mean, variance
    # A vector is one channel. Statistics for each position make that a channel of its own.
    if x.type.rank == 1 or (not spatial and scale.type.rank > 1):
        flat = (b.reshape(each, (each.type.size,)) for each in statistics)
        y, *rest = batch_normalization(
            b,
            flatten(b, x),
            *flat,
            epsilon=epsilon,
            momentum=momentum,
            training_mode=training_mode,
            is_test=is_test,
        )
        return [b.reshape(y, x.shape), *(b.reshape(each, scale.shape) for each in rest)]
    if any(each.shape != (_channels(x),) for each in statistics):
        raise Error(f"scale, bias, mean and variance must each have an element for each channel of {x.type}")
    if training_mode or (b.opset < 14 and any(b.wanted[1:]) and not is_test):
        if not b.training or {mean.role, variance.role} != {Role.CONSTANT}:
            return _by_batch_statistics(b, x, statistics, epsilon, momentum)
        y = training_forms.batch_normalization(b, x, scale, bias, mean, variance, epsilon, momentum)
        return y, mean, variance, *_batch_statistics(b, x, mean)
    wide = partial(b.cast, dtype=wide_dtype(x.dtype))
    factor = b(ops.Div(), wide(scale), b(ops.Sqrt(), b(ops.Add(), wide(variance), epsilon)))
    shift = b(ops.Sub(), wide(bias), b(ops.Mul(), wide(mean), factor))
    factor, shift = (b.per_channel(b.cast(each, x.dtype), x) for each in (factor, shift))
    return b(ops.Add(), b(ops.Mul(), x, factor), shift), mean, variance, mean, variance


def _by_batch_statistics(
    b: OnnxBuilder, x: Value, statistics: Sequence[Value], epsilon: float, momentum: float
) -> list[Value]:
    """Training mode that updates no stored statistics: the new ones are only outputs."""
    scale, bias, *running = statistics
    op = ops.BatchNormalization((0, *range(2, x.type.rank)), epsilon)
    y = b(op, x, *(b.per_channel(b.cast(each, x.dtype), x) for each in (scale, bias)))
    seen = _batch_statistics(b, x, running[0])
    pairs = zip(running, seen, strict=True)
    return [
        y,
        *(b.map(lambda old, new: old * momentum + new * (1 - momentum), *each) for each in pairs),
        *seen,
    ]


def _batch_statistics(b: OnnxBuilder, x: Value, like: Value) -> list[Value]:
    """The mean and the variance of each channel."""
    average, x = ops.ReduceMean((0, *range(2, x.type.rank))), b.widened(x)
    mean = b(average, x)
    variance = b(average, b(ops.Square(), b(ops.Sub(), x, mean)))
    return [b.reshape(b.cast(each, like.dtype), like.shape) for each in (mean, variance)]


@converts("LRN")
def local_response_normalization(
    b: OnnxBuilder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    """The mean square over neighbouring channels is a pool along them."""
    channels, wide = _channels(x), b.widened(x)
    rows = b.reshape(b(ops.Square(), wide), (x.shape[0], 1, channels, math.prod(x.shape[2:])))
    mean = b(ops.AveragePool((size, 1), (1, 1), (1, 1), (((size - 1) // 2, size // 2), (0, 0))), rows)
    y = b.map(lambda x, mean: x * (bias + alpha * mean) ** -beta, wide, b.reshape(mean, x.shape))
    return b.cast(y, x.dtype)


def _channels(x: Value) -> int:
    if x.type.rank < 2:
        raise Error(f"{x.type} has no axis of channels")
    return x.shape[1]

"""Activation functions, as the converters of ONNX's build them.

PyTorch's decompositions are written for values. Differentiated, they have the wrong slope at a kink, or NaN
where a branch that is not taken overflows. They also compute halves in float.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ipusim import ops
from ipusim.dtypes import is_float
from ipusim.ir import Op, Value
from ipusim.onnx_io.converters import activations
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, translates
from ipusim.torch_io.rules.arithmetic import clamp
from ipusim.torch_io.rules.operands import with_an_axis

translates(aten.gelu)(activations.gelu)
translates(aten.mish)(activations.mish)
translates(aten.hardswish)(activations.hard_swish)
translates(aten.hardsigmoid)(partial(activations.hard_sigmoid, alpha=1 / 6))


@translates(aten.hardtanh)
def hardtanh(b: TorchBuilder, x: Value, low: float, high: float) -> Value:
    return b(ops.Saturate(low, high), x) if is_float(x.dtype) else clamp(b, x, low, high)


@translates(aten.leaky_relu)
def leaky_relu(b: TorchBuilder, x: Value, slope: float) -> Value:
    return activations.leaky_relu(b, x, alpha=slope)


@translates(aten.elu)
def elu(b: TorchBuilder, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    """The translation scales positive inputs too."""
    y = activations.elu(b, _times(b, x, input_scale), alpha=alpha)
    return _times(b, y if input_scale == 1 else b(ops.Where(), b(ops.Greater(), x, 0), x, y), scale)


@translates(aten.celu)
def celu(b: TorchBuilder, x: Value, alpha: float) -> Value:
    return activations.celu(b, x, alpha=alpha)


@translates(aten.silu)
def silu(b: TorchBuilder, x: Value) -> Value:
    return b(ops.Mul(), x, b(ops.Sigmoid(), x))


@translates(aten.softplus)
def softplus(b: TorchBuilder, x: Value, beta: float, threshold: float) -> Value:
    scaled = _times(b, x, beta)
    curve = _times(b, activations.softplus(b, scaled), 1 / beta)
    return b(ops.Where(), b(ops.Greater(), scaled, threshold), x, curve)


@translates(aten.log_sigmoid, aten.log_sigmoid_forward)
def log_sigmoid(b: TorchBuilder, x: Value) -> Value:
    return b(ops.Neg(), activations.softplus(b, b(ops.Neg(), x)))


@decomposes(aten.rrelu)
def rrelu(x: Tensor, low: float, high: float, training: bool, generator: None) -> Tensor:
    slope = torch.empty_like(x).uniform_(low, high) if training else (low + high) / 2
    return torch.where(x > 0, x, x * slope)


@decomposes(aten.rrelu_with_noise_functional)
def rrelu_in_place(
    x: Tensor, noise: Tensor, low: float, high: float, training: bool, generator: None
) -> tuple[Tensor, Tensor]:
    """Only PyTorch's backward reads the noise."""
    return rrelu(x, low, high, training, generator), noise


def _normalized(kind: Callable[[int], Op], b: TorchBuilder, x: Value, dim: int, dtype: object) -> Value:
    """The translation casts to `dtype` afterwards, when the precision is lost."""
    x = with_an_axis(b, b.cast(x, b.result.dtype))
    return b(kind(b.axis(dim, x)), x)


translates(aten.softmax.int, aten._softmax)(partial(_normalized, ops.Softmax))
translates(aten.log_softmax.int, aten._log_softmax)(partial(_normalized, ops.LogSoftmax))


def _times(b: TorchBuilder, x: Value, factor: float) -> Value:
    return x if factor == 1 else b(ops.Mul(), x, factor)

"""Image classifiers: a two-layer perceptron and ResNet-50."""

import math

from ipusim import ops
from ipusim.dtypes import FLOAT, Shape
from ipusim.examples.layers import Example, Layers
from ipusim.ir import Value
from ipusim.ops import training_forms

_EPSILON, _MOMENTUM = 1e-5, 0.9  # of batch normalisation


def mlp(net: Layers, batch: int) -> Example:
    hidden = (net / "hidden").linear(_pixels(net, "x", (batch, 784)), 512, math.sqrt(2 / 784))
    hidden = (net / "relu")(ops.Relu(), hidden)
    return net.classifying((net / "output").linear(hidden, 10, math.sqrt(1 / 512)))


def resnet50(net: Layers, batch: int) -> Example:
    """Version 1.5, in which a block strides in its 3x3 convolution."""
    x = _conv_norm(net / "stem", _pixels(net, "image", (batch, 3, 224, 224)), 64, kernel=7, stride=2)
    x = (net / "stem/relu")(ops.Relu(), x)
    x = (net / "stem/pool")(ops.MaxPool((3, 3), (2, 2), (1, 1), ((1, 1), (1, 1))), x)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            x = _bottleneck(net / f"stage{stage}/block{block}", x, 64 << stage, stride)
    pool = net / "pool"
    x = pool(ops.Reshape(x.shape[:2]), pool(ops.ReduceMean((2, 3)), x))
    return net.classifying((net / "classifier").linear(x, 1000, 0.01))


def _pixels(net: Layers, name: str, shape: Shape) -> Value:
    return net.input(name, FLOAT, shape, lambda random: random.standard_normal(shape))


def _bottleneck(net: Layers, x: Value, width: int, stride: int) -> Value:
    y = (net / "reduce/relu")(ops.Relu(), _conv_norm(net / "reduce", x, width))
    y = (net / "spatial/relu")(ops.Relu(), _conv_norm(net / "spatial", y, width, kernel=3, stride=stride))
    y = _conv_norm(net / "expand", y, 4 * width, gain=0.25)  # or the variance would double in each block
    if x.shape != y.shape:
        x = _conv_norm(net / "shortcut", x, 4 * width, stride=stride, gain=0.7)
    return (net / "relu")(ops.Relu(), (net / "residual")(ops.Add(), y, x))


def _conv_norm(
    net: Layers, x: Value, channels: int, kernel: int = 1, stride: int = 1, gain: float = 1
) -> Value:
    conv, norm = net / "conv", net / "norm"
    w = conv.weight("weight", (channels, x.shape[1], kernel, kernel), math.sqrt(2 / x.shape[1]) / kernel)
    y = conv(ops.Conv((stride, stride), (1, 1), ((kernel // 2, kernel // 2),) * 2), x, w)
    scale, bias, mean, variance = (
        norm.weight(name, (channels,), 0.02, centre)
        for name, centre in [("scale", gain), ("bias", 0), ("mean", 0), ("variance", 1)]
    )
    if net.training:
        return training_forms.batch_normalization(
            norm.builder, y, scale, bias, mean, variance, _EPSILON, _MOMENTUM
        )
    factor = norm(ops.Div(), scale, norm(ops.Sqrt(), norm(ops.Add(), variance, _EPSILON)))
    shift = norm(ops.Sub(), bias, norm(ops.Mul(), mean, factor))
    per_channel = ops.Reshape((channels, 1, 1))
    return norm(ops.Add(), norm(ops.Mul(), y, norm(per_channel, factor)), norm(per_channel, shift))

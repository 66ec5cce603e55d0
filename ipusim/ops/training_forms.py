"""The training-mode forms of layers, built of several ops."""

from ipusim.dtypes import UINT32
from ipusim.ir import Builder, Role, ShapeError, Type, Value
from ipusim.kernels import expr
from ipusim.kernels.trace import trace
from ipusim.ops.assign import Assign
from ipusim.ops.elementwise import Map, cast_to
from ipusim.ops.loss import Nll, Reduction
from ipusim.ops.normalize import BatchNormalization
from ipusim.ops.random import Dropout, RandomKey
from ipusim.ops.state import RunningAverage
from ipusim.ops.views import Broadcast, Reshape


def batch_normalization(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    epsilon: float,
    momentum: float,
) -> Value:
    """x is [batch, channels, ...] and the others [channels]. `momentum` weighs the old statistics."""
    per_channel = Reshape((*scale.shape, *[1] * (x.type.rank - 2)))
    affine = [b(per_channel, cast_to(b, v, x.dtype)) for v in (scale, bias)]
    axes = (0, *range(2, x.type.rank))
    y, batch_mean, inverse_std = b.node(BatchNormalization(axes, epsilon), x, *affine).outputs
    if mean.role is Role.CONSTANT and variance.role is Role.CONSTANT:
        estimate = unbiased_variance(x.type, inverse_std.type, epsilon)
        for running, seen in ((mean, batch_mean), (variance, b(estimate, inverse_std))):
            b(Assign(), running, b(RunningAverage(momentum), running, b(Reshape(running.shape), seen)))
    return y


def unbiased_variance(x: Type, inverse_std: Type, epsilon: float, replicas: int = 1) -> Map:
    """From a batch norm's inverse_std, for its running average, as in PyTorch and PopART."""
    count = replicas * x.size // max(inverse_std.size, 1)
    unbiased = count / max(count - 1, 1)
    return Map(trace(lambda s: (1 / (s * s) - epsilon) * unbiased, [inverse_std.dtype]))


def random_key(b: Builder, salt: int = 0) -> Value:
    """One that no other node of the graph has."""
    return b(RandomKey(salt=b.graph.next_id + salt))


def checked_ratio(ratio: float) -> float:
    if not 0 <= ratio < 1:
        raise ShapeError(f"the dropout ratio must be in [0, 1), not {ratio}")
    return ratio


def dropout(b: Builder, x: Value, ratio: float, salt: int = 0) -> tuple[Value, Value]:
    """The result, and the mask of the elements that were kept."""
    if not checked_ratio(ratio):
        return x, b(Broadcast(x.shape), b.constant(True))
    key = random_key(b, salt)
    drop = Dropout(ratio)
    return b(drop, x, key), b(Map(drop.keeps(expr.placeholder(0, UINT32))), b(Broadcast(x.shape), key))


def cross_entropy(b: Builder, logits: Value, labels: Value, ignore_index: int | None = None) -> Value:
    """The mean over the rows that are not ignored. The classes are on the last axis of the logits."""
    return b(Nll(Reduction.MEAN, ignore_index, logits=True), logits, labels)

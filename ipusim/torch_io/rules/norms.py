"""Normalisations."""

from ipusim import ops
from ipusim.ir import Value
from ipusim.ops import training_forms
from ipusim.torch_io.registry import TorchBuilder, aten, translates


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
    epsilon: float,
) -> list[Value | None]:
    """The result, two that only PyTorch's backward reads, and the new running statistics."""
    if not training:
        return NotImplemented  # type: ignore[no-any-return]
    affine = scale or b.full(mean.shape, 1, x.dtype), bias or b.full(mean.shape, 0, x.dtype)
    op = ops.BatchNormalization((0, *range(2, x.type.rank)), epsilon)
    y, batch_mean, inverse_std = b.node(
        op, x, *(b.per_channel(b.cast(each, x.dtype), x) for each in affine)
    ).outputs
    batch_variance = b(training_forms.unbiased_variance(x.type, inverse_std.type, epsilon), inverse_std)

    def moved(old: Value, seen: Value) -> Value:
        return b(ops.RunningAverage(1 - momentum), old, b.reshape(seen, old.shape))

    return [y, None, None, moved(mean, batch_mean), moved(variance, batch_variance)]

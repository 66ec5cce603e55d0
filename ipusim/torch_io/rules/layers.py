"""Linear layers, convolutions, padding and dropout."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from ipusim import ops
from ipusim.dtypes import BOOL
from ipusim.ir import Value
from ipusim.onnx_io.converters import views, windows
from ipusim.ops import training_forms
from ipusim.torch_io.registry import TorchBuilder, aten, decomposes, keep_whole, translates
from ipusim.torch_io.rules.operands import Operand, as_value

keep_whole(aten.linear.default, aten.matmul.default)


def per_axis(numbers: int | Sequence[int], rank: int) -> list[int]:
    """One number stands for all the spatial axes."""
    numbers = [numbers] if isinstance(numbers, int) else list(numbers)
    return numbers * rank if len(numbers) == 1 else numbers


@decomposes(aten.bilinear)
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = functional.linear(y, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    product: Tensor = (rows * x.unsqueeze(-2)).sum(-1)
    return product if bias is None else product + bias


@translates(aten.convolution)
def convolution(
    b: TorchBuilder,
    x: Value,
    w: Value,
    bias: Value | None,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    transposed: bool,
    extras: list[int],
    groups: int,
) -> Value:
    """The translation does not spread one `output_padding` over the axes."""
    each = partial(per_axis, rank=w.type.rank - 2)
    window: Any = {"strides": each(strides), "pads": each(pads) * 2, "dilations": each(dilations)}
    if transposed:
        return windows.conv_transpose(b, x, w, bias, group=groups, output_padding=each(extras), **window)
    return windows.conv(b, x, w, bias, group=groups, **window)


@decomposes(aten.col2im)
def fold(columns: Tensor, *window: list[int]) -> Any:
    """The translation needs a batch."""
    return aten.col2im(columns.unsqueeze(0), *window).squeeze(0) if columns.dim() == 2 else NotImplemented


def _padded(
    mode: str, b: TorchBuilder, x: Value, amounts: Sequence[int], filler: Value | None = None
) -> Value:
    """PyTorch's amounts are a pair for each axis, starting with the last axis."""
    axes = [-1 - index for index in range(len(amounts) // 2)]
    return views.pad(b, x, [*amounts[::2], *amounts[1::2]], filler, axes, mode=mode)


def _padded_then_cropped(mode: str, b: TorchBuilder, x: Value, amounts: Sequence[int]) -> Value:
    """ONNX crops first, so its padding cannot repeat what a negative amount takes away."""
    return _padded(mode, b, _padded(mode, b, x, [max(n, 0) for n in amounts]), [min(n, 0) for n in amounts])


for _rank in (1, 2, 3):
    translates(getattr(aten, f"reflection_pad{_rank}d"))(partial(_padded_then_cropped, "reflect"))
    translates(getattr(aten, f"replication_pad{_rank}d"))(partial(_padded_then_cropped, "edge"))


@translates(aten.constant_pad_nd)
def constant_pad(b: TorchBuilder, x: Value, amounts: list[int], number: Operand) -> Value:
    return _padded("constant", b, x, amounts, as_value(b, number))


@translates(aten.pad)
def pad(b: TorchBuilder, x: Value, amounts: Sequence[int], mode: str, value: object) -> Any:
    """The decomposition of circular padding copies where views will do."""
    return _padded("wrap", b, x, amounts) if mode == "circular" else NotImplemented


@translates(aten.native_dropout.default)
def dropout(b: TorchBuilder, x: Value, ratio: float, train: bool | None) -> tuple[Value, Value]:
    ratio = 0 if train is False else ratio
    if ratio == 1:
        return b(ops.Mul(), x, 0), b.full(x.shape, False, BOOL)
    return training_forms.dropout(b, x, ratio)

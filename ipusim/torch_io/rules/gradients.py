"""Where a gradient stops, and where the model's own code gives it."""

from functools import partial

import torch

from ipusim import ops
from ipusim.dtypes import is_float
from ipusim.errors import Error
from ipusim.ir import Builder, Type, Value
from ipusim.torch_io.autograd import BACKWARD, Backward
from ipusim.torch_io.operators import Body, Operators
from ipusim.torch_io.registry import TorchBuilder, aten, translates
from ipusim.torch_io.tracing import traced


@translates(aten.detach, aten.detach_copy)
def detach(b: TorchBuilder, x: Value) -> Value:
    return b(ops.Detach(), x) if is_float(x.dtype) else x


@translates(torch.ops.ipusim.with_gradient)
def with_gradient(b: TorchBuilder, y: Value, others: list[Value]) -> Value:
    backward: Backward = b.notes[BACKWARD]
    types = [x.type for x in (y, *others[backward.inputs :])]
    return b(ops.WithGradient(backward.name, partial(_gradients, backward, types, b.opset)), y, *others)


def _gradients(
    backward: Backward, types: list[Type], opset: int, outside: Builder, dy: Value, *others: Value
) -> list[Value | None]:
    """Traced only now, so that a backward that nothing needs cannot fail. The precision may have changed."""
    what = f"the backward of the autograd.Function {backward.name}"
    module = traced(backward.gradients, types, what)
    assert module
    b = TorchBuilder(**vars(outside), opset=opset, wanted=(True,))
    inputs, saved = others[: backward.inputs], others[backward.inputs :]
    try:
        operands = (b.cast(x, type.dtype) for x, type in zip((dy, *saved), types, strict=True))
        parts = Body(Operators(), module)(b, *operands)
    except Error as error:
        raise Error(f"{what}: {error}") from None
    return [
        *(part and b.cast(part, x.dtype) for x, part in zip(inputs, parts, strict=True)),
        *[None] * len(saved),
    ]

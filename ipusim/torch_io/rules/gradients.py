"""Where a gradient stops, and where the model's own code gives it."""

from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ipusim import ops
from ipusim.dtypes import is_float
from ipusim.errors import concerning
from ipusim.ir import Builder, Type, Value
from ipusim.torch_io.autograd import BACKWARD, Backward
from ipusim.torch_io.calls import Call
from ipusim.torch_io.operators import Body, Operators
from ipusim.torch_io.registry import Operator, TorchBuilder, aten, translates
from ipusim.torch_io.tracing import traced


@translates(aten.detach, aten.detach_copy)
def detach(b: TorchBuilder, x: Value) -> Value:
    return b(ops.Detach(), x) if is_float(x.dtype) else x


@translates(torch.ops.ipusim.with_gradient)
def with_gradient(b: TorchBuilder, y: Value, others: list[Value]) -> Value:
    backward: Backward = b.notes[BACKWARD]
    return _with_backward(b, backward, y, others)


def _with_backward(b: TorchBuilder, backward: Backward, y: Value, others: list[Value]) -> Value:
    types = [x.type for x in (y, *others[backward.inputs :])]
    return b(ops.WithGradient(backward.name, partial(_gradients, backward, types, b.opset)), y, *others)


def keep_derivative(*operators: Operator) -> None:
    """Their gradients are traced from autograd, as their decompositions have others at some points."""
    for operator in operators:
        translates(operator)(partial(_with_derivative, operator))


def _with_derivative(operator: Operator, b: TorchBuilder, *args: Any, **kwargs: Any) -> Value:
    call = Call(operator, args, kwargs)

    def gradients(dy: torch.Tensor, *saved: torch.Tensor) -> list[torch.Tensor | None]:
        with torch.enable_grad():
            xs = [x.detach().requires_grad_(x.is_floating_point()) for x in saved]
            filled = call.taking(xs)
            y = operator(*filled.args, **filled.kwargs)
            parts = iter(torch.autograd.grad(y, [x for x in xs if x.requires_grad], dy, allow_unused=True))
        return [next(parts) if x.requires_grad else None for x in xs]

    [y] = pytree.tree_leaves(Operators().unfolded(b, call))
    y = b.cast(b.reshape(y, b.result.shape), b.result.dtype)
    if not is_float(y.dtype):
        return y
    return _with_backward(b, Backward(str(operator), len(call.operands), gradients), y, call.operands * 2)


keep_derivative(aten.xlogy.Tensor, aten.special_xlog1py.default, aten.special_entr.default)
keep_derivative(aten.sinc.default, aten.logit.default)


def _gradients(
    backward: Backward, types: list[Type], opset: int, outside: Builder, dy: Value, *others: Value
) -> list[Value | None]:
    """Traced only now, so that a backward that nothing needs cannot fail. The precision may have changed."""
    what = f"the backward of the autograd.Function {backward.name}"
    module = traced(backward.gradients, types, what)
    assert module
    b = TorchBuilder(**vars(outside), opset=opset, wanted=(True,))
    inputs, saved = others[: backward.inputs], others[backward.inputs :]
    with concerning(what):
        operands = (b.cast(x, type.dtype) for x, type in zip((dy, *saved), types, strict=True))
        parts = Body(Operators(), module)(b, *operands)
    return [
        *(part and b.cast(part, x.dtype) for x, part in zip(inputs, parts, strict=True)),
        *[None] * len(saved),
    ]

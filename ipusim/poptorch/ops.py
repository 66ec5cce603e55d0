"""PopTorch's ops that plain torch can express. Each also runs on the CPU."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ipusim.errors import Error
from ipusim.poptorch import trace
from ipusim.poptorch.enums import OverlapMode


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Reduce x, and mark the result as a loss."""
    assert reduction in ("sum", "mean", "none"), f"reduction is 'sum', 'mean' or 'none', not {reduction!r}"
    loss = x.sum() if reduction == "sum" else x.mean() if reduction == "mean" else x
    return now.marked_as_loss(loss) if (now := trace.current()) else loss


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """Every `step`th of the `size` elements from `start` on."""
    return tensor.index_select(dim, _window(tensor, dim, start, size, step))


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """A copy of the input, with `src` for the `size` elements from `start` on."""
    window, shape = _window(input, dim, start, size, 1), list(input.shape)
    shape[dim] = size
    if list(src.shape) != shape or src.dtype != input.dtype:
        raise Error(f"dynamic_update needs a src of {input.dtype} {shape}, not {src.dtype} {list(src.shape)}")
    return input.index_copy(dim, window, src)


def _window(x: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    if not -x.dim() <= dim < x.dim():
        raise Error(f"a tensor of shape {list(x.shape)} has no dimension {dim} to slice")
    if not 0 < size <= x.shape[dim] or step < 1:
        raise Error(
            f"a slice needs a size from 1 to {x.shape[dim]} and a positive step, not {size} and {step}"
        )
    return torch.as_tensor(start).reshape(1).long() + torch.arange(0, size, step)


def ipu_print_tensor(
    tensor: Tensor, title: str = "", print_gradient: bool = True, *formatting: Any, **named_formatting: Any
) -> Tensor:
    """The tensor, which each call of the compiled model prints for every micro-batch, in NumPy's format."""
    if not (now := trace.current()):
        return tensor
    if now.bodies:
        raise Error("ipu_print_tensor cannot print inside for_loop or cond; print what they return")
    with_gradient = print_gradient and now.trains and tensor.requires_grad
    now.printed.append(trace.Printed(seen := tensor.clone(), title, with_gradient))
    return seen.clone()


def nop(tensor: Tensor) -> Tensor:
    return tensor


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    """I/O tiles overlap every stream with the computation, so this only insists that there are some."""
    if (now := trace.current()) and mode is not OverlapMode.NoOverlap:
        now.overlaps_io = True
    return input_tensors


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    return set_overlap_for_input(output_tensors, mode)


def NameScope(name: str) -> nullcontext[None]:
    """Without effect: nodes are named by their modules."""
    assert isinstance(name, str), f"a NameScope takes a string, not {name!r}"
    return nullcontext()


def Attribute(**attributes: Any) -> nullcontext[None]:
    """Without effect: the compiler finds repeated code by its structure."""
    return nullcontext()


class MultiConv(nullcontext[None]):
    """Without effect: its convolutions run one after another. Its setters are refused."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Error(f"MultiConv.{name} is not supported; use set_available_memory or setPartialsType")

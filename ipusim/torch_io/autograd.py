"""What `forward` tells autograd, and `torch.export` would forget: `.data`, hooks and `autograd.Function`s."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.fx import traceback
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from ipusim.errors import Error

# Annotations of nodes.
STOPPED = "ipusim.stopped"  # it ran without autograd
BACKWARD = "ipusim.backward"  # a `Backward` on a `with_gradient`, and None on what a `forward` ran

_DATA: Any = Tensor.data
_FLAG: Any = Tensor.requires_grad
_OF_THE_FLAG = (Tensor.requires_grad_, _FLAG.__get__, _FLAG.__set__)


@torch.library.custom_op("ipusim::with_gradient", mutates_args=())
def with_gradient(y: Tensor, others: list[Tensor]) -> Tensor:
    """Marks a result of an `autograd.Function`. The others are its tensor inputs, and then what it saved."""
    return y.clone()


with_gradient.register_fake(lambda y, others: torch.empty_like(y))


@dataclass(frozen=True)
class Backward:
    """The `backward` of one call of an `autograd.Function`, for the gradient of one of its results."""

    name: str
    inputs: int
    """How many of the others are the function's inputs."""
    gradients: Callable[..., list[Tensor | None]]
    """Those of the inputs, from that of the result and the tensors that were saved."""


class GradientWatch(TorchFunctionMode):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module, self._reals = module, dict(module.named_parameters())
        self._fakes: dict[int, Tensor] = {}  # by the id of the parameter, and by their own
        self._trained: set[int] = set()  # the fakes that start out needing a gradient
        hooked = [
            (path, x) for path, x in module.named_modules() if x._backward_hooks or x._backward_pre_hooks
        ]
        self.obstacles = [
            f"the module {path or type(x).__name__!r} has a backward hook" for path, x in hooked
        ]
        self.obstacles += [
            f"the parameter {name!r} has a hook"
            for name, x in module.named_parameters()
            if x._backward_hooks or x._post_accumulate_grad_hooks
        ]

    @contextmanager
    def watching(self) -> Iterator[None]:
        for name, fake in self._module.named_parameters():
            self._fakes |= {id(self._reals.get(name, fake)): fake, id(fake): fake}
        self._trained = {id(x) for x in self._fakes.values() if x.requires_grad}
        # `Function.apply` ends in this class's, even where somebody took it before now.
        with self, patch.object(_SingleLevelFunction, "apply", classmethod(_apply), create=True):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func == _DATA.__get__:
            return self._as_read(args[0]).detach()
        if func == _DATA.__set__:
            raise Error("forward assigns to a tensor's .data; write the tensor in place, with copy_")
        if func is Tensor.register_hook:
            self.obstacles.append("forward registers a hook on a tensor")
        if func is Tensor.backward or func is torch.autograd.backward or func is torch.autograd.grad:
            raise Error(f"forward calls autograd's {func.__name__}(), which is not supported")
        if torch.compiler.is_dynamo_compiling() or func in _OF_THE_FLAG:  # the first is a region's body
            return func(*args, **(kwargs or {}))
        args, kwargs = pytree.tree_map_only(Tensor, self._as_read, (args, kwargs or {}))
        # `torch.export` overlooks `inference_mode`, and `no_grad` within an autocast.
        with nullcontext() if torch.is_grad_enabled() else traceback.annotate({STOPPED: True}):
            return func(*args, **kwargs)

    def _as_read(self, x: Tensor) -> Tensor:
        """A parameter may come from a list or a closure, and may be frozen for a while."""
        x = self._fakes.get(id(x), x)
        return x.detach() if id(x) in self._trained and not x.requires_grad else x


def _apply(function: Any, *args: Any) -> Any:
    """Capture `forward` as autograd would run it, and mark its results with `backward`."""
    inputs = [x for x in args if isinstance(x, Tensor)]
    if function is CheckpointFunction:
        return args[0](*args[2:])
    is_plumbing = function.__module__.startswith("torch.")  # of hooks, regions and custom operators
    if is_plumbing or not any(isinstance(x, FakeTensor) for x in inputs):
        return super(_SingleLevelFunction, function).apply(*args)
    context = _Context(needs_input_grad=tuple(isinstance(x, Tensor) and x.requires_grad for x in args))
    with torch.no_grad(), traceback.annotate({BACKWARD: None}):
        if function.setup_context is _SingleLevelFunction.setup_context:
            returned = function.forward(context, *args)
        else:
            returned = function.forward(*args)
            function.setup_context(context, args, returned)
    if not torch.is_grad_enabled():
        return returned
    if context.dirty_tensors:
        raise Error(
            f"the autograd.Function {function.__name__} changes an input in place; return a new tensor"
        )
    results = list(returned) if isinstance(returned, tuple) else [returned]
    saved = [x for x in pytree.tree_leaves(vars(context)) if isinstance(x, Tensor)]
    marked = list(results)
    for index, y in enumerate(results):
        if isinstance(y, Tensor):
            marked[index] = y.detach()
            if y.is_floating_point() and not any(y is x for x in context.non_differentiable):
                gradients = _gradients(function, context, args, results, index)
                with traceback.annotate({BACKWARD: Backward(function.__name__, len(inputs), gradients)}):
                    marked[index] = with_gradient(y.detach(), [*inputs, *(x.detach() for x in saved)])
    return tuple(marked) if isinstance(returned, tuple) else marked[0]


class _Context(SimpleNamespace, FunctionCtx):
    to_save: tuple[Tensor, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Tensor | None, ...]:
        return tuple(self.to_save)


def _gradients(
    function: Any, context: _Context, args: Sequence[Any], results: Sequence[Any], index: int
) -> Callable[..., list[Tensor | None]]:
    """A backward is linear, so each result's share is its value with zeros for the other results."""

    def gradients(dy: Tensor, *saved: Tensor) -> list[Tensor | None]:
        rest = iter(saved)
        restored = _Context(**pytree.tree_map_only(Tensor, lambda _: next(rest), vars(context)))
        dys = [torch.zeros(y.shape, dtype=y.dtype) if isinstance(y, Tensor) else None for y in results]
        dys[index] = dy
        parts = function.backward(restored, *dys)
        pairs = zip(args, parts if isinstance(parts, tuple) else [parts], strict=False)
        return [part for x, part in pairs if isinstance(x, Tensor)]

    return gradients

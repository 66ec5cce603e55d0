"""Parts of PyTorch that `torch.export` cannot capture, or captures wrongly, in forms that it can."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import log, nan, pi
from types import EllipsisType, NoneType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import adaptive, batchnorm, transformer
from torch.overrides import TorchFunctionMode

from ipusim.errors import Error
from ipusim.torch_io.rules.ctc import ctc_loss
from ipusim.torch_io.rules.losses import multi_margin, multilabel_margin

_BATCH_NORM = batchnorm._BatchNorm.forward


@contextmanager
def standing_in() -> Iterator[None]:
    with (
        _Functions(),
        patch.object(transformer, "_detect_is_causal_mask", _is_causal),
        patch.object(batchnorm._BatchNorm, "forward", _batch_norm),
        patch.object(nn.AdaptiveLogSoftmaxWithLoss, "forward", _adaptive_softmax_loss),
        # `torch.export` would put PyTorch's decompositions, or their shapes, in before a rule sees these.
        patch.object(torch._C._nn, "multi_margin_loss", multi_margin),
        patch.object(torch._C._nn, "multilabel_margin_loss", multilabel_margin),
    ):
        yield


class _Functions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return _FUNCTIONS.get(func, func)(*args, **(kwargs or {}))


def _is_causal(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """PyTorch reads the mask, only to choose a faster kernel."""
    return bool(is_causal)


def _batch_norm(self: Any, input: Tensor) -> Tensor:
    """With no momentum, PyTorch reads the count of batches, to weigh them all alike."""
    if self.momentum is not None or not (self.training and self.track_running_stats):
        return _BATCH_NORM(self, input)
    self._check_input_dim(input)
    y = functional.batch_norm(input, None, None, self.weight, self.bias, training=True, eps=self.eps)
    self.num_batches_tracked.add_(1)
    seen = torch.var_mean(input.detach(), (0, *range(2, input.dim())))
    for running, statistic in zip((self.running_var, self.running_mean), seen, strict=True):
        running.add_((statistic - running) / self.num_batches_tracked)
    return y


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """The operator does not declare that it writes the running statistics, so that would be lost."""
    if not use_input_stats or running_mean is None or running_var is None:
        return functional.instance_norm(
            input, running_mean, running_var, weight, bias, use_input_stats, 0, eps
        )
    seen = torch.var_mean(input.detach().flatten(2), 2)
    for running, statistic in zip((running_var, running_mean), seen, strict=True):
        running.add_((statistic.mean(0) - running) * momentum)
    return functional.instance_norm(input, weight=weight, bias=bias, eps=eps)


def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """PyTorch reads the variances, to refuse a negative one. Here that gives NaN."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var.unsqueeze(-1) if var.shape == input.shape[:-1] else var
    fixed = var.detach()
    floored = torch.where(fixed < 0, nan, fixed.clamp(min=eps)) + (var - fixed)  # the floor passes gradients
    losses: Tensor = (floored.log() + (input - target) ** 2 / floored + full * log(2 * pi)) / 2
    return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]


def _adaptive_softmax_loss(self: Any, input_: Tensor, target_: Tensor) -> Any:
    """PyTorch picks out the rows of each cluster. With static shapes, every cluster takes all the rows."""
    logs = self.log_prob(torch.atleast_2d(input_))
    picked = -functional.nll_loss(logs, target_.reshape(-1), reduction="none").reshape(target_.shape)
    return adaptive._ASMoutput(picked, -picked.mean())


def _linear_cross_entropy(*args: Any, options: object = None, **kwargs: Any) -> Tensor:
    """The options choose how PyTorch saves memory, for which the compiler has a pass of its own."""
    return functional.linear_cross_entropy(*args, **kwargs)


def _random(x: Tensor, *bounds: int | None, **options: Any) -> Tensor:
    """The overload with two bounds is named `from`, which a graph's Python code cannot spell."""
    bounds += tuple(options.pop(name) for name in ("from", "to") if name in options)
    if len(bounds) < 2 or bounds[0] is None or bounds[1] is None:
        return x.random_(*bounds, **options)
    return x.copy_(torch.randint(bounds[0], bounds[1], x.shape, **options))


def _set_item(x: Tensor, index: Any, new: Any) -> None:
    """PyTorch reads a position that is a tensor without axes, as in `cache[:, position] = key`."""
    parts = index if isinstance(index, tuple) else (index,)
    is_position = [isinstance(i, Tensor) and not i.dim() and i.element_size() > 1 for i in parts]
    others = [i for i, flag in zip(parts, is_position, strict=True) if not flag]
    if not any(is_position) or any(type(i) not in (int, slice, NoneType, EllipsisType) for i in others):
        x[index] = new
        return
    view = x[tuple(slice(None) if flag else i for i, flag in zip(parts, is_position, strict=True))]
    kept = [i for i in parts if type(i) is not int]
    widths = [view.dim() - len(kept) + 1 if i is ... else 1 for i in kept]
    indices = [
        i if isinstance(i, Tensor) else None for i, n in zip(kept, widths, strict=True) for _ in range(n)
    ]
    new = new.to(x.dtype) if isinstance(new, Tensor) else x.new_full((), new)
    torch.ops.aten.index_put_(view, indices, new[(0,) * (new.dim() - view.dim() + sum(is_position))])


def _pack(*args: object) -> Tensor:
    raise Error(
        "pack_padded_sequence is not supported, since an IPU's shapes are static; "
        "give the layer the padded batch, and mask its outputs"
    )


_FUNCTIONS: dict[object, Callable[..., Tensor | None]] = {
    torch._pack_padded_sequence: _pack,
    Tensor.__setitem__: _set_item,
    Tensor.random_: _random,
    functional.ctc_loss: ctc_loss,
    functional.gaussian_nll_loss: _gaussian_nll_loss,
    functional.instance_norm: _instance_norm,
    functional.linear_cross_entropy: _linear_cross_entropy,
}

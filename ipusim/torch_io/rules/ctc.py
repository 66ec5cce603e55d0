"""Connectionist temporal classification (Graves et al., 2006). Autodiff finds the backward recursion."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ipusim import ops
from ipusim.ir import Value
from ipusim.onnx_io.converters.views import pad
from ipusim.ops import scopes
from ipusim.torch_io.registry import TorchBuilder, translates

_NEVER = -1e30  # the logarithm of 0, but finite, so that no slope is NaN


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """A path runs through the states, which are the labels with a blank before and after each."""
    logs = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    steps, lengths = (torch.as_tensor(each).reshape(-1, 1).long() for each in (input_lengths, target_lengths))
    labels = _padded_labels(targets.long(), lengths, len(logs), blank)
    blanks = torch.full_like(labels, blank)
    states = functional.pad(torch.stack([blanks, labels], 2).flatten(1), (0, 1), value=blank)
    may_skip = states != functional.pad(states, (2, 0), value=blank)[:, :-2]
    is_running = torch.arange(len(logs)).reshape(-1, 1, 1) < steps
    logs = torch.where(is_running, logs, -math.inf)
    emitted = logs.gather(2, states.expand(len(logs), -1, -1)).clamp(min=_NEVER)
    last = _paths(emitted, may_skip, is_running)
    is_end = (torch.arange(states.shape[1]) + 1) // 2 == lengths
    losses = -torch.where(is_end, last, _NEVER).logsumexp(1)

    # PyTorch's gradient has the probabilities added to it, which a log-softmax takes out again.
    total = logs.exp().sum((0, 2))
    losses = losses + (total - total.detach())
    is_impossible = losses > -_NEVER / 2
    losses = (
        torch.where(is_impossible, 0, losses)
        if zero_infinity
        else losses * torch.where(is_impossible, math.inf, 1)
    )
    if reduction == "mean":
        return (losses / lengths.flatten().clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" else losses.reshape(log_probs.shape[1:-1])


def _padded_labels(targets: Tensor, lengths: Tensor, steps: int, blank: int) -> Tensor:
    """[batch, labels], from that or from all the targets in a row. No path has more labels than steps."""
    places = torch.arange(min(targets.shape[-1], steps))
    if targets.dim() == 1:
        targets = targets[(lengths.cumsum(0) - lengths + places).clamp(max=len(targets) - 1)]
    return torch.where(places < lengths, targets[:, : len(places)], blank)


@torch.library.custom_op("ipusim::ctc_paths", mutates_args=())
def _paths(emitted: Tensor, may_skip: Tensor, is_running: Tensor) -> Tensor:
    """The log-probability of all the paths that end in each state. It is only ever captured."""
    raise NotImplementedError


_paths.register_fake(lambda emitted, may_skip, is_running: emitted.new_empty(emitted.shape[1:]))


@translates(torch.ops.ipusim.ctc_paths)
def paths(b: TorchBuilder, emitted: Value, may_skip: Value, is_running: Value) -> Value:
    def step(b: TorchBuilder, time: Value, before: Value, emitted: Value, is_running: Value) -> list[Value]:
        one_back, two_back = (pad(b, before, [n, -n], _NEVER, [1]) for n in (1, 2))
        ways = before, one_back, b(ops.Where(), may_skip, two_back, _NEVER)
        best = b(ops.Detach(), b.map(lambda x, y, z: np.maximum(np.maximum(x, y), z), *ways))
        return [b(ops.Where(), is_running, b.map(_arrived, emitted, best, *ways), before)]

    start = pad(b, b.full((emitted.shape[1], 1), 0, emitted.dtype), [0, emitted.shape[2] - 1], _NEVER, [1])
    return scopes.scan(b, step, [start], [emitted, is_running])[0]


def _arrived(emitted: Any, best: Any, x: Any, y: Any, z: Any) -> Any:
    return emitted + best + np.log(np.exp(x - best) + np.exp(y - best) + np.exp(z - best))

"""Softmax and normalisation: reductions and maps that leave the tensor where it is."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim.kernels.trace import Traced, call
from ipusim.tile.graph import Graph
from ipusim.tile.tensor import Tensor, full
from ipusim.tilelib.elementwise import map, map_in_place
from ipusim.tilelib.reduce import axes_of, reduce, wide_dtype


def softmax(g: Graph, x: Tensor, axis: int = -1, name: str = "softmax") -> Tensor:
    largest = reduce(g, x, [axis], "maximum", name=f"{name}/max")
    out = map(g, lambda x, largest: np.exp(x - largest), x, largest, name=name)
    total = reduce(g, out, [axis], dtype=wide_dtype(x.dtype), name=f"{name}/sum")
    inverse = map(g, lambda total: np.reciprocal(total).astype(x.dtype), total, name=f"{name}/inverse")
    map_in_place(g, np.multiply, out, inverse, name=f"{name}/scale")
    return out


def log_softmax(g: Graph, x: Tensor, axis: int = -1, name: str = "logSoftmax") -> Tensor:
    """The largest terms, which are 1, are counted apart, so that a probability near 1 keeps its digits."""
    out = map(g, np.subtract, x, reduce(g, x, [axis], "maximum", name=f"{name}/max"), name=name)
    smaller = map(g, lambda x: np.where(x == 0, 0, np.exp(x)), out, name=f"{name}/exp")
    rest = reduce(g, smaller, [axis], dtype=wide_dtype(x.dtype), name=f"{name}/sum")
    largest = map(g, lambda x: (x == 0).astype(x.dtype), out, name=f"{name}/largest")
    ties = reduce(g, largest, [axis], dtype=wide_dtype(x.dtype), name=f"{name}/ties")
    logarithm = map(g, lambda a, b: np.log1p(a + (b - 1)).astype(x.dtype), rest, ties, name=f"{name}/log")
    map_in_place(g, np.subtract, out, logarithm, name=f"{name}/shift")
    return out


def normalize(
    g: Graph,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    axes: int | Sequence[int],
    epsilon: float = 1e-5,
    *,
    centred: bool = True,
    name: str = "normalize",
) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) * inverse_std * scale + bias, with the mean and inverse_std over `axes`, which are float.

    The variance takes a second pass, since the mean square less the squared mean cancels.
    """
    wide, share = wide_dtype(x.dtype), 1 / max(math.prod(x.shape[axis] for axis in axes_of(x, axes, name)), 1)
    if centred:
        mean = reduce(g, x, axes, dtype=wide, scale=share, name=f"{name}/mean")
        x = map(g, lambda x, mean: x - mean.astype(x.dtype), x, mean, name=name)
    inverse_std = reduce(g, x, axes, "square_add", dtype=wide, scale=share, name=f"{name}/variance")
    map_in_place(
        g, lambda variance: call("rsqrt", variance + epsilon), inverse_std, name=f"{name}/inverseStd"
    )

    def whiten(x: Traced, inverse_std: Traced, scale: Traced, bias: Traced) -> Any:
        return (x.astype(wide) * inverse_std).astype(x.dtype) * scale + bias  # inverse_std may exceed half

    if centred:
        map_in_place(g, whiten, x, inverse_std, scale, bias, name=f"{name}/whiten")
        return x, mean, inverse_std
    return (
        map(g, whiten, x, inverse_std, scale, bias, name=name),
        full(inverse_std.shape, 0, wide),
        inverse_std,
    )

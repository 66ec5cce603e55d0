"""Softmax, normalisation and their gradients. With `in_place`, the first operand may be overwritten."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipusim.dtypes import FLOAT, Shape, wide_dtype
from ipusim.kernels.trace import call
from ipusim.tile.graph import Graph
from ipusim.tile.groups import Replicas
from ipusim.tile.mapping import stacked
from ipusim.tile.program import AllGather, AllReduce
from ipusim.tile.tensor import Fill, Tensor, full
from ipusim.tilelib.elementwise import map, map_in_place
from ipusim.tilelib.reduce import axes_of, reduce
from ipusim.tilelib.rowwise import Formula, Passes, beside, collected, result_for, settle, sweep


def _power(x: Any, largest: Any) -> Any:
    return np.exp(x - largest)


def _exact_log(total: Any, rest: Any) -> Any:
    """Of a sum of ones and of smaller terms, which come to `rest`."""
    return np.log1p(rest + (np.rint(total - rest) - 1))


def _logarithm(x: Any, largest: Any, log_total: Any) -> Any:
    return x - largest - log_total


def _affine(centred: Any, inverse_std: Any, scale: Any, bias: Any) -> Any:
    return centred * inverse_std * scale + bias


def _shifted_affine(centred: Any, shift: Any, inverse_std: Any, scale: Any, bias: Any) -> Any:
    return _affine(centred + shift, inverse_std, scale, bias)


def _times_whitened(d: Any, x: Any, mean: Any, inverse_std: Any) -> Any:
    return d * ((x - mean) * inverse_std)


def _less_share(d: Any, p: Any, total: Any) -> Any:
    return d - p * total


def _from_share(p: Any, d: Any, total: Any) -> Any:
    return _less_share(d, p, total)


def _norm_slope(d: Any, x: Any, scale: Any, mean: Any, inverse_std: Any, gz_mean: Any, g_mean: Any) -> Any:
    return (d * scale - g_mean - (x - mean) * inverse_std * gz_mean) * inverse_std


_SOFTMAX = Passes((_power, operator.mul), reductions=2)
_SOFTMAX_GRAD = Passes((operator.mul, _less_share), reductions=1)
_NORM = Passes((operator.sub, _affine), reductions=2)
_NORM_GRAD = Passes((_times_whitened, _norm_slope), reductions=2)


def exponentials(
    g: Graph, x: Tensor, largest: Tensor, out: Tensor, axis: int, name: str = "exponentials"
) -> Tensor:
    """Write exp(x - largest) to `out`, and return its sums, in float."""
    sweep(g, _power, out, x, largest, name=name)
    return reduce(g, out, [axis], dtype=wide_dtype(x.dtype), name=f"{name}/sum")


def settle_for_softmax(g: Graph, x: Tensor, axis: int, name: str) -> Tensor:
    return settle(g, x, axes_of(x, axis, name), _SOFTMAX, name)


def softmax(g: Graph, x: Tensor, axis: int = -1, name: str = "softmax", *, in_place: bool = False) -> Tensor:
    settled = settle_for_softmax(g, x, axis, name)
    out = result_for(g, settled, in_place or settled is not x, name)
    largest = reduce(g, settled, [axis], "maximum", name=f"{name}/max")
    inverse = exponentials(g, settled, largest, out, axis, name)
    map_in_place(g, np.reciprocal, inverse, name=f"{name}/inverse")
    sweep(g, np.multiply, out, out, inverse, name=f"{name}/scale")
    return out


def log_softmax(
    g: Graph, x: Tensor, axis: int = -1, name: str = "logSoftmax", *, in_place: bool = False
) -> Tensor:
    settled = settle_for_softmax(g, x, axis, name)
    largest = reduce(g, settled, [axis], "maximum", name=f"{name}/max")
    powers = g.clone(settled, name)
    total = exponentials(g, settled, largest, powers, axis, f"{name}/exp")
    if x.dtype.itemsize < FLOAT.itemsize:
        map_in_place(g, np.log, total, name=f"{name}/log")
    else:  # The sum lacks digits that a probability near 1 needs, so the terms below 1 are summed apart.
        map_in_place(g, lambda x: np.where(1 - x > 0, x, 0), powers, name=f"{name}/smaller")
        rest = reduce(g, powers, [axis], name=f"{name}/rest")
        map_in_place(g, _exact_log, total, rest, name=f"{name}/log")
    out = settled if in_place and settled.is_writable else powers
    sweep(g, _logarithm, out, settled, largest, total, name=f"{name}/shift")
    return out


def softmax_grad(
    g: Graph, dp: Tensor, p: Tensor, axis: int, name: str = "softmaxGrad", *, in_place: bool = False
) -> Tensor:
    """Of the logits: p * dp - p * sum(p * dp)."""
    p = settle(g, p, axes_of(p, axis, name), _SOFTMAX_GRAD, name)
    near = beside(g, dp, p, name)
    out = result_for(g, near, in_place or near is not dp, name)
    sweep(g, np.multiply, out, near, p, name=f"{name}/weighted")
    expected = reduce(g, out, [axis], dtype=wide_dtype(p.dtype), name=f"{name}/expected")
    sweep(g, _less_share, out, out, p, expected, name=name)
    return out


def log_softmax_grad(g: Graph, dy: Tensor, x: Tensor, axis: int, name: str = "logSoftmaxGrad") -> Tensor:
    """Of the logits x: dy - softmax(x) * sum(dy)."""
    p = softmax(g, x, axis, name)
    dy = beside(g, dy, p, name)
    total = reduce(g, dy, [axis], dtype=wide_dtype(x.dtype), name=f"{name}/sum")
    sweep(g, _from_share, p, p, dy, total, name=name)
    return p


def normalize(
    g: Graph,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    axes: int | Sequence[int],
    epsilon: float = 1e-5,
    *,
    centred: bool = True,
    replicas: int = 1,
    in_place: bool = False,
    name: str = "normalize",
) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) * inverse_std * scale + bias, with the mean and inverse_std over `axes`, which are float.

    The variance takes a second pass, since the mean square less the squared mean cancels. Each group of
    `replicas` neighbours normalises its tensors as one. Without `centred`, it is an RMS norm.
    """
    axes, wide = axes_of(x, axes, name), wide_dtype(x.dtype)
    settled, share = settle(g, x, axes, _with_vectors(_NORM, x, axes, scale, bias), name), _share(x, axes)
    out = result_for(g, settled, in_place or settled is not x, name)
    mean = full([1 if axis in axes else extent for axis, extent in enumerate(x.shape)], 0, wide)
    if centred:
        mean = reduce(g, settled, axes, dtype=wide, scale=share, name=f"{name}/mean")
        mean = collected(g, mean, out, f"{name}/mean")
        sweep(g, np.subtract, out, settled, mean, name=f"{name}/centre")
        settled = out
    variance = reduce(g, settled, axes, "square_add", dtype=wide, scale=share, name=f"{name}/variance")
    variance = collected(g, variance, out, f"{name}/variance")
    formula: Formula = _affine
    shifts = []
    if replicas > 1 and x.size:
        own, (mean, variance) = mean, _pooled(g, mean, variance, replicas, f"{name}/pooled")
        formula, shifts = _shifted_affine, [map(g, np.subtract, own, mean, name=f"{name}/shift")]
    inverse_std = map(
        g, lambda variance: call("rsqrt", variance + epsilon), variance, name=f"{name}/inverseStd"
    )
    sweep(g, formula, out, settled, *shifts, inverse_std, scale, bias, name=name)
    return out, mean, inverse_std


def _pooled(g: Graph, mean: Tensor, variance: Tensor, replicas: int, name: str) -> tuple[Tensor, Tensor]:
    """Those of a group's tensors together. Each member gets all the others', so one collective is enough."""
    own = [beside(g, mean, variance, name), variance]
    layout = stacked(g.layout(variance), replicas)
    means, variances = (g.variable(mean.dtype, layout.shape, name, layout=layout) for _ in own)
    g.append(AllGather(own, [means, variances], Replicas(replicas)))
    mean = reduce(g, means, 0, scale=1 / replicas, name=f"{name}/mean")
    map_in_place(
        g, lambda variance, own, mean: variance + np.square(own - mean), variances, means, mean, name=name
    )
    return mean[0], reduce(g, variances, 0, scale=1 / replicas, name=f"{name}/variance")[0]


def normalize_grad(
    g: Graph,
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    statistics: tuple[Tensor, Tensor],
    axes: Sequence[int],
    affine: Shape,
    *,
    centred: bool = True,
    replicas: int = 1,
    wanted: Sequence[bool] = (True, True, True),
    name: str = "normalizeGrad",
) -> list[Tensor]:
    """Those wanted of the gradients of x, and of a scale and a bias of the shape `affine`.

    With z the whitened x, all three come from sums of dy * z and of dy. The axes along which the scale is
    constant are summed first, once for all three. One buffer holds each product in turn, and then dx.
    """
    of_x, of_scale, of_bias = wanted
    x = settle(g, x, axes, _with_vectors(_NORM_GRAD, x, axes, scale), name)
    dy, out, wide = beside(g, dy, x, name), g.clone(x, name), wide_dtype(x.dtype)
    constant = [axis for axis, extent in enumerate(affine) if extent != x.shape[axis]]
    shared = [axis for axis in axes if axis in constant]
    share = _share(x, axes)
    of_affine: list[Tensor] = []

    def summed(terms: Tensor, for_affine: bool, for_x: bool, label: str) -> Tensor:
        """Adds to `of_affine`, and returns the mean of terms * scale."""
        if shared and for_x:
            terms = collected(g, reduce(g, terms, shared, dtype=wide, name=f"{label}/sum"), x, f"{label}/sum")
        if for_affine:
            of_affine.append(reduce(g, terms, constant, dtype=x.dtype, name=label))
        if not for_x:
            return full((), 0, wide)
        if not shared:
            sweep(g, np.multiply, out, terms, scale, name=f"{label}/scaled")
            return reduce(g, out, axes, dtype=wide, scale=share, name=f"{label}/mean")
        scaled = map(g, lambda total, scale: total * scale.astype(wide) * share, terms, scale, name=label)
        is_done = all(scaled.shape[axis] == 1 for axis in axes)
        return scaled if is_done else reduce(g, scaled, axes, name=f"{label}/mean")

    if of_x or of_scale:
        sweep(g, _times_whitened, out, dy, x, *statistics, name=f"{name}/whiten")
    gz_mean = summed(out, of_scale, of_x, f"{name}/scale")
    g_mean = summed(dy, of_bias, of_x and centred, f"{name}/bias")
    if not of_x:
        return of_affine
    if replicas > 1 and x.size:
        g.append(AllReduce([gz_mean, g_mean] if centred else gz_mean, "mean", Replicas(replicas)))
    sweep(g, _norm_slope, out, dy, x, scale, *statistics, gz_mean, g_mean, name=name)
    return [out, *of_affine]


def _with_vectors(passes: Passes, x: Tensor, axes: Sequence[int], *operands: Tensor) -> Passes:
    stored = (
        each.broadcast(x.shape).before_broadcast() for each in operands if not isinstance(each.source, Fill)
    )
    return passes._replace(vectors=sum(all(each.shape[a] == x.shape[a] for a in axes) for each in stored))


def _share(x: Tensor, axes: Sequence[int]) -> float:
    """Of each term in a mean."""
    return 1 / max(math.prod(x.shape[axis] for axis in axes), 1)

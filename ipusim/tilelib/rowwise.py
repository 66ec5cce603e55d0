"""What softmax, the norms and the losses are made of: passes over a tensor that stays on its tiles.

A row is the elements along the axes that a routine reduces. The routine settles its operand once, on the
tiles where all its passes together are cheapest. From then on only each row's statistics travel.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ipusim.dtypes import Array, DType, device_bytes, wide_dtype
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.numerics import Launch
from ipusim.kernels.trace import trace
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.compute import Access, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.program import Copy
from ipusim.tile.tensor import Fill, Tensor
from ipusim.tilelib.elementwise import Map, execute_over
from ipusim.tilelib.elementwise_cycles import map_cycles
from ipusim.tilelib.reduce_cycles import reduction_cycles
from ipusim.tilelib.spread import Share, cheapest_layout, exchange_cycles

Formula: TypeAlias = Callable[..., Any]
_FEWER = 8  # times as few holders repay the exchange that collects a statistic


@dataclass(frozen=True)
class Sweep(Map):
    """A loop at the rate of the tensor's own dtype, which rounds once, as the IPU's scaled add does.

    So the statistics and the terms between may lie beyond the range of half. `expression` has the tensor's
    dtype throughout, and sets the cycles.
    """

    unrounded: Expr

    def bind(self, site: Site, *arrays: Array) -> Launch:
        return Map(self.unrounded, self.in_place, self.scalars).bind(site, *arrays)

    def code(self, target: Target, work: Workload) -> tuple[Hashable, int]:
        key, size = super().code(target, work)
        return (Sweep, key), size

    def describe(self) -> str:
        return f"{'sweepInPlace' if self.in_place else 'sweep'} {self.expression}"


class Passes(NamedTuple):
    """What a routine does to its tensor."""

    sweeps: tuple[Formula, ...]
    reductions: int
    vectors: int = 0  # operands as long as a row, such as a layer norm's scale, which every row reads


def settle(g: Graph, x: Tensor, axes: Sequence[int], passes: Passes, name: str) -> Tensor:
    """`x` itself, or a copy on tiles that suit the passes better."""
    if not x.size:
        return x
    has_tiles = x.layout.is_complete and not x.has_repeats
    cost = _Cost(passes, x.dtype, x.size, is_scalar=math.prod(x.shape[axis] for axis in axes) == x.size)
    layout = cheapest_layout(g, cost, x.shape, x.dtype, axes, x.layout if has_tiles else None, [x])
    return _on(g, x, layout, name, "its rows are quicker to work on in another layout")


def beside(g: Graph, x: Tensor, other: Tensor, name: str) -> Tensor:
    """`x` itself, or a copy on the tiles of `other`, so that it travels once and not in every pass."""
    return _on(g, x, other.layout, name, f"{other.name} is on other tiles") if x.size else x


def result_for(g: Graph, x: Tensor, is_spare: bool, name: str) -> Tensor:
    """Where the passes over `x` write: over it, if nothing else needs it."""
    return x if is_spare and x.is_writable else g.clone(x, name)


def sweep(g: Graph, formula: Formula, out: Tensor, *operands: Tensor, name: str) -> None:
    """Write the formula of the operands, which broadcast, to `out`. That may be the first of them."""
    in_place = operands[0] is out
    fills = tuple(x.source.value if isinstance(x.source, Fill) else None for x in operands)
    inputs = [x for x, fill in zip(operands, fills, strict=True) if fill is None]
    repeated = frozenset(index for index, x in enumerate(inputs) if x.before_broadcast().size < out.size)
    own, unrounded = _expressions(formula, out.dtype, tuple(x.dtype for x in operands), fills)
    for index in repeated if out.size else ():
        stored = inputs[index].broadcast(out.shape).before_broadcast()
        g.suggest(stored, partial(_in_few_pieces, g, stored, out))
    codelet = Sweep(own, in_place, repeated, unrounded)
    execute_over(g, name, codelet, out, Access.INOUT if in_place else Access.OUTPUT, inputs[in_place:])


def collected(g: Graph, statistic: Tensor, x: Tensor, name: str) -> Tensor:
    """A statistic of `x`, or a copy on fewer tiles: each holder costs every sweep a message, and code."""
    if not x.size:
        return statistic
    layout = _in_few_pieces(g, statistic, x)
    if statistic.layout.tiles.size <= _FEWER * layout.tiles.size:
        return statistic
    return _on(g, statistic, layout, name, "a statistic lies on many tiles, and each part goes to many")


def _in_few_pieces(g: Graph, small: Tensor, x: Tensor) -> Layout:
    """For a tensor that broadcasts against `x`: on the tiles that read it, and not thinly."""
    axes = tuple(axis for axis, extent in enumerate(small.shape) if extent != x.shape[axis])
    return mapping.collapsed(g.layout(x), axes, mapping.LEAST_BYTES // device_bytes(small.dtype))


def _on(g: Graph, x: Tensor, layout: Layout, name: str, reason: str) -> Tensor:
    if not x.has_repeats:
        g.suggest(x, lambda: layout)
    if g.layout(x) is layout and not x.has_repeats:
        return x
    moved = g.variable(x.dtype, x.shape, name, layout=layout)
    g.append(Copy(x, moved, reason))
    return moved


@lru_cache(256)
def _expressions(
    formula: Formula, dtype: DType, operands: tuple[DType, ...], fills: tuple[float | None, ...]
) -> tuple[Expr, Expr]:
    """All in `dtype`; and in float from the operands as they are. A fill becomes a literal."""

    def in_dtype(working: DType, stored: Sequence[DType]) -> Expr:
        numbers = iter(range(len(fills)))
        leaves = [
            expr.cast(expr.placeholder(next(numbers), own), working)
            if fill is None
            else expr.literal(fill, working)
            for own, fill in zip(stored, fills, strict=True)
        ]
        return expr.cast(trace(formula, [working] * len(leaves)).substitute(leaves), dtype)

    return in_dtype(dtype, [dtype] * len(operands)), in_dtype(wide_dtype(dtype), operands)


@dataclass(frozen=True)
class _Cost:
    passes: Passes
    dtype: DType
    elements: int
    is_scalar: bool

    def __call__(self, target: Target, share: Share) -> Array:
        sweeps, reductions, vectors = self.passes
        wide, is_cut = wide_dtype(self.dtype), share.pieces > 1
        cycles = reductions * reduction_cycles(target, self.dtype, wide, share, self.is_scalar)
        for formula in sweeps:
            count = len(inspect.signature(formula).parameters)
            expression, repeated = trace(formula, [self.dtype] * count), frozenset(range(1, count))
            cycles = cycles + map_cycles(target, expression, repeated, share.rows * share.length, np.array(1))
        # Each statistic goes back to the tiles that share its row, and the vectors come with the last.
        statistic = share.rows * device_bytes(wide) * is_cut
        multicast = np.where(is_cut, 1, target.exchange_pair_speedup)  # if neighbours need the same part
        last = statistic + vectors * share.length * device_bytes(self.dtype) / multicast
        earlier = (len(sweeps) - 1) * is_cut * exchange_cycles(target, statistic)
        # However few its bytes, an exchange lasts until they have crossed the tiles that it spans.
        spanned = np.minimum(self.elements / (share.rows * share.length * target.tiles), 1)
        waiting = target.exchange_crossing_cycles * np.sqrt(spanned) - target.exchange_turnaround_cycles
        flowing = statistic / target.exchange_bytes_per_cycle
        cycles = cycles + (reductions + len(sweeps)) * is_cut * np.maximum(waiting - flowing, 0)
        return np.asarray(cycles + earlier + (last > 0) * exchange_cycles(target, last))

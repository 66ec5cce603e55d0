"""The gradient of pooling. Each tile takes a block of the inputs, and fetches the windows that touch it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from ipusim.dtypes import Array, Shape, wide_dtype
from ipusim.kernels import expr
from ipusim.kernels.elementwise import bind_map
from ipusim.kernels.numerics import Launch
from ipusim.kernels.window import Window
from ipusim.target import Target
from ipusim.tile.boxes import Boxes, holdings
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.tensor import Tensor, full
from ipusim.tilelib import elementwise
from ipusim.tilelib.pool_plan import CHANNELS, Problem, beside, covers_whole, result_layout, window_cycles
from ipusim.tilelib.windows import input_span, local_window

_Index: TypeAlias = tuple[slice, ...]


@dataclass(frozen=True)
class PoolGrad(Codelet):
    """dx from dy. With x as a third operand the pool took maxima, and else averages."""

    window: Window
    of_max: bool

    @property
    def loop(self) -> str:
        return "maximum_gradient" if self.of_max else "vector"

    def bind(self, site: Site, *arrays: Array) -> Launch:
        dx, dy = arrays[:2]
        total = np.empty(dx.shape, wide_dtype(dx.dtype))
        narrowed = expr.cast(expr.placeholder(0, total.dtype), dx.dtype)
        store = bind_map(narrowed, dx, [total], site.numerics, site.position)
        taps = self._taps(site, dy.shape, 0, dx.shape)
        searched = self._taps(site, dy.shape, 2, arrays[2].shape) if self.of_max else []

        def launch(seed: int) -> None:
            total.fill(0)
            shares = dy.astype(total.dtype) / (1 if self.of_max else len(taps))
            winners = _first_maxima(arrays[2].astype(total.dtype), dy.shape, searched) if searched else None
            for tap, (outputs, inputs) in enumerate(taps):
                share = shares[outputs]
                total[inputs] += share if winners is None else np.where(winners[outputs] == tap, share, 0)
            store(seed)

        return launch

    def _taps(self, site: Site, field: Shape, operand: int, shape: Shape) -> list[tuple[_Index, _Index]]:
        """For each tap, the outputs at which it falls inside the operand's block, and where."""
        kernel = self.window.kernel
        window = local_window(
            self.window, kernel, site.corners[1][2:], (0,) * len(kernel), site.corners[operand][2:]
        )
        taps = []
        for tap in np.ndindex(kernel):
            outputs, inputs = [slice(None)] * 2, [slice(None)] * 2
            for axis, stride in enumerate(window.strides):
                offset = tap[axis] * window.dilations[axis] - window.pads[axis]
                first = max(-(offset // stride), 0)
                end = max(min((shape[2 + axis] - 1 - offset) // stride + 1, field[2 + axis]), first)
                outputs.append(slice(first, end))
                inputs.append(slice(first * stride + offset, end * stride + offset, stride))
            taps.append((tuple(outputs), tuple(inputs)))
        return taps

    def cycles(self, target: Target, work: Workload) -> Array:
        return window_cycles(target, work.dtypes[1], self.window, work.total(work.boxes[1].sizes), self.loop)

    def flops(self, work: Workload) -> int:
        return int(work.boxes[1].sizes.sum()) * math.prod(self.window.kernel)

    def describe(self) -> str:
        return f"poolGrad {'max' if self.of_max else 'average'} {'x'.join(map(str, self.window.kernel))}"


def _first_maxima(x: Array, field: Shape, taps: Sequence[tuple[_Index, _Index]]) -> Array:
    best, winners = np.full(field, -np.inf, x.dtype), np.zeros(field, np.int32)
    for tap, (outputs, inputs) in enumerate(taps):
        winners[outputs] = np.where(x[inputs] > best[outputs], tap, winners[outputs])
        np.maximum(best[outputs], x[inputs], out=best[outputs])
    return winners


def pool_grad(g: Graph, dy: Tensor, window: Window, shape: Shape, x: Tensor | None = None) -> Tensor:
    """The gradient of the pool's input, of `shape`. Give that input for a pool of maxima."""
    if not dy.size or not math.prod(shape):
        return full(shape, 0, dy.dtype)
    if x is None and covers_whole(window, shape, dy.shape):
        taps, wide = math.prod(window.kernel), wide_dtype(dy.dtype)
        shares = elementwise.map(g, lambda dy: (dy.astype(wide) / taps).astype(dy.dtype), dy, name="poolGrad")
        return shares.broadcast(shape)
    codelet = PoolGrad(window, x is not None)
    problem = Problem(window, shape, dy.shape, dy.dtype, codelet.loop, is_gradient=True)
    layout = result_layout(problem, g.target, g.tiles, [dy] if x is None else [dy, x])
    dx = g.variable(dy.dtype, shape, "poolGrad", layout=layout)
    steps = zip(layout.cuts[2:], window.strides, strict=True)
    g.suggest(dy, lambda: beside(layout, dy.shape, [cuts[:-1] // stride for cuts, stride in steps]))
    touching, under = _blocks(layout, dy.shape, window)
    inputs = [Operand(dy, touching)] if x is None else [Operand(dy, touching), Operand(x, under)]
    g.execute("poolGrad", codelet, Operand(dx, holdings(layout), Access.OUTPUT), *inputs)
    return dx


@lru_cache(1024)
def _blocks(layout: Layout, field: Shape, window: Window) -> tuple[Boxes, Boxes]:
    """The windows that touch each block of dx, and the inputs under those windows."""
    shape = layout.shape
    writes = holdings(layout)
    touching = list(zip(writes.low.T, writes.high.T, strict=True))
    under = list(touching)
    for axis, (taps, stride, pad) in enumerate(zip(window.kernel, window.strides, window.pads, strict=True)):
        low, high = touching[2 + axis]
        reach = (taps - 1) * window.dilations[axis]
        first = np.clip(-((reach - low - pad) // stride), 0, field[2 + axis])
        touching[2 + axis] = first, np.clip((high - 1 + pad) // stride + 1, first, field[2 + axis])
        under[2 + axis] = input_span(window, axis, shape[2 + axis], touching[2 + axis], (0, taps))
    windows, inputs = (Boxes.grid(writes.tiles, spans, CHANNELS) for spans in (touching, under))
    return windows, inputs

"""Pooling. Each tile takes a block of the outputs, and fetches the inputs under it."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ipusim.dtypes import Array, DType, Ints, Shape, device_bytes
from ipusim.errors import unknown
from ipusim.kernels.linear import bind_pool
from ipusim.kernels.numerics import Launch
from ipusim.kernels.window import Window
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import Boxes, holdings
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.tensor import Tensor
from ipusim.tilelib.windows import Padding, PerAxis, input_span, local_pads, local_window, window_over

CHANNELS = 1  # the vertices take a vector of channels at a time


@dataclass(frozen=True)
class Pool(Codelet):
    kind: str
    window: Window

    def bind(self, site: Site, *arrays: Array) -> Launch:
        out, x = arrays
        kernel = self.window.kernel
        window = local_window(
            self.window, kernel, site.corners[0][2:], (0,) * len(kernel), site.corners[1][2:]
        )
        kind, scale = ("sum", 1 / math.prod(kernel)) if self.kind == "average" else (self.kind, 1.0)
        return bind_pool(kind, out, x, window, site.numerics, site.position, scale)

    def variants(self, *corners: Ints) -> list[Ints]:
        out, x = corners
        return [local_pads(self.window, out[:, 2:], 0, x[:, 2:])]

    def cycles(self, target: Target, work: Workload) -> Array:
        return window_cycles(target, work.dtypes[0], self.window, work.total(work.boxes[0].sizes))

    def flops(self, work: Workload) -> int:
        return int(work.boxes[0].sizes.sum()) * math.prod(self.window.kernel)

    def describe(self) -> str:
        return f"pool {self.kind} {'x'.join(map(str, self.window.kernel))}"


def window_cycles(
    target: Target, dtype: DType, window: Window, windows: Array, loop: str = "vector"
) -> Array:
    """For each tap, the workers share a loop over the tile's windows."""
    vertex = target.vertex["pool"]
    vectors = np.ceil(windows * device_bytes(dtype) / (target.vector_bytes * target.workers))
    each_tap = vertex["tap"] + vertex[loop] * vectors
    return np.asarray(target.workers * (vertex["setup"] + math.prod(window.kernel) * each_tap))


def pool(
    g: Graph,
    x: Tensor,
    kind: str,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    name: str = "pool",
) -> Tensor:
    """The max, sum or average of each window of x [N, C, ...]. The stride is the kernel unless given."""
    if kind not in ("max", "sum", "average"):
        raise unknown("kind of pool", kind, ("max", "sum", "average"))
    window, field = window_over(x, kernel, kernel if stride is None else stride, padding, dilation)
    out = g.variable(x.dtype, (*x.shape[:2], *field), name)
    if out.size:
        layout, writes, reads = _blocks(x.shape, out.shape, window, g.tiles, g.grain(x.dtype))
        g.suggest(out, lambda: layout)
        if x.size:
            g.suggest(x, lambda: by_channel_vectors(x.shape, g.tiles, g.grain(x.dtype)))
        g.execute(name, Pool(kind, window), Operand(out, writes, Access.OUTPUT), Operand(x, reads))
    return out


@lru_cache(1024)
def _blocks(
    shape: Shape, out: Shape, window: Window, tiles: range, grain: int
) -> tuple[Layout, Boxes, Boxes]:
    layout = by_channel_vectors(out, tiles, grain)
    writes = holdings(layout)
    spans = list(zip(writes.low.T, writes.high.T, strict=True))
    for axis, taps in enumerate(window.kernel):
        spans[2 + axis] = input_span(window, axis, shape[2 + axis], spans[2 + axis], (0, taps))
    return layout, writes, Boxes.grid(writes.tiles, spans, CHANNELS)


def by_channel_vectors(shape: Shape, tiles: range, grain: int) -> Layout:
    grains = [grain if axis == CHANNELS else 1 for axis in range(len(shape))]
    splits = mapping.best_splits(tuple(map(mapping.ceil_div, shape, grains)), len(tiles))
    table = np.array(tiles[: math.prod(splits)]).reshape(splits)
    return Layout(list(map(mapping.even_cuts, shape, splits, grains)), table, CHANNELS)

"""Pooling. Each tile takes a block of the outputs, and fetches the inputs under it."""

import math
from dataclasses import dataclass
from functools import lru_cache

from ipusim.dtypes import Array, Ints, Shape
from ipusim.errors import unknown
from ipusim.kernels.linear import bind_pool
from ipusim.kernels.numerics import Launch
from ipusim.kernels.window import Window
from ipusim.target import Target
from ipusim.tile.boxes import Boxes, holdings
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.tensor import Tensor
from ipusim.tilelib.pool_plan import CHANNELS, Problem, beside, covers_whole, result_layout, window_cycles
from ipusim.tilelib.reduce import reduce
from ipusim.tilelib.windows import Padding, PerAxis, input_span, local_pads, local_window, window_over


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
    """The max, sum or average of each window of x [N, C, ...]. The stride is the kernel unless given.

    The other arguments are as for `conv`. Padding counts towards an average, as zeros.
    """
    if kind not in ("max", "sum", "average"):
        raise unknown("kind of pool", kind, ("max", "sum", "average"))
    window, field = window_over(x, kernel, kernel if stride is None else stride, padding, dilation)
    pooled = (*x.shape[:2], *field)
    if covers_whole(window, x.shape, pooled):
        scale = 1 / math.prod(window.kernel) if kind == "average" else 1.0
        return reduce(g, x, range(2, x.rank), "maximum" if kind == "max" else "add", scale=scale, name=name)
    out = g.variable(x.dtype, pooled, name)
    if out.size:
        layout = result_layout(Problem(window, x.shape, pooled, x.dtype), g.target, g.tiles, [x])
        g.suggest(out, lambda: layout)
        if x.size:
            steps = zip(layout.cuts[2:], window.strides, window.pads, strict=True)
            starts = [cuts[:-1] * stride - pad for cuts, stride, pad in steps]
            g.suggest(x, lambda: beside(layout, x.shape, starts))
        writes = Operand(out, holdings(layout), Access.OUTPUT)
        g.execute(name, Pool(kind, window), writes, Operand(x, _under(layout, x.shape, window)))
    return out


@lru_cache(1024)
def _under(layout: Layout, shape: Shape, window: Window) -> Boxes:
    """The inputs under each block of outputs."""
    writes = holdings(layout)
    spans = list(zip(writes.low.T, writes.high.T, strict=True))
    for axis, taps in enumerate(window.kernel):
        spans[2 + axis] = input_span(window, axis, shape[2 + axis], spans[2 + axis], (0, taps))
    return Boxes.grid(writes.tiles, spans, CHANNELS)

"""A random seed for each micro-batch and replica."""

from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import UINT32, Array
from ipusim.kernels.numerics import Launch
from ipusim.target import Target
from ipusim.tile.boxes import holdings
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.tensor import Tensor


@dataclass(frozen=True)
class NextSeed(Codelet):
    seed: int

    def bind(self, site: Site, *arrays: Array) -> Launch:
        count, out = arrays

        def launch(_: int) -> None:
            out[...] = np.random.SeedSequence([count.item(), site.replica, self.seed]).generate_state(1)[0]
            count[...] = count + 1

        return launch

    def cycles(self, target: Target, work: Workload) -> Array:
        return np.asarray(work.total() * target.workers * target.vertex["seed"]["hash"])


def next_seed(g: Graph, count: Tensor, seed: int) -> Tensor:
    """A uint32 that depends on the seed, the replica and the count, which it then increments."""
    layout = g.layout(count)
    out = g.variable(UINT32, (), "seed", layout=layout)
    boxes = holdings(layout)
    g.execute(
        "nextSeed", NextSeed(seed), Operand(count, boxes, Access.INOUT), Operand(out, boxes, Access.OUTPUT)
    )
    return out

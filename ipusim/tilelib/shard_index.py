"""The one value by which a program that all shards run can tell them apart."""

from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import INT32, Array
from ipusim.kernels.numerics import Launch
from ipusim.target import Target
from ipusim.tile.boxes import holdings
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.tensor import Tensor


@dataclass(frozen=True)
class ShardIndex(Codelet):
    def bind(self, site: Site, *arrays: Array) -> Launch:
        [out] = arrays
        return lambda _: out.fill(site.shard)

    def cycles(self, target: Target, work: Workload) -> Array:
        """One store, by one worker."""
        return np.asarray(work.total() * target.workers)


def shard_index(g: Graph, name: str = "shardIndex") -> Tensor:
    """The number of the shard that runs the program, as an int32 scalar."""
    out = g.variable(INT32, (), name)
    g.execute(name, ShardIndex(), Operand(out, holdings(g.layout(out)), Access.OUTPUT))
    return out

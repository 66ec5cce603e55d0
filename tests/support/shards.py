"""Tile programs for several shards."""

import numpy as np

import ipusim
from ipusim import tile, tilelib

SMALL = ipusim.Target.load("gc200", tiles=8)


def on(g, ipu, size=4096, dtype=np.float32):
    with g.on_ipu(ipu):
        return g.variable(dtype, [size], layout=g.balanced((size,), np.dtype(dtype)))


def two_stages(shards, spelt_out=False):
    """An all-reduce on the first stage, a copy to the second, and a sum there."""
    count = shards if spelt_out else 1
    g = tile.Graph(SMALL, ipus=2 * count, shards=shards // count)
    xs, ys = ([on(g, stage * count + ipu) for ipu in range(count)] for stage in (0, 1))
    g.append(tile.AllReduce(xs, group=tile.Ipus(shards) if spelt_out else tile.Shards()), tile.Copy(xs, ys))
    for ipu, y in enumerate(ys, count):
        with g.on_ipu(ipu):
            tilelib.matmul(g, y.reshape((64, 64)), y.reshape((64, 64)), name="product")
    g.complete_mappings()
    return ipusim.Profile.of(g)

"""A tile program by hand: row sums, with the rows on the tiles that read them, and then all on one tile."""

import numpy as np

import ipusim
from ipusim import tile

ROWS, COLUMNS = 256, 512


class Total(tile.Vertex):
    x = tile.INPUT
    total = tile.OUTPUT

    def compute(self, x, total):
        total[...] = x.sum()

    def estimate(self, target, x, total):
        return 10 + x[0] // 2  # a worker adds two floats a cycle


def row_sums(matrix, tile_of_row):
    g = tile.Graph("gc200")
    x, totals = g.constant(matrix, name="x"), g.variable(np.float32, [ROWS], "totals")
    compute_set = tile.ComputeSet("row sums")
    for row in range(ROWS):
        g.set_tile_mapping(x[row], tile_of_row(row))
        g.set_tile_mapping(totals[row], row)
        compute_set.add_vertex(Total(), row, x=x[row], total=totals[row])
    g.append(tile.Execute(compute_set), tile.StreamOut(totals, g.stream("totals", np.float32, [ROWS])))
    return g


matrix = np.random.default_rng(0).integers(10, size=(ROWS, COLUMNS)).astype(np.float32)
for name, tile_of_row in {"a row on each tile": lambda row: row, "all on tile 0": lambda row: 0}.items():
    g = row_sums(matrix, tile_of_row)
    assert (ipusim.Engine(g).run(mode="tiles")["totals"] == matrix.sum(axis=1)).all()
    profile = ipusim.Profile.of(g)
    print(
        f"{name}: {profile.cycles.exchange:,} cycles of exchange, {profile.peak_bytes.max():,} bytes at most"
    )

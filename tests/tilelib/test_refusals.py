"""Slips in a hand-built program are named where they are made, or when it is profiled."""

import numpy as np
import pytest

from ipusim import Error, Profile, tile, tilelib


class Estimated(tile.Vertex):
    x = tile.INOUT

    def __init__(self, cycles=1):
        self.estimate = lambda target, x: cycles

    def compute(self, x):
        x += 1


def run_vertex(g, x, vertex, on=0):
    g.map_linearly(x)
    (work := tile.ComputeSet()).add_vertex(vertex, on, x=x)
    g.append(tile.Execute(work))


def use_a_half(g, x):
    g.set_tile_mapping(x[:2], 0)
    g.append(tile.StreamOut(x[:2], g.stream("y", x.dtype, [2, 4])))


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda g, x: None, "x: .* is not wholly mapped"),
        (use_a_half, "x: .* is not wholly mapped"),
        (lambda g, x: g.set_tile_mapping(x, [[(0, 16)]]), "a list of ranges"),
        (lambda g, x: g.set_tile_mapping(x, [range(16)]), "a list of ranges"),
        (lambda g, x: run_vertex(g, x, Estimated), "an instance of"),
        *(
            (lambda g, x, n=n: run_vertex(g, x, Estimated(n)), "must return cycles")
            for n in (-1, None, np.nan)
        ),
        (lambda g, x: run_vertex(g, x, Estimated(), on=1.5), "by its number"),
        (lambda g, x: g.set_tile_mapping(x, tile.Layout.uniform(x.shape, -5)), "no tile -5"),
        (lambda g, x: tile.Graph(ipus=1.5), "whole numbers"),
        (lambda g, x: g.stream("y", x.dtype, [-1]), "cannot have the shape"),
        (lambda g, x: tilelib.scaled_add_to(g, x, x, np.ones(1)), "a number or a tensor"),
        (lambda g, x: tilelib.map(g, lambda: 1), "at least one operand"),
        (lambda g, x: g.variable([4], np.float32), "a dtype and then a list"),
        (lambda g, x: g.append(tile.ComputeSet()), "not of a ComputeSet"),
        (lambda g, x: g.append(tile.Repeat(2.5, tile.Sync())), "cannot repeat 2.5"),
        (
            lambda g, x: tilelib.copy(g, tile.Graph().variable(x.dtype, [4], "z")),
            "'z', which belongs to another",
        ),
        (lambda g, x: tilelib.map(g, np.add, x, 2.0), "numbers go in its function"),
        (lambda g, x: tilelib.reduce(g, x, 2), "has no axes"),
        (lambda g, x: tilelib.normalize(g, x, x, x, [0, 3]), "has no axes"),
        (lambda g, x: tilelib.matmul(g, x, x, memory_proportion=np.nan), "from 0 to 1"),
        (lambda g, x: tilelib.matmul(g, x, x, partials=np.float64), "half or float"),
    ],
)
def test_a_slip_is_refused(slip, message):
    g = tile.Graph("gc200")
    with pytest.raises(Error, match=message):
        slip(g, g.variable(np.float32, [4, 4], "x", initial=1))
        Profile.of(g)

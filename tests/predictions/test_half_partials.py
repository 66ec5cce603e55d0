"""Half partial sums round where the hardware's do: each time the AMP or SLIC moves on to other weights."""

from itertools import pairwise, product

import numpy as np
import pytest

import ipusim
from ipusim import tile, tilelib
from ipusim.dtypes import F143, FLOAT, HALF
from ipusim.kernels.linear import Runs, bind_matmul
from ipusim.kernels.numerics import Numerics
from tests.support.tiles import results_of, stored


def graph(tiles):
    return tile.Graph(ipusim.Target.load("c600", tiles=tiles))


def drawn(seed, shape, dtype=HALF):
    """Eighths: a few dozen of their products add up exactly in float, in any order, but not in half."""
    return (np.random.default_rng(seed).integers(-120, 121, shape) / 8).astype(dtype)


def in_runs(runs):
    total = np.float16(0)
    for run in runs:
        total = (total.astype(float) + run).astype(HALF)
    return total


def product_in_runs(a, b, length):
    a, b = a.astype(float), b.astype(float)
    return in_runs(a[:, k : k + length] @ b[k : k + length] for k in range(0, len(b), length))


def tap_product(x, w, row, column, channels=slice(None), groups=1):
    """What one tap of a 3 x 3 kernel adds to every output of a "same" convolution."""
    side = x.shape[-1]
    seen = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])[
        ..., row : row + side, column : column + side
    ]
    weights = w[:, :, row, column].astype(float)
    if groups > 1:
        return seen * weights[:, :, None]
    return np.einsum("nchw,oc->nohw", seen[:, channels], weights[:, channels])


@pytest.mark.parametrize(("dtype", "length"), [(HALF, 16), (F143, 32)])
@pytest.mark.parametrize(("m", "k", "n"), [(50, 200, 70), (97, 64, 16), (16, 1000, 130)])
def test_a_matmul_on_one_tile_rounds_after_each_block_of_input_channels(dtype, length, m, k, n):
    a, b, g = drawn(0, (m, k), dtype), drawn(1, (k, n), dtype), graph(1)
    [found] = results_of(g, tilelib.matmul(g, stored(g, a), stored(g, b), partials=HALF))
    np.testing.assert_array_equal(found, product_in_runs(a, b, length))
    assert (found != product_in_runs(a, b, k)).mean() > 0.1


def test_each_tile_rounds_its_own_part_of_a_split_sum():
    a, b, g = drawn(0, (48, 1024)), drawn(1, (1024, 16)), graph(8)
    y = tilelib.matmul(g, stored(g, a), stored(g, b), partials=HALF)
    [cuts] = g.program.programs[0].compute_set.families[0].codelet.term_cuts
    assert len(cuts) > 2
    parts = [product_in_runs(a[:, i:j], b[i:j], 16) for i, j in pairwise(cuts)]
    np.testing.assert_array_equal(results_of(g, y)[0], np.sum(parts, 0, float).astype(HALF))


def test_a_convolution_rounds_after_each_block_of_channels_under_each_tap():
    x, w, g = drawn(0, (2, 40, 20, 20)), drawn(1, (24, 40, 3, 3)), graph(1)
    [found] = results_of(g, tilelib.conv(g, stored(g, x), stored(g, w), padding=1, partials=HALF))
    assert "[AMP]" in str(g.program)
    blocks = product(range(3), range(3), (slice(0, 16), slice(16, 32), slice(32, 40)))
    np.testing.assert_array_equal(found, in_runs(tap_product(x, w, *each) for each in blocks))


def test_a_depthwise_convolution_rounds_after_each_row_of_its_kernel():
    x, w, g = drawn(0, (1, 8, 40, 40)), drawn(1, (8, 1, 3, 3)), graph(1)
    [found] = results_of(g, tilelib.conv(g, stored(g, x), stored(g, w), padding=1, groups=8, partials=HALF))
    assert "[SLIC]" in str(g.program)
    rows = (sum(tap_product(x, w, row, column, groups=8) for column in range(3)) for row in range(3))
    np.testing.assert_array_equal(found, in_runs(rows))


@pytest.mark.parametrize(("partials", "error"), [(HALF, 5.2e-4), (FLOAT, 2.1e-4)])
def test_the_error_of_a_large_matmul(partials, error):
    random, g = np.random.default_rng(0), graph(1472)
    a, b = (random.standard_normal(shape, FLOAT).astype(HALF) for shape in ((1024, 3072), (3072, 256)))
    y = tilelib.matmul(g, stored(g, a), stored(g, b), partials=partials)
    g.append(tile.StreamOut(y, g.stream("y", HALF, y.shape)))
    exact = a.astype(FLOAT) @ b.astype(FLOAT)
    found = np.linalg.norm(ipusim.Engine(g).run()["y"] - exact) / np.linalg.norm(exact)
    assert found == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize(
    ("overflow", "expected"), [("inf", np.inf), ("nan", np.nan), ("saturate", 65504 - 2**16)]
)
def test_a_running_sum_can_overflow_though_the_result_would_not(overflow, expected):
    a, b, out = np.full((1, 3), 256, HALF), np.array([[256], [128], [-256]], HALF), np.empty((1, 1), HALF)
    bind_matmul(out, a, b, Numerics(overflow), runs=Runs(1, 3))(0)
    np.testing.assert_array_equal(out, expected)


def test_only_halves_round_in_runs():
    a = np.ones((4, 4), FLOAT)
    with pytest.raises(ipusim.Error, match="cannot round"):
        bind_matmul(np.empty((4, 4), HALF), a, a, Numerics(), runs=Runs(2, 4))

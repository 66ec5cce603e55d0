"""The mechanisms behind the tile library's cycles."""

import numpy as np
import pytest

from ipusim import Profile, Target, bench, tile, tilelib
from ipusim.bench.communication import add_pattern
from ipusim.dtypes import FLOAT, HALF
from ipusim.kernels import expr
from ipusim.kernels.window import Window
from ipusim.tile.work import work_of
from ipusim.tilelib import conv_plan
from tests.support.tiles import results_of, small_graph, small_integers, stored

ONE_TILE = Target.load("gc200", tiles=1)


def profiled(g):
    g.complete_mappings()
    return Profile.of(g)


def test_the_planner_estimates_what_the_profile_then_finds():
    random, target = np.random.default_rng(0), Target.load("gc200")
    for m, k, n in (2 ** random.uniform(4, 12, (12, 3))).astype(int).tolist():
        problem = conv_plan.Problem(m, 1, k, n, (), (), Window((), (), (), (), ()), HALF, FLOAT, HALF)
        estimate = conv_plan.plan(problem, target, target.tiles, 0.6).cycles
        assert estimate == pytest.approx(bench.matmul(m, k, n).cycles.total, rel=0.2)


def test_one_more_channel_than_the_amp_takes_costs_a_whole_block_and_its_padding():
    full, over, double = (
        bench.matmul(600, k, 16, partials="half", target=ONE_TILE).cycles for k in (16, 17, 32)
    )
    assert full.compute < over.compute == double.compute
    assert double.exchange == 0 < over.exchange


def test_an_idle_worker_still_takes_its_turns():
    seven, twelve, thirteen = (
        bench.map("-x", 2 * n, dtype="float", target=ONE_TILE).cycles for n in (7, 12, 13)
    )
    assert seven.compute == twelve.compute < thirteen.compute


def test_few_channels_are_unfolded_at_a_price_in_memory():
    new, old = (
        bench.conv(224, 3, 64, 7, stride=2, target=Target.load("bow", narrow_convolutions=n)) for n in (1, 0)
    )
    assert "unfolded" in new.plan and "unfolded" not in old.plan and new.cycles.total < old.cycles.total / 2
    positions = 112 * 112 / 1472
    assert new.profile.worst_tile.categories["exchange buffers"] > positions * 7 * 7 * 3 * 2


def test_the_zeros_between_the_inputs_of_a_strided_gradient_cost_nothing():
    def compute(side, spread):
        g = tile.Graph(ONE_TILE)
        x, w = g.variable(HALF, [1, 64, side, side]), g.variable(HALF, [64, 64, 3, 3])
        y = tilelib.conv(g, x, w, padding=[(1, spread)] * 2, input_dilation=spread, partials=HALF)
        assert y.shape == (1, 64, 24, 24)
        return profiled(g).cycles.compute

    assert compute(12, 2) < 0.4 * compute(24, 1)


def test_the_middle_stage_of_a_deep_reduction_is_shared_among_the_tiles():
    g = small_graph(tiles=400)
    array = small_integers(np.random.default_rng(0), (400, 48))
    x = stored(g, array)
    g.map_linearly(x, grain=48)
    total = tilelib.reduce(g, x, [0])
    middle, _ = (work_of(step, g.target) for step in g.program.programs)
    assert len(middle.compute_cycles.tiles()) > 200
    np.testing.assert_array_equal(results_of(g, total)[0], array.sum(0, keepdims=True))


def map_cycles(formula, *more):
    g = tile.Graph(ONE_TILE)
    tilelib.map(g, formula, g.variable(HALF, [24000]), *(g.variable(dtype, []) for dtype in more))
    return profiled(g).cycles.compute


def test_fusing_saves_the_stores_and_loads_between_operations():
    assert map_cycles(np.exp) < map_cycles(lambda x: np.exp(np.exp(x))) < 1.6 * map_cycles(np.exp)


def test_a_dropout_mask_costs_little_more_than_its_scaling():
    x, key = expr.placeholder(0, HALF), expr.placeholder(1, np.dtype(np.uint32))
    dropout = expr.where(
        expr.apply("greater_equal", expr.uniform(key), 0.1), expr.apply("multiply", x, 1.1), 0.0
    )
    assert map_cycles(dropout, np.uint32) <= 2 * map_cycles(lambda x: x * 1.1)


def test_only_what_crosses_between_ipus_takes_the_links():
    g = small_graph(tiles=4, ipus=3)
    add_pattern(g, "gather", np.arange(10), 400)
    [traffic] = work_of(g.program.programs[0], g.target).inbound
    assert traffic.links == {(1, 0): (1600, 4), (2, 0): (800, 2)}
    assert traffic.sent.link_bytes.dense(0, 12).tolist() == [0] * 4 + [400] * 6 + [0] * 2
    assert traffic.received.link_bytes.max() == 2400
    assert traffic.received.cycles.max() == 4 * 100  # three neighbours, and its own share looped back


def test_a_square_written_as_a_power_costs_a_square():
    power, square, cube = (bench.map(f, 10_000, target=ONE_TILE) for f in ("x**2", "square(x)", "x**3"))
    assert power.cycles == square.cycles and cube.cycles.total > 10 * square.cycles.total

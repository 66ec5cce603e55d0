"""What matmuls and convolutions cost: methods, rearrangement, gradients, and no cliffs."""

import numpy as np
import pytest

import ipusim
from ipusim import Profile, Target, bench, tile, tilelib
from ipusim.dtypes import BFLOAT16, FLOAT, HALF
from ipusim.tile.allocator import Regions
from ipusim.tile.work import work_of
from tests.support.tiles import results_of, small_graph, small_integers, stored

ONE_TILE = Target.load("gc200", tiles=1)


def profiled(g):
    g.complete_mappings()
    return Profile.of(g)


def product_of(dtype, m, k, n, target="gc200", **options):
    g = tile.Graph(target)
    tilelib.matmul(g, g.variable(dtype, [m, k], "a"), g.variable(dtype, [k, n], "b"), **options)
    return profiled(g)


def test_bfloat16_is_multiplied_at_the_rate_of_float():
    bfloat, single, half = (
        product_of(each, 2048, 1024, 1024).cycles.total for each in (BFLOAT16, FLOAT, HALF)
    )
    assert bfloat == pytest.approx(single, rel=0.1) and half < 0.7 * bfloat


@pytest.mark.parametrize(("partials", "cycles"), [("half", 3), ("float", 6)])
def test_slic_takes_a_vector_through_a_row_of_the_kernel_in_a_cycle_or_two(partials, cycles):
    result = bench.conv(240, 4, 4, 3, groups=4, partials=partials, target=ONE_TILE)
    assert "SLIC" in result.plan
    assert result.profile.steps[0].cycles.compute / 240**2 == pytest.approx(cycles, rel=0.1)


def test_slic_serves_narrow_groups_but_not_floats_nor_the_first_poplar():
    assert "SLIC" in bench.conv(56, 128, 128, 3, groups=32, batch=8).plan
    assert "SLIC" not in bench.conv(56, 128, 128, 3, groups=32, batch=8, dtype="float").plan
    assert "SLIC" not in bench.conv(56, 128, 128, 3, groups=32, batch=8, target="gc2").plan


def test_an_odd_tile_changes_nothing_in_resnet50():
    even, odd = (
        ipusim.compile("example:resnet50", precision="half", target=Target.load(tiles=n))
        .profile()
        .cycles.total
        for n in (1472, 1473)
    )
    assert odd == pytest.approx(even, rel=0.002)


def test_every_ipu_has_its_pairs_of_tiles_though_their_number_is_odd():
    g = small_graph(tiles=65, ipus=2)
    for ipu in range(2):
        with g.on_ipu(ipu):
            tilelib.matmul(g, g.variable(HALF, [512, 64]), g.variable(HALF, [64, 256]), partials=HALF)
    first, second = profiled(g).steps
    assert first.cycles == second.cycles


def second_of_two_products(dtype, partials):
    g = tile.Graph("gc200")
    x = g.variable(dtype, [8192, 512])
    for name in ("first", "second"):
        x = tilelib.matmul(g, x, g.variable(dtype, [512, 512]), partials=partials, name=name)
    return {step.name: step for step in profiled(g).steps}["second"]


@pytest.mark.parametrize(
    ("dtype", "partials", "run"), [(HALF, HALF, None), (HALF, FLOAT, 8), (FLOAT, FLOAT, 8)]
)
def test_a_result_is_regrouped_unless_the_amp_writes_the_groups_that_it_reads(dtype, partials, run):
    found = sum(x.cycles for x in second_of_two_products(dtype, partials).moves if x.cause == "layout")
    least = 8192 * 512 / 1472 / run * Target.load().copy_run_cycles if run else 0
    assert least <= found <= 1.4 * least


def test_an_operand_in_another_layout_has_a_fixed_price():
    def cycles(is_mapped, price):
        g = tile.Graph(Target.load(rearrange_cycles=price))
        a = g.variable(HALF, [64, 64])
        if is_mapped:
            g.map_linearly(a)
        tilelib.matmul(g, a, g.variable(HALF, [64, 64]))
        return profiled(g).cycles.total

    assert cycles(True, 3000) - cycles(True, 1000) == 2000
    assert cycles(False, 3000) == cycles(False, 1000)


@pytest.mark.parametrize("seed", range(20))
def test_operands_that_take_the_layouts_of_the_plan_are_not_rearranged(seed):
    random = np.random.default_rng(seed)
    side, inputs, outputs, batch = (int(2 ** random.uniform(2, 7)) for _ in range(4))
    options = {"kernel": int(random.choice([1, 3])), "stride": int(random.choice([1, 2])), "batch": batch}
    result = bench.conv(side, inputs, outputs, **options, target=Target.load(rearrange_cycles=10**8))
    assert result.cycles.total < 10**8


@pytest.mark.parametrize("kernel", [1, 3])
def test_operands_with_one_input_channel_are_not_rearranged(kernel):
    result = bench.conv(28, 1, 32, kernel, target=Target.load(rearrange_cycles=10**8))
    assert result.cycles.total < 10**8


def test_small_weights_come_in_few_messages():
    g = tile.Graph("gc200")
    tilelib.matmul(g, g.variable(HALF, [60_000, 64]), g.variable(HALF, [64, 64]), partials=HALF)
    assert work_of(g.program.programs[0], g.target).messages.max() <= 64 * 64 * 2 / 128 + 4


def test_a_float_vertex_zeroes_its_sums_once():
    one, two, three = (product_of(FLOAT, 600, k, 16, ONE_TILE).cycles.compute for k in (8, 16, 24))
    assert two - one == three - two
    assert one - (two - one) - ONE_TILE.amp_setup_cycles - ONE_TILE.launch_cycles == 600 * 16 * 4 / 8


def weight_gradient(g, x, dy, taps, **options):
    """As autodiff writes it: the batch is the input channels, and dy is the kernel."""
    return tilelib.conv(
        g, x.transpose((1, 0, 2, 3)), dy.transpose((1, 0, 2, 3)), padding=taps // 2, **options
    )


@pytest.mark.parametrize(
    ("side", "inputs", "outputs", "taps"), [(56, 64, 256, 1), (56, 64, 64, 3), (14, 256, 256, 3)]
)
def test_the_gradient_of_the_weights_costs_a_small_multiple_of_the_convolution(side, inputs, outputs, taps):
    options = {"partials": HALF, "memory_proportion": 0.15}
    g = tile.Graph("bow")
    x, w = g.variable(HALF, [20, inputs, side, side]), g.variable(HALF, [outputs, inputs, taps, taps])
    y = tilelib.conv(g, x, w, padding=taps // 2, **options)
    forward = profiled(g).cycles.total
    weight_gradient(g, x, y, taps, **options)
    assert forward < profiled(g).cycles.total - forward < 2.6 * forward


@pytest.mark.parametrize("seed", range(12))
def test_gradients_of_weights_are_right_however_they_are_split(seed):
    random = np.random.default_rng(seed)
    batch, inputs, outputs, side = (int(random.integers(1, most)) + 3 for most in (6, 20, 40, 8))
    taps, dtype = int(random.choice([1, 1, 3])), [HALF, FLOAT][seed % 2]
    x, dy = (small_integers(random, (batch, each, side, side), dtype) for each in (inputs, outputs))
    g = small_graph(tiles=int(random.integers(2, 200)))
    options = {"partials": dtype, "memory_proportion": float(random.choice([0, 0.6]))}
    [found] = results_of(g, weight_gradient(g, stored(g, x, random), stored(g, dy, random), taps, **options))
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *[(taps // 2,) * 2] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (2, 3))
    np.testing.assert_array_equal(found, np.einsum("ncijhw,nohw->coij", windows, dy.astype(float)))


def test_partial_sums_stay_within_the_interleaved_region():
    g = tile.Graph(ONE_TILE)
    tilelib.matmul(g, g.variable(HALF, [480, 16]), g.variable(HALF, [16, 256]), memory_proportion=1)
    sums = [x for x in g.variables if x.name.endswith("partials")]
    assert (
        480 * 256 * 4
        > Regions.of(ONE_TILE).interleaved_bytes
        >= max(x.layout.elements.max() for x in sums) * 4
    )

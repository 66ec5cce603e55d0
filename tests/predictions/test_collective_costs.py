"""What collectives cost: the rates that the wiring allows, the choice of algorithm, and buckets."""

from itertools import pairwise

import numpy as np
import pytest

import ipusim
from ipusim import bench, extend, ops, optim, tile

BOW = ipusim.Target.load("bow")
SMALL = ipusim.Target.load("gc200", tiles=64)
RESNET = 25_557_032  # weights, whose gradients take 51 MB in half
LINK = BOW.link_bytes_per_second


def phases(result):
    return [name for name, _ in result.steps]


def collectives(profile):
    return [step for step in profile.steps if step.reduced_bytes]


@pytest.mark.parametrize("replicas", [4, 16, 32, 64])
def test_within_a_rack_a_large_all_reduce_fills_two_links_of_every_ipu(replicas):
    least = 2 * (replicas - 1) / replicas * 2 * RESNET / (2 * LINK)
    assert least < bench.all_reduce(RESNET, replicas, target=BOW).seconds < 1.1 * least


@pytest.mark.parametrize("racks", [2, 3, 4])
def test_only_a_replicas_share_goes_through_the_gateways(racks):
    one, several = (bench.all_reduce(RESNET, 64 * count, target=BOW) for count in (1, racks))
    crossing = 2 * (racks - 1) / racks * BOW.machine_ipus * 2 * RESNET / 64
    rate = BOW.gateway_bytes_per_second * BOW.gateway_collective_efficiency
    assert several.seconds - one.seconds == pytest.approx(crossing / rate, rel=0.1)
    assert "between machines" in phases(several)[0] and "between racks" in phases(several)[1]


def test_the_eight_stages_of_a_pipeline_compete_for_two_rails():
    alone, staged = (bench.all_reduce(RESNET, 8, ipus, target=BOW).seconds for ipus in (1, 8))
    assert staged == pytest.approx(4 * alone, rel=0.05)


def test_an_open_ladder_gives_the_stages_half_of_what_a_loop_does():
    looped = bench.all_reduce(RESNET, 8, 8, target=BOW).seconds
    ladder = bench.all_reduce(RESNET, 8, 8, target=ipusim.Target.load(BOW, rack_ipus=0)).seconds
    assert 1.5 * looped < ladder < 2.05 * looped


def test_few_bytes_take_few_rounds_and_many_take_rings():
    small, large = (bench.all_reduce(size, 256, target=BOW) for size in (8, RESNET))
    assert all("all-reduce" in name and "directly" in name for name in phases(small))
    assert small.cycles.sync <= 3 * BOW.external_sync_cycles
    assert all("ring" in name for name in phases(large))


@pytest.mark.parametrize("replicas", [2, 6, 16, 128])
def test_the_choice_of_algorithm_leaves_no_cliff(replicas):
    seconds = [bench.all_reduce(int(1.5**power), replicas).seconds for power in range(2, 42, 2)]
    assert all(0.97 * less <= more <= 2.3 * less for less, more in pairwise(seconds))


def test_a_large_all_reduce_costs_its_two_halves():
    whole, *halves = (f(2**25, 16) for f in (bench.all_reduce, bench.reduce_scatter, bench.all_gather))
    assert whole.seconds == pytest.approx(sum(half.seconds for half in halves), rel=0.02)
    assert halves[0].cycles.compute > 0 == halves[1].cycles.compute


@pytest.mark.parametrize("kernel", [bench.all_reduce, bench.reduce_scatter, bench.all_gather])
def test_a_benchmarks_phases_add_up_and_its_values_are_right(kernel):
    result = kernel(4096, 8, 2, check=True)
    assert result.agrees and sum(cycles.total for _, cycles in result.steps) == result.cycles.total


def test_per_tile_mode_moves_and_counts_the_bytes_of_an_all_reduce_over_four_replicas():
    g = tile.Graph(SMALL, replicas=4)
    x = g.variable(np.float32, (2**18,))
    g.map_linearly(x)
    g.append(tile.StreamIn(g.stream("x", x.dtype, x.shape), x), tile.AllReduce(x))
    g.append(tile.StreamOut(x, g.stream("y", x.dtype, x.shape)))
    fed, engine = np.random.default_rng(0).integers(9, size=(4, x.size)), ipusim.Engine(g)
    np.testing.assert_array_equal(engine.run({"x": fed}, mode="tiles")["y"], [fed.sum(0)] * 4)
    charged = ipusim.Profile.of(g).tiles
    for moved, wanted in zip(engine.moved_bytes, (charged.sent_bytes, charged.received_bytes), strict=True):
        assert (moved == wanted).all() and (moved == 2 * 0.75 * 4 * x.size / SMALL.tiles).all()


@pytest.mark.slow
def test_resnet_on_128_bows_reduces_its_gradients_at_once_and_in_phases():
    """The whole step takes 22.2 ms on real ones, and the update about 8 of them."""
    options = {"precision": "half", "replicas": 128, "accumulation": 2, "dims": {"batch": 1}}
    lars = optim.Lars(float_accumulators=False)
    [step] = collectives(ipusim.compile("example:resnet50", target=BOW, optimizer=lars, **options).profile())
    assert step.reduced_bytes == 2 * RESNET and "between racks" in step.plan
    assert 5e-3 < step.cycles.total / BOW.clock_hz < 8.2e-3


def stack(width=256, layers=12):
    b = extend.Builder()
    x = b.input("x", extend.Type(np.dtype(np.float32), (2, width)))
    random = np.random.default_rng(0)
    for layer in range(layers):
        w = b.initializer(
            f"w{layer}", (random.standard_normal((width, width)) / width**0.5).astype(np.float32)
        )
        x = b.named(f"layer{layer}")(ops.MatMul(), x, w)
    loss = b(ops.ReduceMean((0, 1)), b(ops.Mul(), x, x), output="cost")
    return extend.Model(b.finish(loss), parameters=[f"w{i}" for i in range(layers)], loss="cost")


def trainer(model, **options):
    return ipusim.compile(model, **{"target": SMALL, "optimizer": optim.Lamb(), "replicas": 4} | options)


JOBS = [
    {},
    {"accumulation": 2},
    {"shard_state": True},
    {"shard_state": True, "accumulation": 2, "clip_norm": 0.1, "offload_state": True},
    {"shard_state": True, "ipus": 2, "pipeline": True, "accumulation": 3, "loss_scaling": "auto"},
    {"ipus": 2, "pipeline": True, "stale_weights": True, "iterations": 3},
]


@pytest.mark.parametrize("options", JOBS)
def test_buckets_save_steps_and_change_no_weight(options):
    disabled = ([], ["MergeCollectives", "OverlapUpdates"])
    merged, apart = (trainer(stack(16), **options, disable_passes=names) for names in disabled)
    inputs = merged.sample_inputs()
    for each in (merged, apart):
        each.run(inputs)
    for name, weight in apart.weights().items():
        np.testing.assert_array_equal(merged.weights()[name], weight)
    assert 3 * len(collectives(merged.profile())) < len(collectives(apart.profile()))
    assert merged.profile().cycles.total < apart.profile().cycles.total


@pytest.mark.parametrize("shard_state", [False, True])
def test_buckets_are_bounded_and_so_is_the_memory_that_they_take(shard_state):
    options = {"accumulation": 2, "shard_state": shard_state, "replicas": 2}
    merged, apart = (
        trainer(stack(layers=48), **options, disable_passes=x).profile() for x in ([], ["MergeCollectives"])
    )
    largest = max(step.reduced_bytes for step in collectives(merged))
    assert 4 * 256 * 256 < largest <= SMALL.tiles * SMALL.tile_bytes / 16
    assert (
        merged.peak_bytes.max() - apart.peak_bytes.max() < SMALL.tile_bytes * (3 if shard_state else 0.6) / 16
    )


def test_a_joint_norm_does_not_make_the_ipus_update_in_turn():
    options = {"ipus": 4, "pipeline": True, "accumulation": 8, "shard_state": True}
    plain, clipped = (trainer(stack(), **options, clip_norm=x).profile() for x in (None, 1.0))
    assert clipped.pipeline_cycles["update"] < 1.2 * plain.pipeline_cycles["update"]

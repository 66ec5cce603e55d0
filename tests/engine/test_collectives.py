"""Collectives give NumPy's values in both modes, and per-tile mode moves the bytes that are charged."""

from functools import cache

import numpy as np
import pytest

import ipusim
from ipusim import tile
from ipusim.tile.mapping import shifted
from ipusim.tile.shares import shard_layout
from tests.support.tiles import assert_bytes_charged, random_layout, random_shape, random_view, small_integers

DTYPES = [np.float16, np.float32, np.float64, np.int32]
TILES = 7
SEEDS = range(36)


def pod(seed):
    """Of small racks, whose links are so slow, or so quick, that little tensors meet every algorithm."""
    rate = [3e5, 3e6, 3e10][seed % 3]
    links = {"link_bytes_per_second": rate, "gateway_bytes_per_second": rate / 8}
    return ipusim.Target.load("gc200", tiles=TILES, rack_ipus=8, **links)


def in_both_modes(g, steps, sources, results, feeds, **options):
    """For each mode, what each replica ends with in each result."""
    g.append(*(tile.StreamIn(g.stream(f"x{i}", x.dtype, x.shape), x) for i, x in enumerate(sources)), *steps)
    g.append(*(tile.StreamOut(y, g.stream(f"y{i}", y.dtype, y.shape)) for i, y in enumerate(results)))
    feeds = {f"x{i}": x if g.replicas > 1 else x[0] for i, x in enumerate(feeds)}
    for mode in ("buffers", "tiles"):
        engine = ipusim.Engine(g, **options)
        found = engine.run(feeds, mode=mode)
        yield [found[f"y{i}"].reshape(g.replicas, *y.shape) for i, y in enumerate(results)]
    assert_bytes_charged(engine, ipusim.Profile.of(g))


def scattered(g, random, dtype, moves=0):
    shape = random_shape(random, int(random.choice([1, 3, 36, 90, 360])))
    x = g.variable(dtype, shape)
    g.set_tile_mapping(x, random_layout(random, shape, g.tile_count))
    return random_view(random, x, np.empty(shape), moves=moves, repeats=False)[0]


def over_replicas(seed):
    """A bucket of tensors, their contents on each replica, a group, and who is in it with each replica."""
    random = np.random.default_rng(seed)
    size, stride, count = [(1, 1, 2), (2, 1, 2), (3, 2, 1), (4, 1, 1), (8, 1, 1), (6, 1, 1), (16, 1, 1)][
        seed % 7
    ]
    g = tile.Graph(pod(seed), replicas=size * stride * count, ipus=1 + (seed % 5 == 0))
    xs = [scattered(g, random, DTYPES[seed % 4], seed % 3) for _ in range(random.integers(1, 4))]
    feeds = [small_integers(random, (g.replicas, *x.shape), x.dtype) for x in xs]
    labels = [(replica // (size * stride), replica % stride) for replica in range(g.replicas)]
    peers = [[other for other, label in enumerate(labels) if label == own] for own in labels]
    return g, xs, feeds, tile.Replicas(size, stride), np.array(peers)


@pytest.mark.parametrize("seed", SEEDS)
def test_all_reduce(seed):
    g, xs, feeds, group, peers = over_replicas(seed)
    for results in in_both_modes(g, [tile.AllReduce(xs, "add", group)], xs, xs, feeds):
        for result, fed in zip(results, feeds, strict=True):
            np.testing.assert_array_equal(result, fed[peers].sum(1))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", ["add", "local"])
def test_an_all_gather_restores_what_a_reduce_scatter_divides_in_any_layout(seed, op):
    g, xs, feeds, group, peers = over_replicas(seed)
    if op == "local":
        feeds = [fed[peers[:, 0]] for fed in feeds]
    layouts = [shard_layout(x.layout, group.size) for x in xs]
    shards = [g.variable(xs[0].dtype, layout.shape, layout=layout) for layout in layouts]
    ys = [g.clone(x) for x in xs]
    steps = [tile.ReduceScatter(xs, shards, op, group), tile.AllGather(shards, ys, group)]
    for results in in_both_modes(g, steps, xs, ys + xs, feeds):
        expected = [fed[peers].sum(1) if op == "add" else fed for fed in feeds]
        for result, wanted in zip(results, expected + feeds, strict=True):
            np.testing.assert_array_equal(result, wanted)


def over_ipus(seed):
    """Shards, and wholes with a row for each member, on some IPUs in any order."""
    random = np.random.default_rng(seed)
    g = tile.Graph(pod(seed), ipus=[2, 4, 8, 16, 5][seed % 5], replicas=1 + seed % 2)
    ipus = random.permutation(g.ipus)[: random.integers(2, g.ipus + 1)] if seed % 4 == 0 else range(g.ipus)
    shape, count = random_shape(random, int(random.choice([1, 12, 60]))), len(ipus)
    layout = random_layout(random, shape, TILES)
    rows = layout.reshape((1, *shape)).broadcast((count, *shape))
    shards, wholes = (
        [g.variable(DTYPES[seed % 4], each.shape, layout=shifted(each, int(ipu) * TILES)) for ipu in ipus]
        for each in (layout, rows)
    )
    feeds = small_integers(random, (count, g.replicas, count, *shape), wholes[0].dtype)
    return g, wholes, shards, feeds, tile.Ipus(count)


@pytest.mark.parametrize("seed", SEEDS)
def test_collectives_over_the_ipus_of_a_replica(seed):
    g, wholes, _, feeds, group = over_ipus(seed)
    for results in in_both_modes(g, [tile.AllReduce(wholes, "add", group)], wholes, wholes, feeds):
        np.testing.assert_array_equal(results, [feeds.sum(0)] * group.size)
    g, wholes, shards, feeds, group = over_ipus(seed)
    for results in in_both_modes(
        g, [tile.ReduceScatter(wholes, shards, "add", group)], wholes, shards, feeds
    ):
        np.testing.assert_array_equal(results, feeds.sum(0).swapaxes(0, 1))
    g, wholes, shards, feeds, group = over_ipus(seed)
    for results in in_both_modes(g, [tile.AllGather(shards, wholes, group)], shards, wholes, feeds[:, :, 0]):
        np.testing.assert_array_equal(results, [feeds[:, :, 0].swapaxes(0, 1)] * group.size)


@cache
def plans(case):
    found = []
    for seed in SEEDS:
        g, xs, *_, group = over_ipus(seed) if case is over_ipus else over_replicas(seed)[:4]
        g.append(tile.AllReduce(xs, "add", group))
        found.append(ipusim.Profile.of(g).steps[0].plan if any(x.size for x in xs) and group.size > 1 else "")
    return found


@pytest.mark.parametrize("case", [over_replicas, over_ipus])
def test_those_cases_meet_every_algorithm(case):
    phases = {phase for plan in plans(case) for phase in plan.split("; ")}
    wanted = [("scatter", "ring"), ("scatter", "directly"), ("gather", "ring"), ("all-reduce", "racks")]
    assert all(any(kind in phase and how in phase for phase in phases) for kind, how in wanted)
    assert max(plan.count(";") for plan in plans(case)) >= 2


@pytest.mark.parametrize("seed", range(3))
def test_a_mean_in_half_is_the_same_on_all_replicas_and_cannot_overflow(seed):
    random, g = np.random.default_rng(0), tile.Graph(pod(seed), replicas=16)
    x = g.variable(np.float16, (20, 30))
    g.map_linearly(x)
    feeds = random.uniform(30_000, 65_000, (16, 20, 30)).astype(np.float16)
    for [result] in in_both_modes(
        g, [tile.AllReduce(x, "mean")], [x], [x], [feeds], stochastic_rounding=True
    ):
        assert (result == result[0]).all()
        np.testing.assert_allclose(result[0], feeds.mean(0, np.float32), rtol=3e-3)


def test_a_group_goes_on_while_another_is_in_a_branch():
    g = tile.Graph(pod(0), replicas=4)
    x, taken = g.variable(np.float32, (3,)), g.variable(bool, ())
    g.complete_mappings()
    g.append(
        tile.StreamIn(g.stream("x", x.dtype, x.shape), x), tile.StreamIn(g.stream("if", bool, ()), taken)
    )
    g.append(tile.If(taken, tile.AllReduce(x, "add", tile.Replicas(2))))
    g.append(tile.StreamOut(x, g.stream("y", x.dtype, x.shape)))
    ones = np.ones((4, 3))
    assert ipusim.Engine(g).run({"x": ones, "if": [0, 0, 1, 1]})["y"][:, 0].tolist() == [1, 1, 2, 2]
    with pytest.raises(ipusim.Error, match=r"only the replicas \[1\] reach"):
        ipusim.Engine(g).run({"x": ones, "if": [0, 1, 1, 1]})


@pytest.mark.parametrize(
    "step, message",
    [
        (
            lambda x, y, i: tile.AllReduce(x, "add", tile.Replicas(3)),
            "4 replicas do not divide into groups of 3",
        ),
        (lambda x, y, i: tile.AllReduce(x, "add", tile.Replicas(0)), "whole numbers from 1"),
        (lambda x, y, i: tile.AllReduce(x, "add", 2), "a Shards or an Ipus"),
        (lambda x, y, i: tile.AllReduce(x, "add", tile.Ipus(2)), "does not suit a group of 2 IPUs"),
        (lambda x, y, i: tile.AllReduce([x, y], "add", tile.Ipus(2)), "must hold one tensor whole"),
        (lambda x, y, i: tile.AllReduce([x, i]), "one dtype"),
        (lambda x, y, i: tile.AllReduce([x, x]), "twice"),
        (lambda x, y, i: tile.AllReduce(i, "mean"), "floating-point"),
        (lambda x, y, i: tile.ReduceScatter(x, y), "one of 4 shares"),
        (lambda x, y, i: tile.AllGather(y[:2], x, tile.Replicas(2)), "one of 2 shares"),
    ],
)
def test_a_collective_that_makes_no_sense_is_refused(step, message):
    g = tile.Graph(pod(0), replicas=4, ipus=2)
    tensors = [g.variable(dtype, (8,)) for dtype in (np.float32, np.float32, np.int32)]
    g.complete_mappings()
    with pytest.raises(ipusim.Error, match=message):
        g.append(step(*tensors))
        ipusim.Profile.of(g)


def trainer(**options):
    target = ipusim.Target.load("gc200", tiles=64)
    return ipusim.compile("example:mlp", target=target, optimizer=ipusim.optim.Lamb(), replicas=4, **options)


@pytest.mark.parametrize("options", [{}, {"shard_state": True}, {"shard_state": True, "offload_state": True}])
def test_a_replicated_trainer_moves_what_its_profile_charges_and_may_change_modes(options):
    plain, mixed = trainer(), trainer(**options)
    inputs = plain.sample_inputs()
    for mode in ("tiles", "buffers", "tiles"):
        plain.run(inputs), mixed.run(inputs, mode=mode)
    assert_bytes_charged(mixed._engine, mixed.profile())
    for name, weight in plain.weights().items():
        np.testing.assert_allclose(mixed.weights()[name], weight, atol=2e-5)
        moment = plain.read(f"Accl1___{name}")
        np.testing.assert_allclose(mixed.read(f"Accl1___{name}"), moment, atol=1e-3 * abs(moment).max())

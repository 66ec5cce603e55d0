"""Collectives give NumPy's values in both modes, and per-tile mode moves the bytes that are charged."""

import numpy as np
import pytest

import ipusim
from ipusim import tile
from ipusim.tile import program
from tests.support.tiles import (
    assert_bytes_charged,
    random_layout,
    random_shape,
    random_view,
    small_graph,
    small_integers,
)

DTYPES = [np.float16, np.float32, np.float64, np.int32]


def scattered(g, random, dtype, shape):
    x = g.variable(dtype, shape)
    g.set_tile_mapping(x, random_layout(random, shape, g.tile_count))
    return x


def in_both_modes(g, step, source, result, feeds, **options):
    """What each replica ends with, and the bytes that the first one sent and received."""
    g.append(tile.StreamIn(g.stream("x", source.dtype, source.shape), source), step)
    g.append(tile.StreamOut(result, g.stream("y", result.dtype, result.shape)))
    feeds = {"x": feeds if g.replicas > 1 else feeds[0]}
    engine = ipusim.Engine(g, **options)
    tiled = engine.run(feeds, mode="tiles")["y"]
    np.testing.assert_array_equal(tiled, ipusim.Engine(g, **options).run(feeds)["y"], strict=True)
    assert_bytes_charged(engine, ipusim.Profile.of(g))
    return tiled.reshape(g.replicas, *result.shape), [int(x.sum()) for x in engine.moved_bytes]


def case(seed):
    random = np.random.default_rng(seed)
    g = small_graph(replicas=int(random.choice([1, 2, 3, 4, 8])), ipus=1 + seed % 2)
    shape = random_shape(random, int(random.choice([1, 3, 36, 90])))
    x = scattered(g, random, DTYPES[seed % 4], shape)
    x, _ = random_view(random, x, np.empty(shape), moves=seed % 3, repeats=False)
    return random, g, x, scattered(g, random, x.dtype, (-(-x.size // g.replicas),))


@pytest.mark.parametrize("seed", range(30))
def test_all_reduce(seed):
    random, g, x, _ = case(seed)
    feeds = small_integers(random, (g.replicas, *x.shape), x.dtype)
    result, _ = in_both_modes(g, tile.AllReduce(x), x, x, feeds)
    np.testing.assert_array_equal(result, [feeds.sum(0)] * g.replicas)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("op", ["add", "local"])
def test_reduce_scatter(seed, op):
    random, g, x, shard = case(seed)
    feeds = small_integers(random, (g.replicas, *x.shape), x.dtype)
    result, _ = in_both_modes(g, program.ReduceScatter(x, shard, op), x, shard, feeds)
    for replica, own in enumerate(result):
        run = (feeds.sum(0) if op == "add" else feeds[replica]).ravel()[replica * shard.size :][: shard.size]
        np.testing.assert_array_equal(own, np.pad(run, (0, shard.size - run.size)))


@pytest.mark.parametrize("seed", range(30))
def test_all_gather(seed):
    random, g, x, shard = case(seed)
    feeds = small_integers(random, (g.replicas, shard.size), x.dtype)
    result, _ = in_both_modes(g, program.AllGather(shard, x), shard, x, feeds)
    np.testing.assert_array_equal(result, [feeds.ravel()[: x.size].reshape(x.shape)] * g.replicas)


def test_four_replicas_each_move_three_quarters_of_a_tensor_twice_and_round_alike():
    random, g = np.random.default_rng(0), small_graph(replicas=4)
    x = scattered(g, random, np.float16, (20, 30))
    feeds = random.standard_normal((4, 20, 30)).astype(np.float16)
    result, moved = in_both_modes(g, tile.AllReduce(x, "mean"), x, x, feeds, stochastic_rounding=True)
    assert moved == [2 * feeds[0].nbytes * 3 // 4] * 2
    assert (result == result[0]).all()
    np.testing.assert_allclose(result[0], feeds.mean(0, np.float32), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("shard_state", [False, True])
def test_a_replicated_trainer_moves_what_its_profile_charges(shard_state):
    options = {"optimizer": ipusim.optim.Adam(), "replicas": 4, "shard_state": shard_state}
    trainer = ipusim.compile("example:mlp", target=ipusim.Target.load("gc200", tiles=64), **options)
    trainer.run(trainer.sample_inputs(), mode="tiles")
    profile = trainer.profile()
    assert_bytes_charged(trainer._engine, profile)
    sent = sum(profile.step_tiles(step).sent_bytes.sum() for step in profile.steps if step.reduced_bytes)
    assert sent == pytest.approx(1.5 * sum(x.nbytes for x in trainer.weights().values()), rel=1e-3)

"""One program for all shards, in graphs built by hand: values against NumPy, in both modes."""

import numpy as np
import pytest

import ipusim
from ipusim import ops, tile
from ipusim.dtypes import INT32
from ipusim.ir import Builder, Data, Graph, Role, Sharding, Type, verify
from ipusim.ops.regions import PREDICATE
from ipusim.opx import Defaults, Lowering
from ipusim.opx.program import lower
from ipusim.passes.fold import fold_constants
from ipusim.passes.outline import outline
from ipusim.passes.schedule import schedule
from ipusim.sharding import PADDING
from ipusim.tile.program import RemoteLoad
from ipusim.tile.shares import shard_layout
from ipusim.tilelib.shard_index import shard_index
from tests.support.tiles import assert_bytes_charged

SMALL = ipusim.Target.load("gc200", tiles=8)
FLOAT = np.dtype(np.float32)
MODES = pytest.mark.parametrize("mode", ["buffers", "tiles"])


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(FLOAT)


def dealt(b, whole, sharding, name="w"):
    x = b.graph.add_value(name, Type(whole.dtype, sharding.shape), Role.CONSTANT, Data.of(whole))
    x.sharding = sharding
    return x


def lowered(graph, shards, ipus=1, replicas=1, passes=(), target=SMALL):
    for each in (fold_constants, schedule, *passes):
        for part in (*graph.subgraphs(), graph):
            each(part)
    verify(graph)
    g = Lowering(target, ipus, replicas, Defaults(), shards=shards)
    lower(g, graph, {}, 1, 1)
    return g


def mlp(b, x, up, down, shards):
    hidden = b(ops.MatMul(), x, dealt(b, up, Sharding.even(up.shape, 1, shards)))
    part = b(ops.MatMul(), b(ops.Relu(), hidden), dealt(b, down, Sharding.even(down.shape, 0, shards)))
    return b(ops.ShardAllReduce(shards), part)


@MODES
@pytest.mark.parametrize("shards, replicas", [(1, 1), (2, 1), (3, 2), (8, 1)])
def test_layers_whose_width_does_not_divide_share_a_function(shards, replicas, mode):
    b, x = Builder(), numbers(replicas, 3, 6)
    y, expected = b.input("x", Type(FLOAT, (3, 6))), x
    for layer in range(3):
        up, down = numbers(6, 11, seed=layer), numbers(11, 6, seed=layer + 3)
        y, expected = mlp(b, y, up, down, shards), np.maximum(expected @ up, 0) @ down
    g = lowered(b.finish(y), shards, replicas=replicas, passes=[outline])
    assert str(g.program).count("all-reduce add") == 1
    results = ipusim.Engine(g).run({"x": x}, mode=mode)
    np.testing.assert_allclose(results[f"{y.name}:out"].reshape(x.shape), expected, rtol=1e-6)


@MODES
@pytest.mark.parametrize("shards", [2, 3, 6])
def test_each_op(shards, mode):
    """Every result is gathered, so that the host sees all the shards'."""
    b, w = Builder(), numbers(shards, 5, 12)
    own = dealt(b, w, Sharding.even(w.shape, 0, shards))
    slices = np.split(w, shards, 2)
    expected = {
        b(ops.ShardAllReduce(shards), own): [w.sum(0)] * shards,
        b(ops.ShardAllReduce(shards, "max"), own): [w.max(0)] * shards,
        b(ops.ShardReduceScatter(shards, 2), own): [x.sum(0) for x in slices],
        b(ops.ShardAllGather(shards, 2), own): [np.concatenate(w, 1)] * shards,
        b(ops.ShardSlice(shards, 2), own): [x[shard] for shard, x in enumerate(slices)],
        b(ops.Reshape((1,)), b(ops.ShardIndex())): range(shards),
        b(ops.Neg(), own): -w,
    }
    seen = [b(ops.ShardAllGather(shards), y) for y in expected]
    results = ipusim.Engine(lowered(b.finish(*seen), shards)).run(mode=mode)
    for y, each in zip(seen, expected.values(), strict=True):
        np.testing.assert_array_equal(results[f"{y.name}:out"], each)


@MODES
def test_the_host_sees_the_whole_of_a_variable_with_repeats_and_padding(mode):
    g, w = tile.Graph(SMALL, shards=4, replicas=2), numbers(2, 3)
    sharding = Sharding(w.shape, 1, np.array([[2, 0], [2, 0], [PADDING, 1], [PADDING, 1]]))
    part = g.variable(FLOAT, sharding.shape, initial=lambda: w)
    g.shard(part, sharding)
    total = g.clone(part)
    g.append(tile.Copy(part, total), tile.AllReduce(total, group=tile.Shards()))
    g.append(tile.StreamOut(total, g.stream("total", FLOAT, total.shape)), tile.AllReduce(part))
    engine = ipusim.Engine(g)
    engine.write(part, 10 * w, replica=1)
    sums = 2 * np.stack([w[:, 2], w[:, 0] + w[:, 1]], 1)
    np.testing.assert_array_equal(engine.run(mode=mode)["total"], [sums, 10 * sums])
    np.testing.assert_array_equal(engine.read(part), 11 * w)


@pytest.mark.parametrize("shards", [4, 17, 32])
def test_per_tile_mode_moves_the_bytes_that_the_profile_charges(shards):
    b, x, up, down = Builder(), numbers(3, 40), numbers(40, 50, seed=1), numbers(50, 40, seed=2)
    y = mlp(b, b.input("x", Type(FLOAT, x.shape)), up, down, shards)
    g = lowered(b.finish(y), shards)
    engine, profile = ipusim.Engine(g), ipusim.Profile.of(g)
    results = engine.run({"x": x}, mode="tiles")
    np.testing.assert_array_equal(results[f"{y.name}:out"], np.maximum(x @ up, 0) @ down)
    assert_bytes_charged(engine, profile.one_shard)
    [step] = (step for step in profile.steps if step.across_shards)
    assert profile.link_bytes[0].sum() == profile.step_tiles(step).sent_bytes[0].sum()


@pytest.mark.parametrize("shards", [17, 32, 64])
def test_a_tokens_all_reduce_takes_a_few_rounds_from_a_few_tiles(shards):
    b, half, bow = Builder(), np.dtype(np.float16), ipusim.Target.load("bow")
    part = b(ops.MatMul(), b.input("x", Type(half, (1, 344))), b.input("w", Type(half, (344, 4096))))
    profile = ipusim.Profile.of(lowered(b.finish(b(ops.ShardAllReduce(shards), part)), shards, target=bow))
    [step] = (step for step in profile.steps if step.across_shards)
    assert step.cycles.sync <= 4 * bow.external_sync_cycles
    assert np.count_nonzero(profile.step_tiles(step).sent_bytes[0]) <= bow.link_senders_in_flight


@MODES
def test_stochastic_rounding_leaves_the_shards_equal(mode):
    """Six shards add in two levels, and each rounds the sum by itself."""
    b, w = Builder(), np.random.default_rng(0).standard_normal((6, 200)).astype(np.float16)
    total = b(ops.ShardAllReduce(6), dealt(b, w, Sharding.even(w.shape, 0, 6)))
    y = b(ops.ShardAllGather(6), b(ops.Tanh(), total))
    engine = ipusim.Engine(lowered(b.finish(y), 6), stochastic_rounding=True)
    first, second = (engine.run(mode=mode)[f"{y.name}:out"] for _ in range(2))
    assert (first == first[0]).all() and (first != second).any()
    np.testing.assert_allclose(first[0], np.tanh(w.sum(0, float)), atol=0.01)


def test_shards_that_part_ways_before_a_collective_are_reported():
    g = tile.Graph(SMALL, shards=2)
    x = g.variable(FLOAT, [4], initial=1)
    g.append(tile.If(shard_index(g), tile.AllReduce(x, group=tile.Shards()), tile.Sequence()))
    g.complete_mappings()
    with pytest.raises(ipusim.Error, match=r"only the shards \[1\] reach the all-reduce"):
        ipusim.Engine(g).run()


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Sharding((4,), 0, np.array([[0, 1], [1, 2]])), "must hold every index"),
        (lambda: Sharding((4,), 1, np.array([[0, 1], [2, 3]])), "needs an axis"),
        (
            lambda: (g := tile.Graph(shards=4)).shard(g.variable(FLOAT, [2]), Sharding.even((4,), 0, 2)),
            "no part of",
        ),
    ],
)
def test_a_sharding_that_makes_no_sense_is_refused(make, message):
    with pytest.raises(ipusim.Error, match=message):
        make()


@MODES
def test_collectives_and_parts_of_weights_inside_a_loop_and_a_branch(mode):
    x, up, down, rows = numbers(3, 6), numbers(6, 7, seed=1), numbers(7, 6, seed=2), Type(FLOAT, (3, 6))
    trip, then, otherwise, b = (Builder(Graph(name)) for name in ("trip", "then", "else", "main"))
    trip.input("number", Type(INT32, ()))
    body = trip.finish(mlp(trip, trip.input("h", rows), up, down, 3))
    looped = then.finish(then(ops.Scan(body, 1, 0, 2), then.input("h", rows)))
    summed = otherwise.finish(otherwise(ops.ShardAllReduce(3), otherwise.input("h", rows)))
    y = b(ops.If(looped, summed), b.input("loops", PREDICATE), b.input("x", rows), output="y")
    engine = ipusim.Engine(lowered(b.finish(y), 3))
    twice = np.maximum(np.maximum(x @ up, 0) @ down @ up, 0) @ down
    for loops, expected in ((True, twice), (False, 3 * x)):
        np.testing.assert_array_equal(engine.run({"x": x, "loops": loops}, mode=mode)["y:out"], expected)


@pytest.mark.parametrize("is_remote", [False, True])
def test_replicas_divide_each_shards_part_of_a_state_in_either_mode(is_remote):
    g, whole = tile.Graph(SMALL, shards=3, replicas=2), numbers(5, 7)
    sharding = Sharding.even(whole.shape, 1, 3)
    part = g.variable(FLOAT, sharding.shape, layout=g.balanced(sharding.shape, FLOAT))
    state = own = g.variable(FLOAT, [8], layout=shard_layout(part.layout, 2))
    if is_remote:
        state = g.remote_variable(FLOAT, own.shape, "state", lambda: whole)
        g.append(RemoteLoad(state.source, own))
    state.source.initial = lambda: whole
    g.sharded[state.source], g.divided_like[state.source] = part.shape, part
    g.shard(state, sharding)
    g.append(tile.AllGather(own, part), tile.AllReduce(part, group=tile.Shards()))
    g.append(tile.StreamOut(part, g.stream("sum", FLOAT, part.shape)))
    engine, expected = ipusim.Engine(g), np.pad(whole, [(0, 0), (0, 2)]).reshape(5, 3, 3).sum(1)
    for factor, mode in enumerate(["buffers", "tiles", "buffers"], 1):
        np.testing.assert_array_equal(engine.run(mode=mode)["sum"], [factor * expected] * 2)
        engine.write(state, engine.read(state) + whole)

"""Hand-built tile programs: control flow, streams, Python vertices and replicas, in both modes."""

import numpy as np
import pytest

import ipusim
from ipusim import tile, tilelib
from tests.support.tiles import assert_bytes_charged, results_of, small_graph, stored

modes = pytest.mark.parametrize("mode", ["buffers", "tiles"])


class Total(tile.Vertex):
    x = tile.INPUT
    total = tile.OUTPUT

    def compute(self, x, total):
        total[...] = x.sum()

    def estimate(self, target, x, total):
        return 10 + x[0]


def scattered(g, values):
    return stored(g, np.array(values, np.float32), np.random.default_rng(0))


def doubling(g, x):
    with g.sequence() as body:
        tilelib.map_in_place(g, lambda x: x * 2, x)
    return body


@pytest.mark.parametrize("count", [0, 1, 5])
def test_repeat(count):
    g = small_graph()
    x = scattered(g, range(40))
    g.append(tile.Repeat(count, doubling(g, x)))
    [result] = results_of(g, x)
    np.testing.assert_array_equal(result, np.arange(40) * 2**count)


def test_a_function_runs_at_each_call_and_sync_changes_nothing():
    g = small_graph(ipus=2)
    x = scattered(g, range(40))
    function = tile.Function("double", doubling(g, x))
    g.append(tile.Call(function), tile.Sync(), tile.Repeat(2, tile.Call(function)))
    [result] = results_of(g, x)
    np.testing.assert_array_equal(result, np.arange(40) * 8)


@modes
def test_each_replica_takes_its_own_branch(mode):
    g = small_graph(replicas=2)
    x, chosen = scattered(g, [1, 2, 3]), g.variable(bool, ())
    with g.sequence() as negate:
        tilelib.map_in_place(g, lambda x: -x, x)
    g.append(tile.StreamIn(g.stream("chosen", bool, ()), chosen), tile.If(chosen, doubling(g, x), negate))
    g.append(tile.StreamOut(x, g.stream("x", x.dtype, x.shape)))
    g.complete_mappings()
    result = ipusim.Engine(g).run({"chosen": [False, True]}, mode=mode)
    assert result["x"].tolist() == [[-1, -2, -3], [2, 4, 6]]


@modes
def test_streams_are_queues_and_variables_persist(mode):
    g = small_graph()
    total, x = scattered(g, [0, 0]), g.variable(np.float32, (2,))
    with g.sequence() as body:
        g.append(tile.StreamIn(g.stream("x", x.dtype, x.shape), x))
        tilelib.scaled_add_to(g, total, x, 1.0)
        g.append(tile.StreamOut(total, g.stream("total", x.dtype, x.shape)))
    g.append(tile.Repeat(3, body))
    engine, feeds = ipusim.Engine(g), np.arange(6.0).reshape(3, 2)
    np.testing.assert_array_equal(engine.run({"x": feeds}, mode=mode)["total"], feeds.cumsum(0))
    other = "tiles" if mode == "buffers" else "buffers"
    np.testing.assert_array_equal(engine.run({"x": feeds}, mode=other)["total"][-1], 2 * feeds.sum(0))
    with pytest.raises(ipusim.Error, match="more than the 2 times it was fed"):
        engine.run({"x": feeds[:2]}, mode=mode)


@modes
@pytest.mark.parametrize(("op", "oracle"), [("add", np.sum), ("mean", np.mean)])
def test_all_reduce(mode, op, oracle):
    g = small_graph(replicas=4)
    x = g.variable(np.float32, (5,))
    g.append(tile.StreamIn(g.stream("x", x.dtype, x.shape), x), tile.AllReduce(x, op))
    g.append(tile.StreamOut(x, g.stream("y", x.dtype, x.shape)))
    g.complete_mappings()
    feeds = np.arange(20.0).reshape(4, 5)
    np.testing.assert_array_equal(ipusim.Engine(g).run({"x": feeds}, mode=mode)["y"], [oracle(feeds, 0)] * 4)


def test_a_copy_reads_everything_before_it_writes():
    g = small_graph()
    x = scattered(g, range(30))
    g.append(tile.Copy(x[::-1], x), tile.Copy([x[:10], x[10:20]], [x[10:20], x[:10]]))
    [result] = results_of(g, x)
    assert result.tolist() == [*range(19, 9, -1), *range(29, 19, -1), *range(9, -1, -1)]


def row_sums(g, first_tile):
    x, totals = stored(g, np.arange(24, dtype=np.float32).reshape(4, 6)), g.variable(np.float32, (4,))
    compute_set = tile.ComputeSet("sums")
    for row in range(4):
        g.set_tile_mapping(x[row], row)
        g.set_tile_mapping(totals[row], row)
        compute_set.add_vertex(Total(), first_tile + row, x=x[row], total=totals[row])
    g.append(tile.Execute(compute_set))
    return totals


@pytest.mark.parametrize(("first_tile", "moved_bytes"), [(0, 0), (1, 4 * (6 + 1) * 4)])
def test_python_vertices_fetch_what_their_tiles_lack(first_tile, moved_bytes):
    g = small_graph()
    [result] = results_of(g, row_sums(g, first_tile))
    assert result.tolist() == [15, 51, 87, 123]
    assert ipusim.Profile.of(g).tiles.received_bytes.sum() == moved_bytes


def test_vertices_that_race_are_refused():
    g = small_graph()
    x, compute_set = scattered(g, range(8)), tile.ComputeSet("race")
    compute_set.add_vertex(Total(), 0, x=x[:4], total=x[4])
    compute_set.add_vertex(Total(), 1, x=x[4:], total=x[0])
    g.append(tile.Execute(compute_set))
    with pytest.raises(ipusim.Error, match="'race', a vertex writes what another touches"):
        ipusim.Engine(g).run(mode="tiles")


def test_memory_that_nothing_wrote_is_poison():
    g = small_graph()
    x = g.variable(np.float32, (4,))
    g.append(tile.Copy(tile.full((2,), 1, x.dtype), x[:2]), tile.StreamOut(x, g.stream("x", x.dtype, (4,))))
    g.complete_mappings()
    np.testing.assert_array_equal(ipusim.Engine(g).run(mode="tiles")["x"], [1, 1, np.nan, np.nan])


def test_a_mapping_other_than_the_profiled_one_is_noticed():
    g = small_graph()
    totals = row_sums(g, 0)
    profile = ipusim.Profile.of(g)
    profile.to_dict()
    g.set_tile_mapping(totals[3], 6)
    engine = ipusim.Engine(g)
    engine.run(mode="tiles")
    with pytest.raises(AssertionError):
        assert_bytes_charged(engine, profile)


def test_a_wrong_address_is_noticed(monkeypatch):
    def program():
        g = small_graph()
        x = scattered(g, range(64))
        a, b = tilelib.map(g, lambda x: x + 1, x), tilelib.map(g, lambda x: x * 3, x)
        return g, tilelib.map(g, lambda a, b: a - b, a, b)

    results_of(*program())
    addresses = ipusim.tile.memory.MemoryMap.addresses
    overlaid = lambda self, tiles: (np.zeros_like(each) for each in addresses(self, tiles))  # noqa: E731
    monkeypatch.setattr(ipusim.tile.memory.MemoryMap, "addresses", overlaid)
    with pytest.raises(AssertionError, match="not equal"):
        results_of(*program())


def doubling_to_100(trips):
    g = small_graph(replicas=3)
    x, going = g.variable(np.float32, ()), g.variable(bool, ())
    g.append(tile.StreamIn(g.stream("x", x.dtype, ()), x))
    with g.sequence() as test:
        g.append(tile.Copy(tilelib.map(g, lambda x: x < 100, x), going))
    g.append(test, tile.While(going, tile.Sequence([doubling(g, x), test]), trips))
    g.append(tile.StreamOut(x, g.stream("y", x.dtype, ())))
    g.complete_mappings()
    return g


@modes
def test_each_replica_leaves_a_while_loop_in_its_own_time(mode):
    result = ipusim.Engine(doubling_to_100(1)).run({"x": [3, 60, 500]}, mode=mode)
    assert result["y"].tolist() == [192, 120, 500]


def test_a_while_loop_is_charged_its_stated_trips():
    none, one, ten = (ipusim.Profile.of(doubling_to_100(trips)).cycles.total for trips in (0, 1, 10))
    assert ten - none == 10 * (one - none) > 0

"""What per-tile mode proves, and that one binding serves many vertices and many runs."""

import numpy as np
import pytest

import ipusim
from ipusim import tile, tilelib
from ipusim.engine import places
from ipusim.tile.boxes import Boxes
from ipusim.tile.memory import MemoryMap
from ipusim.tilelib.elementwise import Map
from tests.support.tiles import random_shape, random_view, results_of, small_graph, stored


class Increment(tile.Vertex):
    x = tile.INPUT
    y = tile.OUTPUT

    def compute(self, x, y):
        y[...] = x.sum() + np.arange(y.size).reshape(y.shape)

    def estimate(self, target, x, y):
        return 1


@pytest.mark.parametrize("seed", range(150))
def test_a_race_is_refused_exactly_when_sets_of_elements_show_one(seed):
    random, g = np.random.default_rng(seed), small_graph(tiles=3)
    numbers = np.arange(240).reshape(random_shape(random, 240))
    whole = stored(g, numbers.astype([np.float32, np.int64][seed % 2]), random)
    compute_set, reads, writes = tile.ComputeSet("set"), [], []
    for _ in range(2):
        views = (random_view(random, whole, numbers, repeats=repeats) for repeats in (True, False))
        (x, read), (y, written) = (
            (a.flatten()[-9:], b.ravel()[-9:]) if seed % 3 else (a, b) for a, b in views
        )
        compute_set.add_vertex(Increment(), int(random.integers(3)), x=x, y=y)
        reads.append(read.ravel()), writes.append(written.ravel())
    g.append(tile.Execute(compute_set), tile.StreamOut(whole, g.stream("y", whole.dtype, whole.shape)))
    if any(set(writes[v]) & {*reads[1 - v], *writes[1 - v]} for v in range(2)):
        with pytest.raises(ipusim.Error, match="a vertex writes what another touches"):
            ipusim.Engine(g).run(mode="tiles")
    else:
        expected = np.arange(240)
        for read, written in zip(reads, writes, strict=True):
            expected[written] = read.sum() + np.arange(written.size)
        np.testing.assert_array_equal(ipusim.Engine(g).run(mode="tiles")["y"].ravel(), expected)


@pytest.mark.parametrize("seed", range(40))
def test_random_views_round_stochastically_as_whole_buffers_do(seed):
    random, g = np.random.default_rng(seed), small_graph()
    array = random.standard_normal(random_shape(random, 360)).astype(np.float16)
    x, _ = random_view(random, stored(g, array, random), array, repeats=False)
    y = stored(g, random.standard_normal(x.shape).astype(np.float16), random)
    tilelib.map_in_place(g, lambda x, y, back: x * y + back, x, y, y[::-1])
    integers = stored(g, random.integers(0, 999, (12, 9)).astype(np.float16), random)
    sums = tilelib.reduce(g, integers, 1), tilelib.matmul(g, integers, stored(g, np.ones((9, 5), np.float16)))
    results_of(g, x, *sums, stochastic_rounding=True, seed=seed)


def test_a_vertex_reads_its_inputs_before_it_overwrites_them():
    g, array = small_graph(), np.arange(3600, dtype=np.float32).reshape(60, 60)
    x = stored(g, array)
    g.set_tile_mapping(x, 2)
    tilelib.map_in_place(g, np.subtract, x, x.transpose())
    np.testing.assert_array_equal(*results_of(g, x), array - array.T)


def test_a_vertex_is_given_memory_of_its_own_tile_alone():
    given = []

    class Spy(Increment):
        def compute(self, x, y):
            given.append((x.ctypes.data, y.ctypes.data))

    g = small_graph()
    x, y, compute_set = stored(g, np.ones(8, np.float32)), g.variable(np.float32, (2, 8)), tile.ComputeSet()
    g.set_tile_mapping(x, 0), g.set_tile_mapping(y, 5)
    compute_set.add_vertex(Spy(), 3, x=x, y=y[0])
    compute_set.add_vertex(Spy(), 5, x=x, y=y[1])
    g.append(tile.Execute(compute_set))
    engine = ipusim.Engine(g)
    engine.run(mode="tiles")
    [memory] = engine._memories
    offsets = np.array(given) - memory._bytes.ctypes.data
    assert (np.searchsorted(memory._bounds, offsets, "right") - 1).tolist() == [[3, 3], [5, 5]]


def sum_across_tiles(g):
    x, y = (stored(g, np.ones(40, np.float32)) for _ in range(2))
    g.set_tile_mapping(x, 1), g.set_tile_mapping(y, 2)
    tilelib.scaled_add_to(g, x, y, 1.0)
    return x


@pytest.mark.parametrize("collective", [False, True])
def test_an_exchange_buffer_that_is_too_small_is_noticed(monkeypatch, collective):
    class Stingy(MemoryMap):
        def __init__(self, graph):
            super().__init__(graph)
            for number, buffer in enumerate(self.temporaries):
                if isinstance(buffer.owner, tile.AllReduce if collective else tile.Execute):
                    self.temporaries[number] = buffer._replace(bytes=buffer.bytes * 0.95)

    g = small_graph(replicas=2)
    g.append(tile.AllReduce(sum_across_tiles(g)))
    ipusim.Engine(g).run(mode="tiles")
    monkeypatch.setattr("ipusim.engine.engine.MemoryMap", Stingy)
    with pytest.raises(AssertionError, match="overruns the exchange buffer of tile"):
        ipusim.Engine(g).run(mode="tiles")


def test_an_address_beyond_its_tile_is_refused(monkeypatch):
    g = small_graph()
    sum_across_tiles(g)
    addresses = MemoryMap.addresses
    monkeypatch.setattr(MemoryMap, "addresses", lambda *given: (x + 2**20 for x in addresses(*given)))
    with pytest.raises(AssertionError, match="outside the memory of tile"):
        ipusim.Engine(g).run(mode="tiles")


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_both_halves_of_a_wide_element_are_poison(dtype):
    g = small_graph()
    x = g.variable(dtype, (2,))
    g.append(tile.Copy(tile.full((1,), -5, dtype), x[:1]), tile.StreamOut(x, g.stream("x", x.dtype, (2,))))
    g.complete_mappings()
    result = ipusim.Engine(g).run(mode="tiles")["x"]
    assert result[0] == -5 and result[1].tobytes() == b"\xff" * 8


def test_a_family_is_bound_once_however_many_tiles_and_trips(monkeypatch):
    bindings, bind = [], Map.bind
    monkeypatch.setattr(Map, "bind", lambda *given: bindings.append(1) or bind(*given))
    g = small_graph(tiles=64)
    x = stored(g, np.zeros(64 * 32, np.float32))
    g.map_linearly(x)
    with g.sequence() as body:
        tilelib.map_in_place(g, lambda x: x + 1, x)
    g.append(tile.Repeat(50, body))
    engine = ipusim.Engine(g)
    engine.run(mode="tiles")
    assert (engine.read(x) == 50).all() and len(x.layout.elements.tiles()) == 64 and len(bindings) == 1


def test_descriptors_are_strided_and_shared():
    g = small_graph(tiles=8)
    first, second = (g.variable(np.float32, (256, 512)) for _ in range(2))
    for x in (first, second):
        for number in range(8):
            g.set_tile_mapping(x[:, 64 * number : 64 * (number + 1)], number)
    blocks = [places.blocks_of(x.transpose(), Boxes.whole((512, 256), 0), 8) for x in (first, second)]
    assert blocks[0] is blocks[1] and blocks[0].pieces == 8

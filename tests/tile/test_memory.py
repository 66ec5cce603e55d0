import runpy
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from ipusim import tile, tilelib
from ipusim.tile import allocator
from ipusim.tile.allocator import Constraints, Regions, Rivals
from ipusim.tile.liveness import analyse
from ipusim.tile.memory import MemoryMap
from ipusim.tile.pertile import PerTile
from tests.support.banks import elements
from tests.support.tiles import small_graph, stored


def random_buffers(random, count=40, tiles=3):
    first, last = np.sort(random.integers(30, size=(2, count)), axis=0)
    return [PerTile(0, 8 * random.integers(6, size=tiles)) for _ in range(count)], first, last, range(tiles)


def random_constraints(random, sizes, first, last, tiles):
    together = [
        (a, b) for a, b in combinations(range(len(sizes)), 2) if first[a] <= last[b] >= first[b] <= last[a]
    ]
    rivals = [
        Rivals(*together[n], PerTile(0, 8 * random.integers(7, size=len(tiles))))
        for n in random.choice(len(together), random.integers(12))
    ]
    element, start = 8 * int(random.integers(1, 6)), 8 * int(random.integers(60))
    regions = Regions(start + 8 * int(random.integers(1, 90)), start, element)
    return Constraints(regions, np.flatnonzero(random.random(len(sizes)) < random.random()), rivals)


def test_every_byte_obeys_the_regions_and_the_banks():
    random, verdicts = np.random.default_rng(0), []
    for _ in range(300):
        sizes, first, last, tiles = buffers = random_buffers(random)
        regions, interleaved, rivals = constraints = random_constraints(random, *buffers)
        for each, (packed, needed) in zip(tiles, allocator.allocate(*buffers, constraints), strict=True):
            size = np.array([x.counts[each] for x in sizes])
            lift = regions.lift(needed) * np.isin(range(len(sizes)), interleaved)
            for start in (packed, packed + lift):
                held = [set(range(low, low + count)) for low, count in zip(start, size, strict=True)]
                for time in range(30):
                    live = np.flatnonzero((first <= time) & (time <= last))
                    assert len(set().union(*(held[b] for b in live))) == size[live].sum()
            assert packed[size > 0].min() >= 0 and (packed + size)[size > 0].max() <= needed
            verdicts.append(fits := needed <= regions.tile_bytes)
            assert not fits or max(set().union(*held)) < regions.tile_bytes
            assert all(byte >= regions.interleaved_start for b in interleaved for byte in held[b])
            for *pair, reach in (x for x in rivals if x.reach.counts[each]):
                is_mixed = sum(b in interleaved for b in pair) == 1
                counts = [reach.counts[each] if is_mixed and b not in interleaved else None for b in pair]
                one, other = (sorted(held[b])[:count] for b, count in zip(pair, counts, strict=True))
                assert not elements(one, regions) & elements(other, regions)
    assert 0.2 < np.mean(verdicts) < 0.8


@pytest.mark.parametrize("operand, needed", [(96, 96 + 8), (104, 104 + 32)])
def test_banks_cost_memory_only_where_a_tile_has_no_room_for_them(operand, needed):
    sizes, times = [PerTile(0, np.array([size])) for size in (operand, 8)], np.zeros(2, np.int64)
    constraints = Constraints(Regions(128, 64, 16), [1], [Rivals(0, 1, sizes[0])])
    assert [span for _, span in allocator.allocate(sizes, times, times, range(1), constraints)] == [needed]


def test_buffers_that_are_live_together_never_overlap():
    random = np.random.default_rng(0)
    for _ in range(30):
        sizes, first, last, tiles = buffers = random_buffers(random)
        for each, (start, span) in zip(tiles, allocator.allocate(*buffers), strict=True):
            size = np.array([x.counts[each] for x in sizes])
            for a, b in combinations(np.flatnonzero(size), 2):
                if first[a] <= last[b] and first[b] <= last[a]:
                    assert start[a] + size[a] <= start[b] or start[b] + size[b] <= start[a]
            most_live = max(size[(first <= time) & (time <= last)].sum() for time in range(30))
            assert most_live <= span == (start + size)[size > 0].max() <= 1.5 * most_live


@pytest.mark.parametrize("reversed_in_time", [False, True])
def test_a_buffer_that_would_just_miss_a_gap_costs_no_memory(reversed_in_time):
    sizes = [PerTile(0, np.array([size])) for size in (100, 10, 101)]
    first, last = np.array([0, 1, 2]), np.array([1, 2, 3])
    first, last = (3 - last, 3 - first) if reversed_in_time else (first, last)
    assert [span for _, span in allocator.allocate(sizes, first, last, range(1))] == [111]


def test_the_allocator_gives_the_same_uncompiled(monkeypatch):
    pytest.importorskip("cython")
    buffers = random_buffers(random := np.random.default_rng(1))
    buffers = *buffers, random_constraints(random, *buffers)
    compiled = [(start.tolist(), span) for start, span in allocator.allocate(*buffers)]
    source = runpy.run_path(Path(allocator.__file__).with_name("_placement.py"))
    monkeypatch.setattr(allocator, "Placer", source["Placer"])
    assert [(start.tolist(), span) for start, span in allocator.allocate(*buffers)] == compiled


def lives(g):
    live = analyse(g)
    temporaries = zip(live.temporaries, live.first, live.last, strict=True)
    return {v.name: "always" for v in live.always} | {v.name: (first, last) for v, first, last in temporaries}


def variables(g, names):
    return [g.variable(np.float32, [4], name) for name in names]


ZERO = tile.full([4], 0, np.float32)


def test_what_enters_a_loop_lasts_through_it():
    g = small_graph()
    a, b, c = variables(g, "abc")
    g.append(
        tile.Copy(ZERO, a), tile.Repeat(2, tile.Sequence([tile.Copy(a, b), tile.Copy(b, c), tile.Sync()]))
    )
    assert lives(g) == {"a": (0, 3), "b": (1, 2), "c": (2, 2)}


def test_what_a_run_may_read_without_having_written_it_is_always_live():
    g = small_graph()
    part, whole, one, both, sink = variables(g, ["part", "whole", "one", "both", "sink"])
    g.append(tile.Copy(ZERO[:2], part[:2]), tile.Copy(ZERO[:2], part[1:3]))
    g.append(tile.Copy(ZERO[:2], whole[::2]), tile.Copy(ZERO[:2], whole[1::2]))
    g.append(tile.If(whole[0], tile.Copy([ZERO, ZERO], [one, both]), tile.Copy(ZERO, both)))
    g.append(*(tile.Copy(x, sink) for x in (part, whole, one, both)))
    assert [name for name, life in lives(g).items() if life == "always"] == ["part", "one"]


def test_a_functions_temporaries_avoid_what_is_live_at_any_call():
    g = small_graph()
    argument, local, across, between = variables(g, ["argument", "local", "across", "between"])
    call = tile.Call(tile.Function("f", tile.Copy(argument, local)))
    g.append(tile.Copy(ZERO, argument), call, tile.Copy(ZERO, between), tile.Copy(between, across), call)
    g.append(tile.Copy(across, argument))
    assert lives(g) == {"argument": (0, 5), "local": (1, 1), "across": (1, 5), "between": (2, 3)}


def chain(layers):
    g = small_graph(16)
    x = stored(g, np.ones((64, 64), np.float32))
    for _ in range(layers):
        x = tilelib.softmax(g, tilelib.matmul(g, x, g.constant(np.ones((64, 64), np.float32))))
    return MemoryMap(g)


def test_steps_that_are_written_out_have_their_own_code_and_share_their_temporaries():
    few, many = chain(3), chain(9)
    assert all(size.max() > 0 for size in few.reserved.values())
    assert many.reserved["exchange code"].sum() > 2 * few.reserved["exchange code"].sum()
    np.testing.assert_array_equal(many.reserved["vertex code"], few.reserved["vertex code"])
    further_code = many.reserved_bytes - few.reserved_bytes
    assert (many.always_live_bytes - few.always_live_bytes - further_code).sum() == 6 * 64 * 64 * 4
    assert (many.peak_bytes - many.always_live_bytes).max() <= 1.2 * (
        few.peak_bytes - few.always_live_bytes
    ).max()


def test_variables_are_aligned_and_64_bit_types_take_32():
    g = small_graph(1)
    for dtype, size in ((np.float16, 3), (np.int64, 4), (np.bool_, 9)):
        g.map_linearly(stored(g, np.ones(size, dtype)))
    memory = MemoryMap(g)
    [addresses] = memory.addresses(range(1))
    assert np.diff([*addresses, memory.peak_bytes[0]]).tolist() == [8, 16, 16]


def test_a_copy_within_a_tile_has_code_and_state_on_that_tile_alone():
    g = small_graph(2)
    a, b = variables(g, "ab")
    for x in (a, b):
        g.set_tile_mapping(x, 1)
    g.append(tile.Copy(a, b))
    reserved = MemoryMap(g).reserved
    assert np.sign([reserved["vertex code"], reserved["vertex state"]]).tolist() == [[0, 1], [0, 1]]

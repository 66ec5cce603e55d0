"""Layouts against the oracle that keeps an owner for every element."""

import numpy as np
import pytest

import ipusim
from ipusim import tile
from ipusim.tile import Layout, mapping
from ipusim.tile.boxes import holdings
from ipusim.tile.layout import UNMAPPED
from tests.support.tiles import random_layout, random_shape, random_view, small_graph


def scattered(random, tiles=7):
    g = small_graph(tiles)
    shape = random_shape(random, int(random.choice([12, 24, 36, 60, 120])))
    return g, g.variable(np.float32, shape, layout=random_layout(random, shape, tiles))


def test_a_view_has_the_owners_of_the_same_view_in_numpy():
    random = np.random.default_rng(0)
    for _ in range(300):
        _, x = scattered(random)
        view, owners = random_view(random, x, x.layout.owners(), moves=5)
        np.testing.assert_array_equal(view.layout.owners(), owners, strict=True)
        np.testing.assert_array_equal(
            view.layout.elements.dense(0, 7), np.bincount(owners.ravel(), minlength=7)
        )


def test_mapping_a_view_moves_just_its_elements():
    random = np.random.default_rng(1)
    for _ in range(200):
        g, x = scattered(random)
        expected = x.layout.owners().flatten()
        view, indices = random_view(random, x, np.arange(x.size).reshape(x.shape), moves=4, repeats=False)
        wanted = random_layout(random, view.shape, 7)
        g.set_tile_mapping(view, wanted)
        expected[indices] = wanted.owners()
        np.testing.assert_array_equal(x.layout.owners().ravel(), expected)


def test_holdings_cover_each_element_once_on_its_own_tile():
    random = np.random.default_rng(2)
    for _ in range(100):
        _, x = scattered(random, tiles=3)
        view, owners = random_view(random, x, x.layout.owners())
        boxes, covered = holdings(view.layout), np.zeros(view.shape, int)
        for vertex, holder in enumerate(boxes.tiles):
            assert (boxes.block(vertex, owners) == holder).all()
            boxes.block(vertex, covered)[...] += 1
        assert (covered == 1).all()


def test_a_run_that_starts_and_ends_mid_row_is_three_boxes():
    layout = mapping.linear((100, 64), range(7), 1, 1)
    assert np.bincount(holdings(layout).tiles).max() == 3


def test_reshaping_back_gives_the_same_layout():
    layout = mapping.balanced((2048, 768), range(1472), 4, 64)
    assert layout.reshape((16, 128, 12, 64)).reshape((2048, 768)) is layout


def test_the_cells_do_not_grow_with_the_elements():
    small, large = (mapping.balanced((n, n), range(1472), 4, 64).transpose((1, 0)) for n in (4096, 409_600))
    assert max(small.tiles.size, large.tiles.size) <= 1472


@pytest.mark.parametrize(
    ("dtype", "size", "tiles", "expected"),
    [
        (np.float32, 10, 4, [10, 0, 0, 0]),  # below the least that is worth a tile
        (np.float32, 100, 4, [32, 34, 34, 0]),
        (np.float16, 100, 4, [100, 0, 0, 0]),
        (np.float32, 1001, 4, [250, 250, 250, 251]),
        (np.int64, 128, 4, [32, 32, 32, 32]),  # as if 32 bits wide
    ],
)
def test_linear_mapping(dtype, size, tiles, expected):
    g = small_graph(tiles)
    g.map_linearly(x := g.variable(dtype, [size]))
    assert [sum(map(len, runs)) for runs in g.tile_mapping(x)] == expected


def test_a_linear_mapping_leaves_out_tiles_that_would_not_lower_the_maximum():
    g = small_graph(4)
    g.map_linearly(x := g.variable(np.float32, [9]), grain=1, least=1)
    assert g.tile_mapping(x) == [[range(3)], [range(3, 6)], [range(6, 9)], []]


def test_mappings_are_set_and_queried_as_runs_of_the_flattened_view():
    g = small_graph(3)
    x = g.variable(np.float32, (2, 3))
    g.set_tile_mapping(x[0], 2)
    assert g.tile_mapping(x) == [[], [], [range(3)]]
    g.set_tile_mapping(x[1], [[range(1)], [range(1, 3)]])
    assert g.tile_mapping(x.transpose()) == [
        [range(1, 2)],
        [range(3, 4), range(5, 6)],
        [range(1), range(2, 3), range(4, 5)],
    ]
    g.set_tile_mapping(y := g.variable(np.float32, (3, 2)), g.tile_mapping(x.transpose()))
    np.testing.assert_array_equal(y.layout.owners(), x.layout.owners().T)


@pytest.mark.parametrize("to", [3, -1, [[range(4)], [range(3, 6)]], [[range(7)]], [[], [], [], [range(6)]]])
def test_a_bad_mapping_is_refused(to):
    g = small_graph(3)
    with pytest.raises(ipusim.Error):
        g.set_tile_mapping(g.variable(np.float32, (2, 3)), to)


def test_a_suggestion_fills_only_what_is_unmapped():
    g = small_graph(3)
    x = g.variable(np.float32, [4])
    g.set_tile_mapping(x[1], 1)
    g.suggest(x[:3], lambda: Layout.uniform((3,), 2))
    assert x.layout.owners().tolist() == [2, 1, 2, UNMAPPED]


def test_a_collapsed_layout_keeps_each_element_with_its_row():
    random = np.random.default_rng(3)
    for _ in range(60):
        layout = random_layout(random, (9, 12, 5), 16)
        owners = mapping.collapsed(layout, (1,), 2).owners()
        assert (owners == layout.owners()).any(axis=1).all()


def test_best_splits_match_exhaustive_search():
    random = np.random.default_rng(4)
    for _ in range(50):
        extents, most = tuple(random.integers(1, 14, 3).tolist()), int(random.integers(1, 60))
        splits = np.array(mapping.best_splits(extents, most))
        every = np.array([each for each in np.ndindex(extents) if np.prod(np.add(each, 1)) <= most]) + 1
        assert splits.prod() <= most
        assert np.ceil(extents / splits).prod() == np.ceil(extents / every).prod(axis=1).min()


@pytest.mark.parametrize(
    "index", [1, -1, (..., 2), (None, 1, slice(None, None, -2)), (slice(5, 9),), (0, 1, 2)]
)
def test_indexing_follows_numpy(index):
    g = small_graph(24)
    x = g.variable(np.float32, (2, 3, 4))
    g.map_linearly(x, grain=1, least=1)
    np.testing.assert_array_equal(x[index].layout.owners(), np.arange(24).reshape(2, 3, 4)[index])


def test_a_lone_extent_and_negative_axes_follow_numpy():
    x = small_graph().variable(np.float32, (2, 3, 4))
    assert (x.reshape(-1).shape, x.transpose((-1, 0, -2)).shape) == ((24,), (4, 2, 3))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[2],
        lambda x: x[0, 0, 0],
        lambda x: x[[0, 1]],
        lambda x: x[np.array([0, 1])],
        lambda x: x[True],
        lambda x: x[::0],
        lambda x: x.reshape([4]),
        lambda x: x.transpose([-3, 0]),
        lambda x: x.transpose([0, 0]),
        lambda x: x.broadcast([4, 3]),
        lambda x: tile.concat([x, x.transpose()]),
    ],
)
def test_a_bad_view_is_refused(view):
    with pytest.raises(ipusim.Error):
        view(small_graph().variable(np.float32, (2, 3)))


def test_a_rebound_view_shows_the_same_elements_of_other_variables():
    random = np.random.default_rng(3)
    for _ in range(100):
        g, x = scattered(random)
        y = g.variable(np.float32, x.shape, layout=random_layout(random, x.shape, 7))
        view, owners = random_view(random, x, y.layout.owners(), moves=5)
        rebound = view.rebound({x.source: y.source}.__getitem__)
        np.testing.assert_array_equal(rebound.layout.owners(), owners, strict=True)


def test_shifting_moves_only_the_cells_that_are_on_a_tile():
    layout = Layout([np.array([0, 2, 3, 7])], np.array([5, UNMAPPED, 6]), 0)
    moved = mapping.shifted(layout, -4)
    assert moved.owners().tolist() == [1, 1, UNMAPPED, 2, 2, 2, 2]
    assert moved.elements.dense(0, 4).tolist() == [0, 2, 4, 0]
    assert holdings(mapping.shifted(Layout.uniform((3,), 1), 4)) is holdings(Layout.uniform((3,), 1)).shifted(
        4
    )

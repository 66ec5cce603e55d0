"""The derived exchange against counting element by element."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import ipusim
from ipusim.tile import Layout, mapping, routes
from ipusim.tile.boxes import Boxes, holdings
from ipusim.tile.traffic import fetch
from tests.support.tiles import random_layout

TARGET = ipusim.Target.load("gc200", tiles=4)


def test_bytes_messages_and_links_match_a_count_of_elements():
    random, tiles = np.random.default_rng(0), 12
    for _ in range(150):
        shape = tuple(random.integers(1, 7, random.integers(4)).tolist())
        layout = random_layout(random, shape, tiles)
        corners = np.sort(random.integers(0, np.array(shape, int) + 1, (2, 5, len(shape))), axis=0)
        boxes = Boxes(random.integers(tiles, size=10), *corners[:, random.integers(5, size=10)])
        takers = {}
        for vertex, taker in enumerate(boxes.tiles):
            key = *boxes.low[vertex], *boxes.high[vertex]
            takers.setdefault(key, (boxes.block(vertex, layout.owners()), set()))[1].add(taker)
        sent, received, messages = np.zeros((3, tiles), int)
        links = np.zeros((3, 3), int)
        for owners, wanting in takers.values():
            for holder, count in zip(*np.unique(owners, return_counts=True), strict=True):
                others = list(wanting - {holder})
                sent[holder] += 2 * count * bool(others)
                received[others] += 2 * count
                messages[others] += 1
                links[holder // 4, list({each // 4 for each in others} - {holder // 4})] += 2 * count

        traffic = fetch(layout, boxes, 2, TARGET)
        np.testing.assert_array_equal(traffic.sent.bytes.dense(0, tiles), sent)
        np.testing.assert_array_equal(traffic.received.bytes.dense(0, tiles), received)
        np.testing.assert_array_equal(traffic.received.messages.dense(0, tiles), messages)
        assert {pair: load[0] for pair, load in traffic.links.items()} == {
            pair: size for pair, size in np.ndenumerate(links) if size
        }


def broadcast_cycles(receivers):
    boxes = Boxes.grid(np.array(receivers), [(0, 1000)])
    return fetch(Layout.uniform((1000,), 0), boxes, 4, TARGET).sent.cycles.max()


def test_a_multicast_costs_one_send_and_pairs_of_tiles_take_it_twice_as_fast():
    assert broadcast_cycles([1]) == broadcast_cycles([1, 2]) == 1000
    assert broadcast_cycles([2, 3]) == 500


def test_another_order_is_a_rearrangement_even_in_place():
    layout = mapping.balanced((4, 64), range(2), 2, 32)
    assert not fetch(layout, holdings(layout), 4, TARGET).staged_bytes
    traffic = fetch(layout, holdings(layout.with_inner(0)), 4, TARGET)
    assert (traffic.reordered_bytes.total(), traffic.received.bytes.total()) == (4 * 64 * 4, 0)


def test_the_loops_give_the_same_uncompiled(monkeypatch):
    pytest.importorskip("cython")

    def results():
        random = np.random.default_rng(1)
        for _ in range(20):
            shape = tuple(random.integers(1, 7, random.integers(4)).tolist())
            wanted = holdings.__wrapped__(random_layout(random, shape, 12))
            traffic = fetch.__wrapped__(random_layout(random, shape, 12), wanted, 2, TARGET)
            yield wanted, traffic.received.cycles.dense(0, 12).tolist(), traffic.links

    compiled = list(results())
    source = runpy.run_path(Path(routes.__file__).with_name("_counting.py"))
    for module in ("boxes", "layout", "pertile", "routes"):
        for name in source.keys() & vars(user := sys.modules[f"ipusim.tile.{module}"]):
            if getattr(source[name], "__module__", None) == "<run_path>":
                monkeypatch.setattr(user, name, source[name])
    assert routes.overlay is source["overlay"]
    assert list(results()) == compiled

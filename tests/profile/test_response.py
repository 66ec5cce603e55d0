"""The profile responds to a change as hardware would."""

import numpy as np
import pytest

import ipusim
from ipusim import Profile, Target, bench, tile, tilelib
from tests.support.networks import Net

SMALL = Target.load("gc200", tiles=64)


def mlp(batch=64, **overrides):
    return ipusim.compile(
        "example:mlp", dims={"batch": batch}, target=Target.load(SMALL, **overrides)
    ).profile()


def profiled(g):
    g.complete_mappings()
    return Profile.of(g)


def test_fewer_tiles_are_slower():
    totals = [mlp(tiles=tiles).cycles.total for tiles in (4, 16, 64, 256, 1472)]
    assert totals == sorted(set(totals), reverse=True)


def test_a_wider_exchange_is_faster():
    narrow, wide = mlp().cycles, mlp(exchange_bytes_per_cycle=16).cycles
    assert wide.exchange < 0.7 * narrow.exchange and wide.total < narrow.total


def test_a_faster_clock_leaves_the_host_as_slow_as_it_was():
    slow, fast = mlp(clock_hz=1e9), mlp(clock_hz=2e9)
    assert fast.cycles.compute == slow.cycles.compute
    assert fast.cycles.host == pytest.approx(2 * slow.cycles.host, rel=0.01)


def test_an_operand_on_the_wrong_tiles_adds_exchange():
    def added(y_tile):
        g = tile.Graph(SMALL)
        x, y = (g.variable(np.float32, [4000], name) for name in "xy")
        g.set_tile_mapping(x, 0)
        g.set_tile_mapping(y, y_tile)
        tilelib.scaled_add_to(g, x, y, 2)
        return profiled(g)

    beside, apart = added(0), added(9)
    assert (beside.cycles.exchange, beside.cycles.sync) == (0, 0)
    assert apart.cycles.compute == beside.cycles.compute
    assert 4000 < apart.cycles.exchange < 4300  # a float a cycle, and the latency
    assert apart.tiles.received_bytes[0, 0] == apart.tiles.sent_bytes[0, 9] == 16000


def test_less_tile_memory_makes_the_planner_serialise():
    roomy, tight = (
        bench.matmul(512, 512, 1024, target=Target.load(SMALL, tile_bytes=size))
        for size in (640_000, 100_000)
    )
    assert "serial" in tight.plan and "serial" not in roomy.plan
    assert tight.peak_bytes < roomy.peak_bytes and tight.cycles.total > roomy.cycles.total


def test_a_model_that_does_not_fit_still_gets_cycles_its_worst_tile_and_its_largest_variables():
    profile = mlp(batch=1, tiles=2)
    assert not profile.fits and profile.cycles.compute > 0
    worst = profile.worst_tile
    assert worst.peak_bytes == profile.tiles.peak_bytes.max() > profile.target.tile_bytes
    name, size = next(iter(worst.largest_variables.items()))
    assert "weight" in name and size == pytest.approx(784 * 512 * 4 / 2, rel=0.05)


def test_replicas_share_the_host_link_of_their_machine():
    host = [
        ipusim.compile("example:mlp", dims={"batch": 4096}, replicas=replicas).profile().cycles.host
        for replicas in (1, 4, 8)
    ]
    assert host[1] == host[2] > 3 * host[0]


def test_transfers_in_a_row_wait_for_the_host_once():
    def streamed(*sizes):
        g = tile.Graph(SMALL)
        for index, size in enumerate(sizes):
            g.append(tile.StreamIn(g.stream(f"x{index}", np.float32, [size]), g.variable(np.float32, [size])))
        return profiled(g).cycles.total

    assert streamed(4096, 4096) == pytest.approx(streamed(8192), abs=2)


def test_layers_that_share_code_copy_their_weights_to_it():
    def layers(count):
        net = Net(rows=64, width=512)
        x = net.input()
        products = [net("MatMul", f"y{index}", x, net.weight(f"w{index}")) for index in range(count)]
        profile = ipusim.compile(net.model(*products), target=SMALL, precision="half").profile()
        return profile.op(products[-1]).cycles.total, profile.reserved_tiles("vertex code").max()

    (alone, code), (shared, shared_code) = layers(1), layers(4)
    copying = 512 * 512 * 2 / 64 / 8
    assert copying <= shared - alone <= copying + 200
    assert shared_code == code


def test_a_profile_names_the_guesses_that_it_rests_on_and_no_others():
    assert "sync_cycles" in mlp().guessed and "link_hop_seconds" not in mlp().guessed
    assert "link_hop_seconds" in bench.all_reduce(1000, target=SMALL).profile.guessed
    assert "link_hop_seconds" not in bench.all_reduce(1000, target="gc2").profile.guessed

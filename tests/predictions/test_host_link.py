"""The way to the host and to streaming memory: its rates, who shares it, and what I/O tiles hide."""

import numpy as np
import pytest

import ipusim
from ipusim import tile
from ipusim.tile import program

MIB = 2**20
CHIP = ipusim.Target.load("gc200")


def transfer(g, ipu, size=64 * MIB, kind="in"):
    with g.on_ipu(ipu):
        x = g.variable(np.uint8, (size,), f"x{ipu}")
        g.map_linearly(x)
        if kind == "remote":
            return program.RemoteLoad(g.remote_variable(x.dtype, x.shape, "r", lambda: None).source, x)
        stream = g.stream(f"{kind}{len(g.streams)}", x.dtype, x.shape)
        return tile.StreamIn(stream, x) if kind == "in" else tile.StreamOut(x, stream)


def rate(readers, kind="in", wrap=lambda step: step, **system):
    g = tile.Graph(CHIP, **system)
    g.append(*(wrap(transfer(g, ipu, kind=kind)) for ipu in readers))
    profile = ipusim.Profile.of(g)
    return g.replicas * sum(step.executions * step.host_bytes for step in profile.steps) / profile.seconds


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: tile.Repeat(5, x), lambda x: tile.Call(tile.Function("stage", x))]
)
def test_four_ipus_of_a_replica_share_their_machines_link_as_replicas_do(wrap):
    assert rate(range(4), wrap=wrap, ipus=4) == pytest.approx(12.5e9, rel=0.01)
    assert rate([0], wrap=wrap, replicas=4) == pytest.approx(12.5e9, rel=0.01)
    assert rate(range(2), wrap=wrap, ipus=2, replicas=2) == pytest.approx(12.5e9, rel=0.01)


def test_each_machine_has_a_link_of_its_own():
    assert rate([0, 4], ipus=8) == pytest.approx(2 * CHIP.host_bytes_per_second, rel=0.01)
    assert rate(range(8), ipus=8) == pytest.approx(25e9, rel=0.01)


def test_transfers_at_other_times_or_the_other_way_do_not_compete():
    apart, opposed = tile.Graph(CHIP, ipus=2), tile.Graph(CHIP, ipus=2)
    apart.append(transfer(apart, 0), tile.Sync(), transfer(apart, 1))
    opposed.append(transfer(opposed, 0), transfer(opposed, 1, kind="out"))
    alone = 64 * MIB / CHIP.host_bytes_per_second
    assert ipusim.Profile.of(apart).seconds == pytest.approx(2 * alone, rel=0.01)
    assert ipusim.Profile.of(opposed).seconds == pytest.approx(alone, rel=0.01)


def test_a_short_transfer_delays_a_long_one_by_its_bytes_alone():
    g = tile.Graph(CHIP, ipus=2)
    g.append(transfer(g, 0), transfer(g, 1, 16 * MIB))
    assert ipusim.Profile.of(g).seconds == pytest.approx(80 * MIB / 12.5e9, rel=0.01)


def test_streaming_memory_has_a_rate_for_one_ipu_and_another_for_its_machine():
    assert 6.6e9 < rate([0], "remote") < 7.2e9
    assert rate([2], "remote", ipus=4) == rate([0], "remote")
    for system in ({"ipus": 4}, {"replicas": 4}):
        together = rate(range(system.get("ipus", 1)), "remote", **system)
        assert together == pytest.approx(CHIP.streaming_bytes_per_second, rel=0.01)


def trained(io_tiles, host_rate, **options):
    target = ipusim.Target.load("gc200", tiles=64, host_bytes_per_second=host_rate)
    options |= {"optimizer": ipusim.optim.Adam(), "io_tiles": io_tiles, "dims": {"batch": 32}}
    return ipusim.compile("example:mlp", target=target, **options).profile().cycles


@pytest.mark.parametrize("system", [{}, {"replicas": 4}, {"ipus": 2, "pipeline": True}])
def test_io_tiles_hide_all_but_the_first_micro_batch_of_a_training_run(system):
    plain, hidden = (trained(tiles, 10e9, accumulation=8, iterations=4, **system) for tiles in (0, 4))
    assert 0 < hidden.host < 2 * plain.host / 32


def test_an_update_hides_the_transfers_of_one_micro_batch_and_no_more():
    """The I/O tiles hold one micro-batch, so however long the update is, they then wait."""
    rate, fast = 2e8, trained(4, 1e15, accumulation=2, iterations=50)
    slow, micro_batch = trained(4, rate, accumulation=2, iterations=50), 32 * 784 * 4 / rate * CHIP.clock_hz
    computing = trained(4, 1e15, accumulation=3, iterations=50).total / 50 - fast.total / 50
    assert computing < micro_batch
    assert slow.host >= 50 * (micro_batch - computing)


def test_io_tiles_cannot_beat_the_link_that_their_ipus_share():
    g = tile.Graph(CHIP, ipus=4, io_tiles=128)
    steps = []
    for ipu in range(4):
        with g.on_tiles(range((ipu + 1) * CHIP.tiles - 128, (ipu + 1) * CHIP.tiles)):
            x = g.variable(np.uint8, (8 * MIB,))
            g.map_linearly(x)
        steps.append(tile.StreamIn(g.stream(f"x{ipu}", x.dtype, x.shape), x))
    g.append(tile.Repeat(10, tile.Sequence(steps)))
    assert ipusim.Profile.of(g).seconds == pytest.approx(320 * MIB / 12.5e9, rel=0.02)


def prefetching(trips, computing_trips):
    """Four replicas each read 8 MiB a trip, and then wait at barriers."""
    g = tile.Graph(CHIP, replicas=4, prefetch=True)
    g.append(
        tile.Repeat(
            trips, tile.Sequence([transfer(g, 0, 8 * MIB), tile.Repeat(computing_trips, tile.Sync())])
        )
    )
    return ipusim.Profile.of(g).seconds


def test_a_prefetched_input_is_read_from_streaming_memory_and_the_host_link_is_hidden():
    link, memory = 32 * MIB / CHIP.machine_bytes_per_second, 32 * MIB / CHIP.streaming_bytes_per_second
    computing = 10_000 * CHIP.external_sync_cycles / CHIP.clock_hz
    assert prefetching(20, 10_000) == pytest.approx(link + 20 * (memory + computing), rel=0.01)
    assert prefetching(20, 0) == pytest.approx(20 * link + memory, rel=0.01)


@pytest.mark.parametrize("io_tiles", [0, 4])
def test_prefetching_changes_time_alone_and_needs_streaming_memory(io_tiles):
    target = ipusim.Target.load("gc200", tiles=64, machine_bytes_per_second=4e9)
    options = {"optimizer": ipusim.optim.SGD(), "replicas": 4, "accumulation": 8, "io_tiles": io_tiles}
    plain, ahead = (
        ipusim.compile("example:mlp", target=target, prefetch=x, **options) for x in (False, True)
    )
    inputs = plain.sample_inputs()
    np.testing.assert_array_equal(plain.run(inputs)["loss"], ahead.run(inputs)["loss"])
    assert ahead.profile().cycles.host < plain.profile().cycles.host
    with pytest.raises(ipusim.Error, match="prefetch needs streaming memory"):
        ipusim.compile("example:mlp", target="c600", prefetch=True)

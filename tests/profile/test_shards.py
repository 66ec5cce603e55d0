"""The profile of one program on several shards, against that of the same work spelt out on each real IPU."""

import json

import numpy as np
import pytest

import ipusim
from ipusim import tile
from tests.support import faults
from tests.support.shards import SMALL, on, two_stages

SIZE = 4096


@pytest.mark.parametrize("shards", [2, 4, 8])
def test_the_figures_are_those_of_real_ipus(shards):
    once, real = two_stages(shards), two_stages(shards, spelt_out=True)
    assert (once.ipus, once.one_shard.ipus, once.cycles) == (2 * shards, 2, real.cycles)
    np.testing.assert_array_equal(once.idle_cycles, real.idle_cycles)
    for name, counts in vars(real.tiles).items():
        np.testing.assert_array_equal(getattr(once.tiles, name), counts, name)
    assert once.memory_need == real.memory_need
    assert once.tile(shards + 1, 3).categories == real.tile(shards + 1, 3).categories
    for field in ("ipus", "flops", "received_bytes"):
        assert getattr(once.op("product"), field) == getattr(real.op("product"), field)
    assert once.steps[1].links == real.steps[1].links

    within, across = once.link_bytes[:shards, :shards], once.link_bytes[:shards, shards:]
    np.testing.assert_array_equal(across, real.link_bytes[:shards, shards:])
    np.testing.assert_array_equal(within.sum(1), real.step_tiles(real.steps[0]).sent_bytes[:shards].sum(1))
    np.testing.assert_array_equal(within.sum(0), within.sum(1))


def test_a_saved_profile_keeps_its_shards(tmp_path):
    profile = two_stages(4)
    profile.save(tmp_path)
    assert ipusim.Profile.load(tmp_path).to_dict() == profile.to_dict()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [x["args"]["name"] for x in events if x["name"] == "process_name"] == ["IPUs 0-3", "IPUs 4-7"]
    (tmp_path / "profile.json").write_text(json.dumps(profile.to_dict() | {"shards": 3}))
    with pytest.raises(ipusim.Error, match="do not divide into its shards"):
        ipusim.Profile.load(tmp_path)


def test_every_shard_is_charged_for_an_input_and_one_for_an_output():
    def steps(**system):
        g = tile.Graph(ipusim.Target.load("gc200", tiles=256), **system)
        x = on(g, 0, 2**22)
        g.append(tile.StreamIn(g.stream("x", x.dtype, x.shape), x))
        g.append(tile.StreamOut(x, g.stream("y", x.dtype, x.shape)))
        return [(step.cycles, step.host_bytes) for step in ipusim.Profile.of(g).steps]

    alone, replicated, sharded = steps(), steps(replicas=4), steps(shards=4)
    assert replicated[0][0].host > alone[0][0].host
    assert sharded == [(replicated[0][0], 4 * 2**24), alone[1]]


def test_the_groups_over_replicas_of_all_shards_compete_as_those_of_stages_do():
    def cycles(**system):
        g = tile.Graph("bow", replicas=4, **system)
        g.append(tile.AllReduce(on(g, 0, 2**22)))
        return ipusim.Profile.of(g).cycles

    assert cycles(shards=4) == cycles(ipus=4)
    assert cycles(shards=4).link > 1.5 * cycles().link


def test_the_shards_of_a_machine_share_its_streaming_memory():
    def check(shards):
        g = tile.Graph(ipusim.Target.load("gc200", streaming_bytes=3 * SIZE), shards=shards)
        g.remote_variable(np.dtype(np.uint8), (SIZE,), "w", lambda: None)
        g.check_streaming_memory()

    check(3)
    with pytest.raises(ipusim.Error, match=f"needs {4 * SIZE:,} bytes"):
        check(8)


def test_shards_count_towards_the_limit_on_ipus():
    with pytest.raises(ipusim.Error, match="2 replicas of 64 IPUs times 64 shards"):
        tile.Graph(ipus=64, replicas=2, shards=64)


def test_a_models_profile_speaks_of_whole_weights_and_real_ipus():
    model, chip = faults.mlp([64, 256, 64, 1024, 64], 4), ipusim.Target.load(SMALL, tile_bytes=40_000)
    plain, divided = (
        faults.pipelined(model, target=chip, split=["layer2/fc"], ipus=2 * n, tensor_parallel=n).profile()
        for n in (1, 3)
    )
    assert divided.setup.trained == plain.setup.trained
    blocker = divided.findings[0]
    assert blocker.ipu == divided.worst_tile.ipu == 3 and blocker.title.startswith("IPU 3 is out of memory")
    [meetings] = (x for x in divided.findings if x.kind == "shard collectives")
    collectives = (x for x in divided.steps if x.kind in ("all-reduce", "all-gather", "reduce-scatter"))
    assert meetings.cycles == sum(x.critical_executions * x.cycles.total for x in collectives if x.plan)
    assert "all-reduce" not in {x.kind for x in divided.findings}

"""The list of moves and the roofline, against the profile's own totals, the tensors' sizes and the chip."""

import json
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import ipusim
from ipusim import tile
from tests.support import faults

CHIP = ipusim.Target.load("gc200", tiles=16)
MLP = faults.mlp([64, 128, 64, 32], 8)
WEIGHT_BYTES = {"w0": 4 * 64 * 128, "w1": 4 * 128 * 64, "w2": 4 * 64 * 32}
TRAINING = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.SGD(momentum=0.9)}
LOOP = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    doubling (float[64] x, bool go) => (float[64] y) {
        y = Loop("", go, x) <body = step (int64 i, bool was, float[64] a) => (bool again, float[64] b) {
            b = Add(a, a)  most = ReduceMax<keepdims = 0>(a)  least = ReduceMin<keepdims = 0>(b)
            again = Less(most, least) }>
    }""")
JOBS = {
    "replicas": TRAINING | {"replicas": 4},
    "pipeline": TRAINING | {"ipus": 2, "pipeline": True, "accumulation": 6, "replicas": 2},
    "shards": TRAINING | {"tensor_parallel": 2, "ipus": 4},
    "offloaded weights": {"offload_weights": True, "iterations": 3},
    "offloaded shards": {"offload_weights": True, "tensor_parallel": 4, "precision": "half"},
    "offloaded state": TRAINING | {"offload_state": True, "shard_state": True, "replicas": 2},
    "I/O tiles": {"offload_weights": True, "io_tiles": 4, "iterations": 3},
    "prefetch": {"prefetch": True, "iterations": 3},
}
ALL = [*JOBS, "loop", "released"]


@cache
def profile_of(job):
    if job == "released":
        return ipusim.Profile.load(Path(__file__).parents[1] / "released/profile_training.json")
    model, options = (LOOP, {"trips": 5}) if job == "loop" else (MLP, JOBS[job])
    return ipusim.compile(model, target=CHIP, **options).profile()


def bytes_by_tensor(job, cause):
    sizes = Counter()
    for each in profile_of(job).traffic:
        sizes[each.tensor] += each.bytes * (each.cause == cause)
    return +sizes


def bound(job, name):
    [op] = (op for op in profile_of(job).roofline.ops if op.name == name)
    return op


@pytest.mark.parametrize("job", ALL)
def test_the_moves_add_up_to_the_profile(job):
    profile = profile_of(job)

    def total(value, *kinds):
        return sum(value(each) for each in profile.traffic if each.kind in kinds or not kinds)

    computing = sum(x.critical_executions * x.cycles.compute for x in profile.steps if x.kind == "compute")
    assert total(lambda x: x.cycles.total) == profile.cycles.total - computing
    assert total(lambda x: x.cycles.exchange) == profile.cycles.exchange
    assert total(lambda x: x.cycles.link, "links", "collectives") == profile.cycles.link
    for kind in ("host", "streaming memory"):
        assert total(lambda x: x.cycles.host, kind) == profile.phases.get(kind, 0)
    assert total(lambda x: x.received_bytes) == profile.tiles.received_bytes.sum()
    assert not total(lambda x: x.received_bytes, "within tiles", "host", "streaming memory")
    by_shards = total(lambda x: x.received_bytes * profile.steps[x.step].across_shards, "collectives")
    assert total(lambda x: x.bytes, "links") + by_shards == profile.link_bytes.sum()
    assert all(each.reason and each.op for each in profile.traffic)


def test_the_bytes_are_those_of_the_tensors():
    assert bytes_by_tensor("prefetch", "stream in") == {"x": 3 * 4 * 8 * 64}
    assert bytes_by_tensor("shards", "stream in") == {"x": 2 * 4 * 8 * 64, "targets": 2 * 4 * 8 * 32}
    assert bytes_by_tensor("shards", "stream out") == {"layer2/tanh": 4 * 8 * 32, "loss": 4}
    for job in ("offloaded weights", "I/O tiles"):
        assert bytes_by_tensor(job, "remote load") == {x: 3 * size for x, size in WEIGHT_BYTES.items()}
    assert bytes_by_tensor("offloaded state", "all-gather") == WEIGHT_BYTES
    assert sum(bytes_by_tensor("offloaded state", "remote store").values()) == sum(WEIGHT_BYTES.values()) / 2
    assert bytes_by_tensor("released", "stream in") == {"x": 4 * 2 * 8, "targets": 4 * 2 * 4}


def test_a_bucket_lists_each_of_its_gradients():
    sums = [each for each in profile_of("replicas").traffic if each.kind == "collectives"]
    assert len({each.step for each in sums}) == 1
    assert {x.tensor: x.bytes for x in sums} == {f"Gradient___{x}": size for x, size in WEIGHT_BYTES.items()}
    for each in sums:
        assert each.reason == f"4 replicas add up '{each.tensor}'"
        assert each.received_bytes == 2 * each.bytes * 3 // 4  # three quarters scattered, and then gathered
    assert sums[1].cycles.link == pytest.approx(4 * sums[0].cycles.link, abs=4)


def test_an_old_all_reduce_is_listed_without_moves_of_its_own(tmp_path):
    g = tile.Graph(CHIP, replicas=2)
    g.map_linearly(x := g.variable(np.float32, [256], "x", initial=0))
    g.append(tile.AllReduce(x))
    data = ipusim.Profile.of(g).to_dict()
    data["detail"]["execution"]["steps"][0]["moves"] = []
    (tmp_path / "profile.json").write_text(json.dumps(data))
    [listed] = ipusim.Profile.load(tmp_path).traffic
    assert (listed.kind, listed.tensor, listed.bytes) == ("collectives", "x", 1024)
    assert listed.cycles.to_dict() == data["cycles"]


@pytest.mark.parametrize("job", ALL)
def test_no_op_is_above_a_roof(job):
    profile, roofline = profile_of(job), profile_of(job).roofline
    for op in (*roofline.ops, roofline.run):
        assert op.flops <= op.seconds * roofline.flops_per_second.get(op.precision, 0)
        for way, size in op.bytes.items():
            assert size <= op.seconds * roofline.bytes_per_second[way] * (1 + 1e-9)
    assert sum(op.flops for op in roofline.ops) == sum(op.flops for op in profile.ops)
    busy = sum(x.executions * x.cycles.total * len(x.ipus) for x in profile.steps) / profile.target.clock_hz
    hides_transfers = sum(op.seconds for op in roofline.ops) > busy * (1 + 1e-9)
    assert hides_transfers == (job == "I/O tiles")


def test_the_roofs_are_the_published_rates():
    roofline = ipusim.Profile.of(tile.Graph("gc200")).roofline
    assert roofline.flops_per_second["float"] == pytest.approx(62.5e12, rel=0.01)
    assert roofline.flops_per_second["half with half partials"] == pytest.approx(250e12, rel=0.01)
    assert roofline.bytes_per_second["exchange"] == pytest.approx(2 * 7.8e12, rel=0.01)  # to pairs of tiles
    assert "streaming memory" not in ipusim.Profile.of(tile.Graph("c600")).roofline.bytes_per_second
    assert profile_of("offloaded shards").roofline.bytes_per_second["streaming memory"] == pytest.approx(5e9)


@pytest.mark.parametrize(
    ("job", "loads"), [("offloaded weights", 3), ("I/O tiles", 3), ("offloaded shards", 0.5)]
)
def test_a_load_belongs_to_the_op_that_needs_it(job, loads):
    for layer, size in enumerate(WEIGHT_BYTES.values()):
        op = bound(job, f"layer{layer}/fc")
        assert (op.limit, op.bytes["streaming memory"]) == ("streaming memory", loads * size)
    assert bound(job, "layer0/fc").phase == "streaming memory"
    assert not [op for op in profile_of(job).roofline.ops if op.type.startswith("Remote")]
    load = next(each for each in profile_of(job).traffic if each.tensor == "w1")
    assert load.op == "layer1/fc" and "MatMul 'layer1/fc' needs 'w1'" in load.reason


def test_each_op_has_the_limit_that_would_take_longest():
    profile = ipusim.compile(faults.mlp([256, 256], 256), target=CHIP).profile()
    [op], cost = (op for op in profile.roofline.ops if op.type == "MatMul"), profile.op("layer0/fc")
    assert (op.limit, op.precision) == ("compute", "float") and op.share == pytest.approx(cost.peak_share)
    assert bound("offloaded shards", "layer0/fc").precision.startswith("half")
    assert (bound("replicas", "x").limit, bound("replicas", "x").flops) == ("host", 0)
    assert bound("replicas", "w2_reduce and 2 more").limit == "links"
    slow = ipusim.compile(MLP, target=ipusim.Target.load(CHIP, exchange_bytes_per_cycle=0.01)).profile()
    assert "exchange" in {op.limit for op in slow.roofline.ops if op.type == "MatMul"}

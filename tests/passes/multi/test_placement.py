"""Placement by split, by the file's attributes, and automatically."""

import itertools

import numpy as np
import pytest

import ipusim
from ipusim import Error
from tests.support.networks import TINY, Net, assert_same_run, chain, tied, trainer


def ipus_of(compiled, op="MatMul"):
    return [node.settings.ipu for node in compiled.graph if node.op.type == op and not node.settings.backward]


def inference(model, **options):
    return ipusim.compile(model, target=TINY, **options)


def test_one_ipu_leaves_no_trace():
    compiled = inference(chain())
    assert "ipu=" not in str(compiled.graph) and compiled.placement is None


def test_split_and_stage_ipus():
    assert ipus_of(inference(chain(4), split=["l1", "l3"])) == [0, 1, 1, 2]
    compiled = inference(chain(4), split=["l1", "l3"], stage_ipus=[1, 0, 1], ipus=3)
    assert ipus_of(compiled) == [1, 0, 0, 1]
    assert "stage=" not in str(compiled.graph)
    assert compiled.profile().peak_bytes.shape == (3, 3)


@pytest.mark.parametrize("name", ["same", "divide", "erf", "half", "gelu"])
def test_a_split_at_a_node_that_is_merged_or_removed(name):
    net = Net()
    root, one, half = (net.constant(f"k{i}", np.float32(x)) for i, x in enumerate([2**0.5, 1, 0.5]))
    x = net("Identity", "same", net("MatMul", "first", net.input(), net.weight("w")))
    shifted = net("Add", "shift", net("Erf", "erf", net("Div", "divide", x, root)), one)
    model = net.model(net.layer("last", net("Mul", "gelu", net("Mul", "half", x, half), shifted)))
    compiled = inference(model, split=[name])
    assert (ipus_of(compiled), ipus_of(compiled, "Gelu")) == ([0, 1], [1])
    assert_same_run(compiled, inference(model))


def test_a_weight_goes_to_its_reader_wherever_the_file_prepares_it():
    net = Net()
    turned = net("Transpose", "turned", net.weight("w"))
    compiled = trainer(net.model(net.layer("l1", net.layer("l0", net.input()), turned)), split=["l1"])
    assert compiled.graph.value("w").ipu == 1


def attributed(*places):
    net = Net()
    x = net.input()
    for index, place in enumerate(places):
        x = net.on(*place).layer(f"l{index}", x)
    return net.model(x)


def test_the_files_attributes_rule_unless_the_options_place_it():
    model = attributed((1,), (0,), (2,))
    assert ipus_of(inference(model)) == ipus_of(inference(model, ipus=3)) == [1, 0, 2]
    assert ipus_of(inference(model, split=["l2"])) == [0, 0, 1]
    assert ipus_of(inference(model, ipus=1)) == [None] * 3
    assert_same_run(trainer(model), trainer(model, ipus=1))


@pytest.mark.parametrize(
    "places", [[(0,), (1,), (2,)], [(0, 2), (1, 5), (0, 9)], [(None, 0), (None, 1), (None, 2)]]
)
def test_a_pipeline_from_attributes(places):
    compiled = trainer(attributed(*places), pipeline=True, accumulation=5)
    assert {node.settings.stage for node in compiled.graph} == set(range(5))
    assert_same_run(compiled, trainer(chain(), accumulation=5))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            attributed((0,), (None,)),
            {},
            "2 of the 4 nodes have the attribute __ipu_number, but not 'l1', 'l1_out'",
        ),
        (attributed((0, 0), (1,)), {"pipeline": True}, "have the attribute __pipeline_stage, but not 'l1'"),
        (attributed((0,), (3,)), {"ipus": 2}, "places nodes on IPU 3, but ipus is 2; give ipus=4"),
        (attributed((0,), (10**9,)), {}, "1000000001 IPUs"),
        (
            attributed((0, 0), (1, 0)),
            {"pipeline": True},
            "stage 0 has MatMul 'l0' on IPU 0 and MatMul 'l1' on IPU 1",
        ),
        (
            attributed((1,), (0,)),
            {"pipeline": True},
            "stage 1 feeds the earlier stage 0: .*'l0_out'.*move that node",
        ),
        (chain(), {"split": ["l2", "l1"]}, "stage 2 would feed the earlier stage 1.* order: 'l1', 'l2'"),
        (chain(), {"split": ["l11"]}, "unknown node to split at 'l11'; did you mean 'l1'"),
        (chain(), {"split": ["l0"]}, "stage 0 would have nothing to compute; move or drop the split at 'l0'"),
        (chain(), {"split": ["l1", "l1"]}, "stage 1 would have nothing to compute"),
        (chain(), {"split": ["l1"], "ipus": 3}, "split makes 2 stages, but ipus is 3"),
        (chain(), {"split": ["l1"], "stage_ipus": [0, 1, 0]}, "2 stages, but stage_ipus has 3 entries"),
        (chain(), {"stage_ipus": [0, 2], "ipus": 2}, "names IPU 2, but ipus is 2"),
        (chain(), {"ipus": 7}, "at most 6 stages, not 7"),
        (chain(), {"pipeline": True}, "at least 2 IPUs"),
        (chain(), {"pipeline": True, "split": ["l1"], "stage_ipus": [1, 1]}, "at least 2 IPUs"),
        (chain(), {"ipus": 0}, "ipus must be a whole number from 1 to 4096, not 0"),
        (chain(), {"split": [3]}, "split must be a list of node names"),
        (chain(), {"stage_ipus": [0, -1]}, "stage_ipus must be a list of IPU numbers"),
        (chain(), {"pipeline": "yes"}, "pipeline must be True or False"),
        (chain(), {"recompute": "norm"}, "did you mean 'norms'"),
        (chain(), {"recompute": True}, "recompute is for training"),
        (chain(), {"accumulation": 2}, "accumulation is for training; give an optimizer, or use iterations"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_refusals(model, options, message):
    with pytest.raises(Error, match=message):
        inference(model, **options)


def test_too_few_samples_and_a_loss_that_is_no_scalar():
    compiled = trainer(chain(), ipus=2, pipeline=True, accumulation=4, replicas=2)
    with pytest.raises(Error, match=r"shape \[4, 2, 2, 4\], not \[3, 2, 2, 4\].*accumulation=4, replicas=2"):
        compiled.run({name: x[:3] for name, x in compiled.sample_inputs().items()})
    with pytest.raises(
        Error, match=r"must be a floating-point scalar, but 'l2_out' is f32\[2,4\]; reduce it"
    ):
        trainer(chain(), loss="l2_out", ipus=2)


def uneven(widths=(64, 512, 512, 64, 64, 64, 64, 256, 64)):
    net = Net(rows=32, width=widths[0])
    x = net.input()
    for index, shape in enumerate(itertools.pairwise(widths)):
        x = net.layer(f"l{index}", x, net.weight(f"w{index}", *shape))
    return net.model(x)


def test_the_automatic_split_is_as_fast_as_any_and_can_be_repeated():
    model, options = uneven(), {"pipeline": True, "iterations": 100}
    options["target"] = ipusim.Target.load("gc200", tiles=16)
    automatic = ipusim.compile(model, ipus=2, **options)
    cycles = {
        i: ipusim.compile(model, split=[f"l{i}"], **options).profile().cycles.total for i in range(1, 8)
    }
    assert automatic.profile().cycles.total <= 1.05 * min(cycles.values()) < 0.95 * cycles[4]
    assert str(ipusim.compile(model, **vars(automatic.placement), **options).graph) == str(automatic.graph)


def test_the_automatic_split_gives_way_to_memory():
    net = Net(rows=256, width=64)
    ids = net("ArgMax", "ids", net.input(), axis=1, keepdims=0)
    x = net("Gather", "lookup", net.weight("table", 2048, 64), ids)
    for index in range(8):
        x = net.layer(f"l{index}", x)
    roomy, tight = (
        ipusim.compile(net.model(x), ipus=2, target=ipusim.Target.load("gc200", tiles=4, tile_bytes=size))
        for size in (10**6, 10**5)
    )
    assert ipus_of(tight).count(0) < ipus_of(roomy).count(0)


def test_the_automatic_split_keeps_a_tied_weight_on_one_ipu():
    model = tied(between=6, rows=16, width=64)
    compiled = trainer(model, ipus=2, pipeline=True, accumulation=5)
    assert compiled.placement.stage_ipus == (0, 1, 0)
    assert_same_run(compiled, trainer(model, accumulation=5), ["buffers"])


def test_no_automatic_split_can_part_a_weight_that_every_layer_reads():
    net = Net()
    x, w = net.input(), net.weight("w")
    for index in range(4):
        x = net("MatMul", f"l{index}", x, w)
    options = {"ipus": 3, "accumulation": 9, "loss": "cost"}
    model = net.model(net("ReduceSum", "cost", x, keepdims=0))
    with pytest.raises(Error, match="no split over 3 IPUs keeps each of the tied weights 'w' on one IPU"):
        trainer(model, pipeline=True, **options)
    assert_same_run(trainer(model, **options), trainer(model, **options | {"ipus": 1}))

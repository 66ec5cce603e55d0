"""Training with tensor_parallel gives the plain run's weights, whatever else is asked for."""

import numpy as np
import pytest

import ipusim
from ipusim import ops
from ipusim.dtypes import INT32
from ipusim.optim import SGD, Adam, Lamb
from tests.support.divisible import CHIP, RandomModel, Sketch, assert_as_plain, collectives, transformer
from tests.support.onnx_models import parse

# A large epsilon and some decay, so that the rounding of a gradient of zero is not taken for a direction.
ADAM, LAMB = Adam(0.01, eps=0.01), Lamb(0.01, eps=0.01, weight_decay=0.1)
OPTIONS = {
    "momentum": {"optimizer": SGD(0.1, momentum=0.9, weight_decay=0.1), "accumulation": 2},
    "clipping": {"optimizer": ADAM, "clip_norm": 0.1},
    "sharded state": {"optimizer": LAMB, "replicas": 2, "shard_state": True, "clip_norm": 0.1},
    "offloaded state": {"optimizer": ADAM, "offload_state": True, "accumulation": 2},
    "offloaded weights": {"optimizer": LAMB, "offload_weights": True},
    "recomputed": {"optimizer": SGD(0.1), "recompute": True, "ipus": 2},
    "serialised": {"optimizer": SGD(0.1), "serialize": {"*": 2}, "accumulation": 2},
    "pipelined": {
        "optimizer": LAMB,
        "ipus": 2,
        "pipeline": True,
        "split": ["linear7", "linear13"],
        "stage_ipus": [0, 1, 0],
        "accumulation": 5,
        "recompute": True,
        "clip_norm": 0.1,
    },
    "half": {"optimizer": SGD(0.1), "precision": "half", "loss_scaling": "auto", "tolerance": 1e-2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_a_transformer_whose_sizes_do_not_divide(name):
    assert_as_plain(transformer(heads=3, layers=1, ratio=0.2), 2, ("buffers",) * 2, **OPTIONS[name])


@pytest.mark.slow
def test_tile_by_tile():
    assert_as_plain(transformer(6, 3, "thirds", layers=1), 2, ("tiles",), optimizer=LAMB, replicas=2)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 6))])
def test_random_models(seed):
    options = {"optimizer": SGD(0.05), "clip_norm": 0.5} if seed % 2 else {"optimizer": ADAM}
    assert_as_plain(RandomModel(seed, steps=7).finished(), 2 + seed % 3, ("buffers",) * 2, **options)


@pytest.mark.parametrize("reduction", ops.Reduction)
@pytest.mark.parametrize("logits", [True, False])
def test_the_logits_of_a_cross_entropy_are_never_whole(reduction, logits):
    net = Sketch()
    x = net.linear(net.input(4, 3), 7)
    nll, labels = ops.Nll(reduction, -100, not logits, logits), net.b.constant([6, -100, 0, 4], INT32)
    loss = net.b(nll, x if logits else net.b(ops.LogSoftmax(1), x), labels)
    assert collectives(assert_as_plain(net.model(loss), 3, ("buffers",), optimizer=SGD(0.5)))[1] == 0


def test_a_whole_weight_takes_a_gradient_that_is_divided():
    net = Sketch()
    rows = net.b(ops.Gather(0), net.weight(3, 4), net.input(2, dtype=INT32))
    model = net.model(net.linear(net.b(ops.Add(), net.linear(net.input(2, 8), 4), rows), 8))
    trainer = assert_as_plain(model, 2, ("buffers",), optimizer=ADAM, accumulation=2)
    assert not trainer.graph.value("w0").sharding


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"accumulation": 2}, {"replicas": 2, "shard_state": True}])
def test_anchors_come_back_whole(options):
    anchors = ["linear3:0", "linear9:0", "Gradient___linear3:0", "Gradient___w3", "w0", "w3"]
    anchors += [] if "shard_state" in options else ["Accl1___w3", "UpdatedVar___w9"]
    assert_as_plain(transformer(3, layers=1), 2, ("buffers",), optimizer=ADAM, anchors=anchors, **options)


def test_a_later_copy_of_a_part_cannot_be_anchored():
    options = {"optimizer": ADAM, "recompute": "all", "anchors": ["linear13:0/1__re"]}
    with pytest.raises(ipusim.Error, match="each shard has only a part of it; anchor 'linear13:0/1'"):
        ipusim.compile(transformer(layers=1), target=CHIP, tensor_parallel=2, **options)


def test_the_optimisers_state_is_divided_as_its_weight_is():
    trainer = ipusim.compile(
        transformer(layers=1), target=CHIP, tensor_parallel=2, optimizer=ADAM, accumulation=2
    )
    kept = [x for x in trainer.graph.values.values() if x.data and x.of and x.shape]
    assert all(x.shape == x.of.shape for x in kept)
    assert all(x.sharding for x in kept if x.type.rank == 2)


def test_a_checkpoint_resumes_on_another_number_of_shards(tmp_path):
    model, options = _control_flow("y = Identity(x)"), _fitting()
    plain, first = (ipusim.compile(model, tensor_parallel=n, **options) for n in (1, 2))
    inputs = plain.sample_inputs()
    for trainer in (plain, plain, first):
        trainer.run(inputs)
    first.save(tmp_path / "saved.onnx")
    resumed = ipusim.compile(tmp_path / "saved.onnx", tensor_parallel=3, **options)
    resumed.run(inputs)
    for name, array in plain.weights().items():
        np.testing.assert_allclose(resumed.weights()[name], array, atol=1e-6)


BLOCK = "p = MatMul(h, up) t = Tanh(p) next = MatMul(t, down)"
REGIONS = {
    "loop": f"""y = Loop(three, , x) <body = step (int64 i, bool go, float[2, 4] h) => (again, next) {{
        again = Identity(go) {BLOCK} }}>""",
    "branch": f"""s = ReduceSum <keepdims = 0> (x) c = Less(s, zero) y = If(c) <
        then_branch = yes () => (next) {{ h = Neg(x) {BLOCK} }},
        else_branch = no () => (same) {{ same = Tanh(x) }}>""",
}


@pytest.mark.parametrize("name", REGIONS)
def test_weights_are_divided_inside_loops_and_branches(name):
    trainer = assert_as_plain(_control_flow(REGIONS[name]), 2, ("buffers", "tiles") * 2, **_fitting())
    assert [trainer.graph.value(name).shape for name in ("up", "down")] == [(4, 3), (3, 4)]
    assert any(node.op.type == "ShardAllReduce" for each in trainer.graph.subgraphs() for node in each)


def _fitting():
    return {"target": CHIP, "loss": ipusim.MeanSquaredError(), "optimizer": ADAM}


def _control_flow(first):
    random = np.random.default_rng(0)
    up, down = (random.normal(size=shape).astype(np.float32) for shape in ((4, 5), (5, 4)))
    text = f"""(float[2, 4] x) => (float[2, 4] z) <int64 three = {{3}}, float zero = {{0}}> {{
        {first} a = MatMul(y, up) b = Relu(a) z = MatMul(b, down) }}"""
    return parse(text, up=up, down=down)


def test_padding_that_decays_to_zero_makes_no_nan_of_a_weight_norm():
    net = Sketch()
    b, hidden, w = net.b, net.norm(net.linear(net.input(2, 4), 4)), net.weight(4, 3)
    unit = b(ops.Div(), w, b(ops.Sqrt(), b(ops.ReduceSum((0,)), b(ops.Square(), w))))
    model = net.model(b(ops.Add(), b(ops.MatMul(), hidden, unit), 1.0))
    assert_as_plain(model, 2, ("buffers",) * 3, 1e-2, optimizer=SGD(0.25, weight_decay=4))

"""The options that save memory change no value, lower the peak, and are paid for in cycles."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ipusim
from ipusim.optim import SGD, Adadelta, Adagrad, Adam, Lamb, RMSprop, Tunable
from tests.compiler.test_placements import draw_case
from tests.support.networks import TINY
from tests.support.training import assert_weights

MODES = ("buffers", "tiles")
SMALL = ipusim.Target.load("gc200", tiles=16)
TIED = {"embed": 4, "project": 4}


def language_model(vocabulary=23, width=7, tokens=5):
    """A table that embeds and projects, with a layer between. Its sizes divide by nothing."""
    random = np.random.default_rng(0)
    shapes = {"table": (vocabulary, width), "w": (width, width), "bias": (width,)}
    weights = [numpy_helper.from_array(random.normal(0, 0.5, x).astype("f4"), n) for n, x in shapes.items()]
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["x"], "embed"),
        helper.make_node("MatMul", ["x", "w"], ["product"], "mix"),
        helper.make_node("Add", ["product", "bias"], ["biased"], "shift"),
        helper.make_node("Tanh", ["biased"], ["hidden"], "squash"),
        helper.make_node("Transpose", ["table"], ["turned"], "turn"),
        helper.make_node("MatMul", ["hidden", "turned"], ["logits"], "project"),
    ]
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, (tokens,))
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, (tokens, vocabulary))
    graph = helper.make_graph(nodes, "tied", [ids], [logits], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def trainer(model=None, **options):
    defaults = {"target": TINY, "loss": ipusim.CrossEntropy("logits"), "optimizer": Adam(0.01, eps=1e-3)}
    return ipusim.compile(model or language_model(), **defaults | options)


def train(executable, modes=MODES, first_seed=0):
    for seed, mode in enumerate(modes, first_seed):
        random = np.random.default_rng(seed)
        feeds = {name: random.integers(23, size=x.shape) for name, x in executable.inputs.items()}
        executable.run(feeds | {"ids": feeds["ids"] - 23 * (feeds["ids"] % 2)}, mode=mode)
    return executable.weights()


PIPELINED = {"pipeline": True, "split": ["mix", "turn"], "stage_ipus": [0, 1, 0], "accumulation": 5}
ALL = {"offload_state": True, "shard_state": True, "serialize": TIED | {"mix": 2}}
COMBINED = SGD(0.1, momentum=0.9, separate_accumulator=False)
CASES = {
    "lamb, clipped": {
        "optimizer": Lamb(0.01, eps=1e-3, weight_decay=0.1),
        "clip_norm": 0.1,
        "accumulation": 2,
    },
    "automatic scaling": {"loss_scaling": "auto", "accumulation": 2, "clip_norm": 0.1},
    "momentum": {"optimizer": SGD(Tunable(0.1), momentum=0.9, weight_decay=0.1)},
    "combined": {"optimizer": COMBINED},
    "separate": {"optimizer": SGD(0.1, momentum=0.9, dampening=0.2), "accumulation": 2},
    "nesterov": {"optimizer": SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.1), "accumulation": 2},
    "rmsprop": {"optimizer": RMSprop(0.01, eps=1e-2, momentum=0.5, centered=True), "replicas": 8},
    "adadelta": {"optimizer": Adadelta(weight_decay=0.1), "iterations": 2, "recompute": True},
    "adagrad": {"optimizer": Adagrad(initial_accumulator_value=0.1), "ipus": 2, "accumulation": 2},
    "pipelined": PIPELINED | {"recompute": True, "replicas": 2, "optimizer": Lamb(0.01, eps=1e-3)},
}


QUICK = ("lamb, clipped", "automatic scaling", "momentum", "pipelined")


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in CASES]
)
def test_training_gives_the_same_weights(case):
    options = {"replicas": 3} | CASES[case]
    expected = train(trainer(**options), ["buffers"] * 2)
    assert_weights(train(trainer(**options, **ALL)), expected)


def test_each_works_alone():
    options = {"replicas": 2, "accumulation": 2, "optimizer": Lamb(0.01, eps=1e-3)}
    expected = train(trainer(**options), ["buffers"] * 2)
    for option, setting in ALL.items():
        assert_weights(train(trainer(**options, **{option: setting})), expected)


def test_half_state_options_change_no_bit():
    options = {"replicas": 2, "accumulation": 2, "precision": "half"}
    moved = trainer(**options, offload_state=True, shard_state=True)
    assert_weights(train(moved, ["buffers"] * 2), train(trainer(**options), ["buffers"] * 2), 0)
    assert_weights(train(trainer(**options, serialize=TIED)), moved.weights(), 3e-3)
    # Tile by tile, a shard holds other elements, which draw other random bits. Nothing else differs.
    options["stochastic_rounding"] = False
    moved = trainer(**options, offload_state=True, shard_state=True)
    assert_weights(train(moved), train(trainer(**options)), 0)


def test_a_skipped_update_leaves_the_state():
    model = trainer(replicas=2, loss_scaling="auto", **ALL)
    train(model, ["buffers"])
    before = model.read("Accl2___w")
    model.write("bias", np.full(7, np.nan))
    train(model)
    assert before.any()
    np.testing.assert_array_equal(model.read("Accl2___w"), before)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_and_placements(seed):
    model, shared, placed = draw_case(np.random.default_rng(seed))
    try:
        plain = ipusim.compile(model, **shared, **placed)
    except ipusim.Error:
        return
    savers = {"serialize": {"*": 2}}
    optimizer = shared.get("optimizer")
    if optimizer and not isinstance(optimizer, SGD):
        savers |= {"offload_state": seed % 3 > 0, "shard_state": shared["replicas"] > 1}
    saving = ipusim.compile(model, **shared, **placed, **savers)
    for mode in MODES:
        inputs = plain.sample_inputs()
        expected, actual = plain.run(inputs), saving.run(inputs, mode=mode)
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-4, err_msg=name)
    if optimizer:
        assert_weights(saving.weights(), plain.weights(), 1e-4)


def test_a_checkpoint_is_the_same_whatever_the_options(tmp_path):
    state = {"offload_state": True, "shard_state": True}
    plain, moved = trainer(replicas=3), trainer(replicas=3, **state)
    for name, model in (("plain", plain), ("moved", moved)):
        train(model, ["buffers"] * 2)
        model.save(tmp_path / f"{name}.onnx")
    saved = [
        {x.name: numpy_helper.to_array(x) for x in onnx.load(tmp_path / f"{name}.onnx").graph.initializer}
        for name in ("plain", "moved")
    ]
    assert saved[1]["Accl1___table"].shape == (23, 7)
    assert_weights(*saved, 1e-7)
    expected = train(plain, ["buffers"] * 2, first_seed=2)
    assert_weights(
        train(trainer(tmp_path / "moved.onnx", replicas=3), ["buffers"] * 2, first_seed=2), expected
    )
    for options in (state, {"offload_state": True}, {"shard_state": True}):
        assert_weights(train(trainer(tmp_path / "plain.onnx", replicas=3, **options), first_seed=2), expected)


@pytest.mark.parametrize("offload", [False, True])
def test_sharded_state_is_written_whole(offload):
    model, contents = (
        trainer(replicas=3, shard_state=True, offload_state=offload),
        np.arange(49).reshape(7, 7),
    )
    model.write("Accl1___w", contents)
    np.testing.assert_array_equal(model.read("Accl1___w"), contents)


def stack(layers=8, width=128, rows=4):
    weights = [numpy_helper.from_array(np.zeros((width, width), "f4"), f"w{n}") for n in range(layers)]
    nodes = [
        helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"], f"layer{n}") for n in range(layers)
    ]
    x, y = (helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, (rows, width)) for n in (0, layers))
    graph = helper.make_graph(nodes, "stack", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


STATE_BYTES = 8 * 128 * 128 * 8  # of the stack, under Adam


def stack_profile(**options):
    return trainer(stack(), loss=ipusim.MeanSquaredError("x8"), **{"target": SMALL} | options).profile()


@pytest.mark.parametrize("options", [{}, {"accumulation": 2, "clip_norm": 1}])
def test_offloading_holds_one_weights_state_at_a_time_and_pays_for_every_byte(options):
    plain, offloaded = stack_profile(**options), stack_profile(**options, offload_state=True)
    assert plain.peak_bytes.max() - offloaded.peak_bytes.max() > 0.8 * STATE_BYTES / SMALL.tiles
    seconds = 2 * STATE_BYTES / SMALL.streaming_ipu_bytes_per_second + 32 * SMALL.streaming_latency_seconds
    assert offloaded.cycles.host - plain.cycles.host == pytest.approx(SMALL.cycles(seconds), rel=0.01)
    assert "streaming memory" in [each.kind for each in offloaded.findings]


def test_the_ipus_of_a_machine_share_its_streaming_memory():
    def transfers(**options):
        profile = stack_profile(offload_state=True, replicas=4, **options)
        steps = [step for step in profile.steps if step.kind.startswith("remote")]
        return sum(step.cycles.host - SMALL.cycles(SMALL.streaming_latency_seconds) for step in steps)

    whole = SMALL.cycles(4 * 2 * STATE_BYTES / SMALL.streaming_bytes_per_second)
    assert transfers() == pytest.approx(whole, rel=0.01)
    assert transfers(shard_state=True) == pytest.approx(whole / 4, rel=0.01)
    enough = ipusim.Target.load(SMALL, streaming_bytes=STATE_BYTES)
    transfers(shard_state=True, target=enough)
    with pytest.raises(ipusim.Error, match=f"needs {4 * STATE_BYTES:,} bytes of streaming memory"):
        transfers(target=enough)


def test_sharding_keeps_a_share_and_costs_the_two_halves_of_an_all_reduce():
    options = {"replicas": 4, "accumulation": 2}
    plain, sharded = (stack_profile(**options, shard_state=x) for x in (False, True))
    assert plain.peak_bytes.max() - sharded.peak_bytes.max() > 0.65 * STATE_BYTES / SMALL.tiles
    sent = [
        sum(p.step_tiles(x).sent_bytes.sum() for x in p.steps if x.reduced_bytes) for p in (plain, sharded)
    ]
    assert (
        sent == [0.75 * STATE_BYTES] * 2
    )  # three quarters of the gradients, which are half the state, twice
    assert {"reduce-scatter", "all-gather"} <= {step.kind for step in sharded.steps if step.cycles.link}


def test_a_joint_norm_takes_one_all_reduce():
    steps = stack_profile(replicas=2, shard_state=True, clip_norm=1).steps
    assert sum(step.kind == "all-reduce" for step in steps) == 1


@pytest.mark.parametrize("placement", [{"accumulation": 2}, PIPELINED])
def test_a_serialised_gradient_never_exists_whole(placement):
    model, options = language_model(8192, 64, 8), placement | {"target": SMALL, "optimizer": SGD(0.1)}
    plain, serial = (trainer(model, **options, serialize=x).profile() for x in ({}, TIED))
    table_bytes = 8192 * 64 * 4 / SMALL.tiles
    assert plain.peak_bytes.max() - serial.peak_bytes.max() > 0.5 * table_bytes
    assert serial.cycles.sync > plain.cycles.sync
    temporaries = [x for x in serial.variables if not x.always_live]
    assert not [x.name for x in temporaries if "8192,64" in x.type or "64,8192" in x.type]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("index", [23, -24])
def test_a_serialised_gather_refuses_a_bad_index(mode, index):
    model = ipusim.compile(language_model(), target=TINY, serialize=TIED)
    with pytest.raises(ipusim.Error, match=str(index)):
        model.run({"ids": [0, 1, 2, 22, index]}, mode=mode)


def test_each_ipu_follows_its_own_proportion():
    def peaks(proportion):
        options = {"target": SMALL, "split": "layer1", "memory_proportion": proportion}
        return ipusim.compile(stack(2, 512, 512), **options).profile().peak_bytes.max(1).tolist()

    low, high = peaks(0.05), peaks(0.9)
    assert low[0] < high[0] and low[1] < high[1]
    assert peaks([0.05, 0.9]) == pytest.approx([low[0], high[1]], rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_proportion": [0.2, 0.6]}, "has 2 values, but ipus is 1"),
        ({"memory_proportion": [0.2, 2]}, "from 0 to 1"),
        ({"memory_proportion": []}, "from 0 to 1"),
        ({"memory_proportion": "0.2"}, "from 0 to 1"),
        ({"offload_state": "yes"}, "True or False"),
        ({"offload_state": True, "optimizer": None}, "is for training"),
        ({"offload_state": True, "optimizer": SGD(0.1)}, "keeps no state"),
        ({"offload_state": True, "target": "c600"}, "c600 has none"),
        ({"offload_state": True, "optimizer": COMBINED, "accumulation": 2}, "also accumulates"),
        ({"offload_state": True, "anchors": "Accl1___w"}, "cannot anchor"),
        ({"shard_state": True}, "replicas=2 or more"),
        ({"shard_state": True, "replicas": 2, "optimizer": SGD(0.1)}, "keeps no state"),
        ({"shard_state": True, "replicas": 2, "anchors": "AdamUpdater___w"}, "cannot anchor"),
        (
            {"shard_state": True, "replicas": 2, "optimizer": COMBINED, "accumulation": 2},
            "also accumulates",
        ),
        ({"serialize": {"squash": 2}}, "matches no matmul or gather"),
        ({"serialize": {"mix": 8}}, "the longest axis has 7"),
        ({"serialize": {"mix": 0}}, "from 1 to 256"),
        ({"serialize": "mix"}, "must be a dict"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ipusim.Error, match=message):
        trainer(**options)

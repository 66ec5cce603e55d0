"""State together with the other options."""

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.optim import SGD
from tests.support.onnx_models import SMALL, parse
from tests.support.state import STATE, assert_follows, compile

W = np.random.default_rng(0).standard_normal((4, 4)).astype(np.float32) / 2
CELL = parse(
    """(float[2, 4] past, float[2, 4] x) => (present, y) {
        [embed] e = MatMul(x, u)
        [recur] r = MatMul(past, w)
        [sum] s = Add(r, e)
        [squash] present = Tanh(s)
        [head] h = MatMul(present, v)
        [gate] y = Mul(h, past)
    }""",
    u=W.T, w=W, v=-W,
)  # fmt: skip


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize(
    "options",
    [
        {"split": ["sum"]},
        {"split": ["squash", "gate"], "stage_ipus": [1, 0, 1]},
        {"split": ["head"], "pipeline": True},
        {"split": ["recur", "head", "gate"], "pipeline": True},
        {"split": ["head", "gate"], "stage_ipus": [0, 1, 0], "pipeline": True},
        {"ipus": 4, "pipeline": True},
        {"io_tiles": 2},
    ],
    ids=str,
)
def test_several_ipus(options, mode):
    assert_follows(compile(CELL, iterations=4, **options), CELL, mode=mode, iterations=4, runs=2)


def test_a_pipeline_cannot_feed_an_earlier_stage():
    with pytest.raises(ipusim.Error, match="read by 'recur' in pipeline stage 0, but 'squash' makes"):
        compile(CELL, iterations=4, split=["squash"], pipeline=True)
    with pytest.raises(ipusim.Error, match="at most 4 stages, not 5, since a pipeline must read and update"):
        compile(CELL, iterations=5, ipus=5, pipeline=True)


def test_fit_finds_a_pipeline():
    found = ipusim.fit(CELL, state=STATE, target=SMALL, ipus=2, iterations=4, pipeline=True)
    assert_follows(ipusim.compile(CELL, **found.options), CELL, iterations=4, runs=1)


def test_a_checkpoint_leaves_it_out(tmp_path):
    training = {"loss": ipusim.MeanSquaredError(), "optimizer": SGD()}
    first = compile(CELL, **training)
    first.run(first.sample_inputs())
    first.save(tmp_path / "saved.onnx")
    assert first.read("past").any() and first.weights().keys() == {"u", "w", "v"}
    assert not compile(tmp_path / "saved.onnx", **training).read("past").any()


def test_a_fixed_input_folds_but_state_does_not():
    compiled, x = compile(CELL, fixed={"x": 1}), np.ones((2, 4), np.float32)
    expected = np.tanh(np.tanh(x @ W.T) @ W + x @ W.T)
    for _ in range(2):
        compiled.run({})
    np.testing.assert_allclose(compiled.read("past"), expected, atol=1e-6)


def test_a_function_may_compute_it():
    model = parse("(float[4] past, float[4] x) => (present, y) { present, y = own.Step(past, x) }")
    model.opset_import.add(domain="own", version=1)
    text = '<domain: "own", opset_import: ["" : 20]> Step (a, b) => (c, d) { c = Add(a, b)  d = Identity(a) }'
    model.functions.append(onnx.parser.parse_function(text))
    assert_follows(compile(model), model)


def test_half_keeps_a_mask_that_state_carries():
    model = parse(
        """(float[2, 4] past, float[2, 4] x, bool[2, 4] hide) => (present, y) {
            s = Add(x, past)  y = Softmax(s)  present = Where(hide, low, past)
        }""",
        low=np.float32(-1e9),
    )
    compiled = compile(model, precision="half")
    inputs = {"x": np.zeros((2, 4), np.float32), "hide": np.eye(2, 4, dtype=bool)}
    compiled.run(inputs)
    np.testing.assert_allclose(compiled.run(inputs)["y"], (1 - np.eye(2, 4)) / 3, atol=1e-3)


def test_half_keeps_a_large_number_that_returns_in_the_next_micro_batch():
    model = parse(
        """(float[4] past, float[4] x) => (present, y) {
            t = Tanh(past)  y = Add(t, x)  present = Mul(x, large)
        }""",
        large=np.float32(1e6),
    )
    compiled, x = compile(model, precision="half"), np.float32([1, -1, 2, 0])
    compiled.run({"x": x})
    assert compiled.run({"x": x})["y"].tolist() == [2, -2, 3, 0]


def test_half_goes_on_counting():
    model = parse(
        "(float past, float[2] x) => (present, y) { present = Add(past, one)  y = Div(x, present) }",
        one=np.float32(1),
    )
    compiled = compile(model, precision="half")
    compiled.write("past", 4096)
    compiled.run(compiled.sample_inputs())
    assert compiled.read("past") == 4097


def test_the_numerics_check_follows_it():
    model = parse("(float[4] past, float[4] x) => (present) { [total] present = Add(past, x) }")
    inputs = {"x": np.full((3, 4), 3e4, np.float32)}
    [overflow] = ipusim.check_numerics(model, inputs, state=STATE, iterations=3, target=SMALL).overflows
    assert (overflow.op, overflow.index[0]) == ("total", 2)

"""A model's buffers that change, in inference and in training."""

import numpy as np
import pytest

import ipusim
from ipusim import ops
from ipusim.dtypes import FLOAT
from ipusim.extend import Model, Type
from ipusim.ir import Builder
from ipusim.optim import SGD
from tests.support.onnx_models import SMALL

RATE = 0.1
START = np.linspace(-1, 1, 4, dtype=np.float32).reshape(1, 4)
W, V = np.random.default_rng(0).standard_normal((2, 4, 4)).astype(np.float32) / 2


def recurrent(**fields):
    """h <- tanh(h w + x), and the loss is the sum of (h v) * the old h."""
    b = Builder()
    x, h = b.input("x", Type(FLOAT, (1, 4))), b.initializer("h", START)
    w, v, count = b.initializer("w", W), b.initializer("v", V), b.initializer("count", np.array(5))
    cell = b.named("cell")
    new = cell(ops.Tanh(), cell(ops.Add(), cell(ops.MatMul(), h, w), x), output="new")
    counted = cell(ops.Add(), count, 1, output="counted")
    y = b.named("gate")(ops.Mul(), b.named("head")(ops.MatMul(), new, v), h)
    cost = b.named("cost")(ops.ReduceSum((0, 1)), y, output="cost")
    declared = {"buffers": ["h", "count"], "state": {"h": "new", "count": "counted"}} | fields
    return Model(b.finish(cost, new, counted), parameters=["w", "v"], **declared)


def by_hand(batches, rate=RATE, is_frozen=False):
    """Of x [updates, micro-batches, 1, 4]. No gradient reaches an earlier micro-batch."""
    h, w, v, costs = START, W, V, []
    for batch in batches:
        dw, dv = 0, 0
        for x in batch:
            new = np.tanh(h @ w + x)
            costs.append((new @ v * h).sum())
            dw, dv = dw + h.T @ (h @ v.T * (1 - new**2)), dv + new.T @ h
            h = h if is_frozen else new
        w, v = w - rate * dw / len(batch), v - rate * dv / len(batch)
    return {"h": h, "w": w, "v": v, "count": 5 + len(costs)}, costs


def train(model=None, **options):
    return ipusim.compile(model or recurrent(), target=SMALL, loss="cost", optimizer=SGD(lr=RATE), **options)


def assert_weights(compiled, expected, tolerance=1e-5):
    weights = compiled.weights()
    assert weights.keys() == expected.keys()
    for name, contents in expected.items():
        np.testing.assert_allclose(weights[name], contents, tolerance, tolerance, err_msg=name)


def test_inference():
    compiled = ipusim.compile(recurrent(), target=SMALL, iterations=3)
    x = compiled.sample_inputs()["x"]
    expected, costs = by_hand([x], rate=0)
    for _ in range(2):
        outputs = compiled.run({"x": x})
        assert list(outputs) == ["cost"]
        np.testing.assert_allclose(outputs["cost"].ravel(), costs, atol=1e-5)
        np.testing.assert_allclose(compiled.read("h"), expected["h"], atol=1e-5)
        assert compiled.read("count") == 8
        compiled.reset_state()


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulation": 3},
        {"accumulation": 2, "recompute": "all"},
        {"recompute": "standard"},
        {"split": ["head"]},
        {"accumulation": 2, "split": ["head", "cost"], "stage_ipus": [1, 0, 1]},
        {"accumulation": 4, "split": ["head"], "pipeline": True},
        {"accumulation": 4, "split": ["head"], "pipeline": True, "recompute": True},
        {"accumulation": 5, "split": ["head", "gate"], "pipeline": True},
        {"accumulation": 3, "ipus": 2, "pipeline": True},
    ],
    ids=str,
)
def test_training(options, mode):
    compiled = train(iterations=2, **options)
    x = compiled.sample_inputs()["x"]
    expected, costs = by_hand(x.reshape(2, -1, 1, 4))
    np.testing.assert_allclose(compiled.run({"x": x}, mode=mode)["loss"].ravel(), costs, atol=1e-5)
    assert_weights(compiled, expected)


def test_half_keeps_the_declared_dtypes():
    compiled = train(iterations=2, precision="half")
    x = compiled.sample_inputs()["x"]
    compiled.run({"x": x})
    assert_weights(compiled, by_hand(x[:, None])[0], 5e-3)
    assert [compiled.weights()[name].dtype for name in ("h", "count")] == [np.float32, np.int64]


def test_a_frozen_buffer_stays():
    compiled = train(iterations=2, frozen=["h"])
    x = compiled.sample_inputs()["x"]
    compiled.run({"x": x})
    assert_weights(compiled, by_hand(x[:, None], is_frozen=True)[0])


def test_a_checkpoint_holds_buffers(tmp_path):
    first = train()
    x = np.random.default_rng(0).standard_normal((2, 1, 1, 4)).astype(np.float32)
    first.run({"x": x[0, 0]})
    first.save(tmp_path / "saved.onnx")
    second = train(recurrent().restored(tmp_path / "saved.onnx"))
    second.run({"x": x[1, 0]})
    assert_weights(second, by_hand(x)[0])


def test_an_anchor_shows_a_buffer_after_its_update():
    compiled = ipusim.compile(recurrent(), target=SMALL, iterations=2, anchors=["count"])
    assert compiled.run(compiled.sample_inputs())["count"].tolist() == [6, 7]


def test_every_tensor_of_a_writable_model_can_be_written():
    compiled = ipusim.compile(recurrent(state={}, writable=True), target=SMALL, anchors={"counted": "none"})
    for name, contents in {"h": -START, "w": V, "count": 9}.items():
        compiled.write(name, contents)
        np.testing.assert_array_equal(compiled.read(name), contents)
    np.testing.assert_allclose(compiled.run({"x": START})["new"], np.tanh(START - START @ V), atol=1e-6)


def test_a_pipeline_passes_on_a_writable_tensor_that_nothing_updates():
    placed = {"split": ["head"], "pipeline": True, "iterations": 2}
    compiled = ipusim.compile(recurrent(state={}, writable=True), target=SMALL, **placed)
    compiled.write("h", -START)
    x = compiled.sample_inputs()["x"]
    expected = (np.tanh(x - START @ W) @ V * -START).sum((1, 2))
    np.testing.assert_allclose(compiled.run({"x": x}, mode="tiles")["cost"].ravel(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"w": "new"}, "buffer for state 'w'"),
        ({"h": "nw"}, "output for the state 'h'"),
        ({"h": "counted"}, r"'h' is f32\[1,4\], so it cannot take 'counted'"),
    ],
)
def test_refusals(state, message):
    with pytest.raises(ipusim.Error, match=message):
        recurrent(state=state)

"""The running statistics of an ONNX file's batch norms are state like any other."""

import numpy as np
import pytest

import ipusim
from ipusim.optim import SGD
from tests.support.onnx_models import SMALL, parse

NORM = "BatchNormalization<training_mode = 1, momentum = {}>({}, scale, bias, mean, variance)"
X = np.float32([[1, 3], [3, 5]])


def trainer(text, dtype=np.float32, stored=("scale", "bias", "mean", "variance"), channels=2, **options):
    model = parse(text, **{name: np.ones(channels, dtype) for name in stored}, five=5)
    training = {"loss": ipusim.MeanSquaredError("y"), "optimizer": SGD(lr=1e-9)}
    return ipusim.compile(model, target=SMALL, **training, **options)


def test_they_are_returned_after_their_update_and_can_be_reset():
    compiled = trainer(f"(float[2, 2] x) => (y, m) {{ y, m, v = {NORM.format(0.5, 'x')} }}", anchors=["mean"])
    for expected in ([1.5, 2.5], [1.75, 3.25]):
        outputs = compiled.run({"x": X, "targets": X})
        assert outputs["m"].tolist() == outputs["mean"].tolist() == compiled.read("mean").tolist() == expected
    compiled.reset_state()
    assert compiled.weights()["mean"].tolist() == [1, 1]


def test_they_may_be_inputs():
    text = f"""(float[2, 2] x, float[2] mean, float[2] variance) => (y, m, v) {{
        y, m, v = {NORM.format(0.5, "x")}
    }}"""
    compiled = trainer(text, stored=("scale", "bias"), state={"mean": "m", "variance": "v"})
    compiled.run({"x": X, "targets": X})
    assert compiled.read("mean").tolist() == [1, 2] and compiled.read("variance").tolist() == [0.5, 0.5]


def test_a_layer_in_two_stages_of_a_pipeline_keeps_the_order_of_the_model():
    text = f"""(float[2, 2] x) => (y) {{
        a, m1, v1 = {NORM.format(0.5, "x")}
        [middle] s = Add(x, x)
        [again] b, m2, v2 = {NORM.format(0.5, "s")}
        y = Add(a, b)
    }}"""
    compiled = trainer(text, split=["middle", "again"], stage_ipus=[0, 1, 0], pipeline=True, accumulation=5)
    inputs, mean = compiled.sample_inputs(), np.ones(2)
    for x in inputs["x"]:
        mean = ((mean + x.mean(0)) / 2 + 2 * x.mean(0)) / 2
    compiled.run(inputs, mode="tiles")
    np.testing.assert_allclose(compiled.read("mean"), mean, atol=1e-6)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_steps_too_small_for_half_add_up(in_a_loop):
    body = f"y, m, v = {NORM.format(0.9999, 'x')}"
    if in_a_loop:
        body = f"""y = Loop(five, , x) <body = trip (int64 i, bool go, float16[2, 64] h) => (go, n) {{
            n, m, v = {NORM.format(0.9999, "x")}
        }}>"""
    steps, iterations = 200, 40 if in_a_loop else 200
    compiled = trainer(
        f"(float16[2, 64] x) => (y) {{ {body} }}", np.float16, channels=64, iterations=iterations
    )
    x = np.full((iterations, 2, 64), 2, np.float16)
    compiled.run({"x": x, "targets": x})
    assert compiled.read("mean").astype(float).mean() == pytest.approx(2 - 0.9999**steps, abs=2e-3)

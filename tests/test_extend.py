"""examples/custom_op.py, which adds to the compiler from outside the package."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

import ipusim
from ipusim.extend import converts, ops
from tests.support.onnx_models import SMALL, parse

X, TARGETS = (np.random.default_rng(0).normal(size=(16, n)).astype(np.float32) for n in (8, 4))


@pytest.fixture
def model(monkeypatch):
    """The registries are put back afterwards, so that other tests see only what is built in."""
    for module, name in [
        ("ir.registry", "_REGISTRY"),
        ("opx.lowering", "_OPXS"),
        ("onnx_io.registry", "CONVERTERS"),
        ("passes.registry", "_REGISTERED"),
    ]:
        owner = sys.modules[f"ipusim.{module}"]
        monkeypatch.setattr(owner, name, getattr(owner, name).copy())
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "custom_op.py"))["model"]()


def loss(weights):
    hidden = X @ weights["w1"]
    product = hidden / np.sqrt((hidden**2).sum(1, keepdims=True) + 1e-6) @ weights["w2"]
    return np.mean((product / np.linalg.norm(product, axis=1, keepdims=True) - TARGETS) ** 2)


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize(("disabled", "count"), [([], 2), (["FuseL2Normalize"], 1)])
def test_it_trains_along_finite_differences(model, disabled, count, mode):
    options = {"loss": ipusim.MeanSquaredError("y"), "optimizer": ipusim.optim.SGD(1), "target": SMALL}
    trainer = ipusim.compile(model, disable_passes=disabled, **options)
    assert str(trainer.graph).count("= L2Normalize(") == count
    start = {x.name: np.float64(numpy_helper.to_array(x)) for x in model.graph.initializer}
    assert trainer.run({"x": X, "targets": TARGETS}, mode=mode)["loss"] == pytest.approx(
        loss(start), rel=1e-5
    )
    for name, trained in trainer.weights().items():
        nudges = 1e-6 * np.eye(trained.size).reshape(-1, *trained.shape)
        slopes = [(loss(start | {name: start[name] + each}) - loss(start)) / 1e-6 for each in nudges]
        np.testing.assert_allclose((start[name] - trained).ravel(), slopes, atol=1e-5)


def test_the_op_is_profiled_under_its_name(model):
    cycles = {each["type"]: each["cycles"] for each in ipusim.compile(model).profile().to_dict()["ops"]}
    assert cycles["L2Normalize"] > 0


def test_a_converter_that_is_defined_again_takes_over(model):
    """As when a notebook's cell is corrected and run again."""
    scaling = parse("(float x) => (y) { y = com.example.Scale(x) }")
    scaling.opset_import.add(domain="com.example", version=1)
    for factor in (2, 3):
        converts("Scale", domain="com.example")(lambda b, x, factor=factor: b(ops.Mul(), x, factor))
        assert ipusim.compile(scaling, target=SMALL).run({"x": 1.0})["y"] == factor

"""A graph built by hand, with its parameters, buffers and loss declared."""

import numpy as np
import pytest

import ipusim
from ipusim.compiler.compile import Compilation
from ipusim.compiler.options import Options
from ipusim.dtypes import FLOAT
from ipusim.extend import Builder, Graph, Model, Type, ops
from tests.support.networks import TINY
from tests.support.onnx_models import load, parse

X = np.float32([[1, 2], [3, -1]])
START = {"w": np.float32([[0.5], [-1]]), "scale": np.float32([2]), "shift": np.float32([0.25])}


def regression(**declared):
    """cost = sum((x @ w * scale + shift)^2), with the square in a subgraph."""
    inner = Builder(Graph("square"))
    square = inner.finish(inner(ops.Square(), inner.input("a", Type(FLOAT, (2, 1)))))
    b = Builder(Graph("regression"))
    w, scale, shift = (b.initializer(name, contents) for name, contents in START.items())
    y = b(ops.Add(), b(ops.Mul(), b(ops.MatMul(), b.input("x", Type(FLOAT, (2, 2))), w), scale), shift)
    cost = b(ops.ReduceSum((0, 1)), b(ops.Call(square), y), output="cost")
    return Model(b.finish(cost), **{"parameters": ["w"], "buffers": ["scale"], "loss": "cost"} | declared)


def train(model, optimizer=None, **options):
    return ipusim.compile(model, target=TINY, optimizer=optimizer or ipusim.optim.SGD(0.01), **options)


def test_just_the_declared_parameters_train():
    trainer = train(regression())
    y = X @ START["w"] * 2 + 0.25
    assert trainer.run({"x": X})["loss"] == pytest.approx((y**2).sum())
    weights = trainer.weights()
    assert weights.keys() == {"w", "scale"} and weights["scale"] == 2
    np.testing.assert_allclose(weights["w"], START["w"] - 0.01 * X.T @ (2 * y * 2), rtol=1e-6)


def test_compiling_leaves_the_model_as_it_was():
    model = regression()
    before = str(model.graph)
    first, _, last = train(model), ipusim.compile(model, precision="half"), train(model)
    ipusim.compile(model)
    assert str(model.graph) == before and str(first.graph) == str(last.graph)
    assert not ipusim.check_numerics(model, {"x": X}, target=TINY).overflows


def test_the_trips_of_one_compilation_do_not_reach_the_next():
    file = parse("""(float[4] x, int64 n) => (float[4] y) <bool on = {1}> {
        y = Loop<body = b (int64 i, bool c, float[4] a) => (bool d, float[4] o) {
            d = Identity(c)
            o = Add(a, a)
        }>(n, on, x) }""")
    model = Model(load(file))
    for trips in ({"*": 30}, {}):
        own, expected = (ipusim.compile(each, target=TINY, trips=trips).profile() for each in (model, file))
        assert own.cycles == expected.cycles


def test_a_checkpoint_resumes_through_its_model(tmp_path):
    model, path = regression(), tmp_path / "checkpoint.onnx"
    first = train(model, ipusim.optim.Adam())
    first.run({"x": X})
    first.save(path)
    resumed = train(model.restored(path), ipusim.optim.Adam())
    for each in (first, resumed):
        each.run({"x": 2 * X})
    np.testing.assert_equal(resumed.weights(), first.weights())
    with pytest.raises(ipusim.Error, match=r"only the tensors of 'regression'.*restored"):
        train(path)


def test_writable_parameters_can_be_set_in_inference_and_a_loss_need_not_come_back():
    compiled = ipusim.compile(regression(writable=True, loss=None), target=TINY)
    compiled.write("w", np.zeros((2, 1)))
    assert compiled.run({"x": X})["cost"] == 2 * 0.25**2
    assert train(regression(returns_loss=False)).run({"x": X}) == {}
    assert list(train(regression(returns_loss=False), anchors=["cost"]).run({"x": X})) == ["cost"]


def test_a_compilation_goes_on_from_where_it_stopped():
    job = Compilation(regression(), Options.of({"target": TINY, "optimizer": ipusim.optim.SGD(0.01)}))
    job.run_passes(last="Autodiff")
    assert "SGD0Combo" in str(job.graph)
    with pytest.raises(ipusim.Error, match="AddLoss"):
        job.run_passes(last="AddLoss")
    assert str(job.lower().graph) == str(train(regression()).graph)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: regression(parameters=["ww"]), "did you mean 'w'"),
        (lambda: regression(parameters="w"), "list of names"),
        (lambda: regression(buffers=["x"]), "buffer 'x'"),
        (lambda: regression(buffers=["w"]), "both as a parameter and as a buffer"),
        (lambda: Model(Builder()), "takes a Graph"),
        (lambda: train(regression(parameters=[])), "nothing to train"),
        (lambda: train(regression(loss=None)), "needs a loss"),
        (lambda: train(regression(), dims={"batch": 2}), "takes no dims"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ipusim.Error, match=message):
        attempt()


def test_a_hugging_face_folder_needs_its_prefix(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ipusim.Error, match="write hf:"):
        ipusim.compile(tmp_path)

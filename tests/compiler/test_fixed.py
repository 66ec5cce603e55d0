"""Inputs that become constants."""

import numpy as np
import pytest

import ipusim
from ipusim.optim import SGD
from tests.support.onnx_models import SMALL, assert_same, parse, run_onnxruntime

X = {"x": np.float32([1, -2, 3])}
BRANCHES = parse("""(bool[1] twice, float[3] x) => (y) {
    y = If(twice) <then_branch = a () => (p) { p = Concat<axis = 0>(x, x) },
                   else_branch = b () => (q) { q = Neg(x) }>
}""")
SCALED = parse(
    """(float[3] x, float[3] gain) => (loss) {
        h = Mul(x, w)  y = Mul(h, gain)  loss = ReduceSum<keepdims = 0>(y)
    }""",
    w=np.ones(3, np.float32),
)


def compile(model, **options):
    return ipusim.compile(model, target=SMALL, **options)


@pytest.mark.parametrize("twice", [True, False, [True], np.False_, 1])
def test_branches_that_differ_in_shape(twice):
    model = compile(BRANCHES, fixed={"twice": twice})
    assert list(model.inputs) == list(model.sample_inputs()) == ["x"]
    assert_same(model.run(X), run_onnxruntime(BRANCHES, X | {"twice": np.full(1, twice, bool)}))


def test_the_refusal_says_which_input_to_fix():
    with pytest.raises(ipusim.Error, match="--fix twice=VALUE"):
        compile(BRANCHES)


def test_values_decide_shapes_and_bind_dimensions():
    model = parse("""(float[n] x, bool[n] keep, int64[?] shape) => (y, z) {
        kept = Compress(x, keep)  y = Reshape(kept, shape)  z = NonZero(keep)
    }""")
    fixed = {"keep": np.array([True, False, True]), "shape": np.array([2, 1])}
    assert_same(compile(model, fixed=fixed).run(X), run_onnxruntime(model, X | fixed))


def test_an_empty_input_keeps_its_shape():
    model = parse("(float[n, 3] past, float[1, 3] x) => (y) { y = Concat<axis = 0>(past, x) }")
    assert compile(model, fixed={"past": np.zeros((0, 3))}).run({"x": [[1, 2, 3]]})["y"].tolist() == [
        [1, 2, 3]
    ]


def test_a_default_gives_way():
    model = parse("(float[3] x, float[3] w) => (y, w) { y = Mul(x, w) }", w=np.ones(3, np.float32))
    assert_same(compile(model, fixed={"w": 2}).run(X), run_onnxruntime(model, X | {"w": np.float32([2] * 3)}))


def test_the_callers_array_may_change():
    model = compile(SCALED, fixed={"gain": (gain := np.float32([1, 2, 3]))})
    gain[:] = 0
    assert model.run(X)["loss"] == 6


def test_it_is_neither_trained_nor_saved(tmp_path):
    options = {"fixed": {"gain": [1, 2, 3]}, "loss": "loss", "optimizer": SGD(lr=0.5)}
    trainer = compile(SCALED, **options)
    trainer.run(X)
    trainer.save(path := tmp_path / "saved.onnx")
    resumed = compile(path, **options)
    resumed.run(X)
    assert_same(resumed.weights(), {"w": 1 - X["x"] * np.float32([1, 2, 3])})
    assert list(compile(path).inputs) == ["x", "gain"]


def test_an_input_of_an_example():
    whole = ipusim.compile("example:mlp", dims={"batch": 2})
    inputs = whole.sample_inputs()
    assert_same(ipusim.compile("example:mlp", dims={"batch": 2}, fixed=inputs).run({}), whole.run(inputs))


def test_every_front_end_takes_it(tmp_path):
    fixed = {"twice": np.array([True])}
    cycles = compile(BRANCHES, fixed=fixed).profile().cycles.total
    ipusim.fit(BRANCHES, target=SMALL, fixed=fixed).save(plan := tmp_path / "plan.toml")
    assert ipusim.compile(BRANCHES, plan=plan).run(X)["y"].shape == (6,)
    assert ipusim.compile(BRANCHES, plan=plan, fixed={"twice": False}).run(X)["y"].shape == (3,)
    rows = ipusim.sweep(BRANCHES, {"fixed": [{"twice": np.False_}, fixed]}, target=SMALL)
    assert rows[0]["cycles"] != rows[1]["cycles"] == cycles
    assert not ipusim.check_numerics(BRANCHES, X, target=SMALL, fixed=fixed).overflows
    assert ipusim.onnx_backend.prepare(BRANCHES, target=SMALL, fixed=fixed).run(X).y.shape == (6,)


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"twise": True}, "did you mean 'twice'"),
        ({"twice": 2}, "'twice' is bool, which cannot hold"),
        ({"twice": "false"}, "'twice' is bool, which cannot hold"),
        ({"twice": None}, "'twice' is bool, which cannot hold"),
        ({"twice": [True, False]}, r"has the shape \[1\], so it cannot be fixed to \[2\] values"),
        ({"x": [[1], [2, 3]]}, "'x' is not an array"),
    ],
)
def test_a_bad_value_is_refused(fixed, message):
    with pytest.raises(ipusim.Error, match=message):
        compile(BRANCHES, fixed=fixed)


def test_it_cannot_be_fed():
    with pytest.raises(ipusim.Error, match="'twice' is fixed"):
        compile(BRANCHES, fixed={"twice": True}).run(X | {"twice": [False]})

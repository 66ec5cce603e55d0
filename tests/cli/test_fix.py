import numpy as np
import pytest

from tests.support.onnx_models import parse

MODEL = parse("""(bool flip, int64[2] shape, float[2, 2] x) => (y) {
    h = If(flip) <then_branch = a () => (p) { p = Concat<axis = 0>(x, x) },
                  else_branch = b () => (q) { q = Neg(x) }>
    y = Reshape(h, shape)
}""")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--fix flip=false --fix shape=1,-1 --fix x=[[1,2],[.5,-inf]]", [[-1, -2, -0.5, np.inf]]),
        ("--fix flip=True --fix 'shape=[1, 8]' --fix x=1e3", [[1000] * 8]),
    ],
)
def test_values_are_read_as_typed(ipusim, flags, expected):
    assert ipusim(f"run model.onnx {flags} -o y.npz", MODEL)[0] == 0
    assert np.load("y.npz")["y"].tolist() == expected


def test_every_command_takes_it(ipusim):
    assert ipusim("fit model.onnx --set tiles=8 --fix flip=0 --fix shape=1,-1 -o plan.toml", MODEL)[0] == 0
    assert "f32[1,4]" in ipusim("ir model.onnx --plan plan.toml")[1]
    assert "f32[1,8]" in ipusim("ir model.onnx --plan plan.toml --fix flip=1")[1]
    assert ipusim("profile model.onnx --plan plan.toml -o report")[0] == 0
    for name in ("fix", "fixed"):
        status, out, _ = ipusim(f"sweep model.onnx --fix shape=1,-1 --vary {name}=flip=true,flip=false")
        assert status == 0 and "flip=false" in out and "failed" not in out


@pytest.mark.parametrize("value", ["", "maybe", "1,,2", "[1", "1 2"])
def test_a_bad_value_is_refused(ipusim, value):
    status, _, error = ipusim(f"run model.onnx --fix 'flip={value}'", MODEL)
    assert status == 2 and "--fix flip takes true, false, a number" in error

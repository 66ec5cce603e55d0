import numpy as np

from tests.support.onnx_models import parse

MODEL = parse("""(float[2] past, float[2] x) => (present, twice, y) {
    present = Add(past, x)  twice = Add(present, x)  y = Neg(present)
}""")
FLAGS = "--set tiles=8 --fix x=1,2"


def test_run(ipusim):
    assert ipusim(f"run model.onnx {FLAGS} --state past=present --iterations 2 -o y.npz", MODEL)[0] == 0
    outputs = np.load("y.npz")
    assert "present" not in outputs and outputs["y"].tolist() == [[-1, -2], [-2, -4]]


def test_plans_and_sweeps_take_it(ipusim):
    assert ipusim(f"fit model.onnx {FLAGS} --state past=present -o plan.toml", MODEL)[0] == 0
    assert "%past: f32[2] = variable" in ipusim("ir model.onnx --plan plan.toml")[1]
    status, out, _ = ipusim(f"sweep model.onnx {FLAGS} --vary state=past=present,past=twice")
    assert status == 0 and "past=twice" in out and "failed" not in out


def test_a_bad_pair_is_refused(ipusim):
    status, _, error = ipusim("profile model.onnx --state past", MODEL)
    assert status == 2 and "--state takes NAME=VALUE" in error

"""The backend compiles for the inputs that it sees."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from ipusim import onnx_backend
from tests.support.onnx_models import SMALL, parse, run_onnxruntime

RESHAPE = parse("(float[n] x, int64[2] shape, int64 k) => (y, z) { y = Reshape(x, shape)  z = Neg(k) }")
LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def test_it_compiles_again_only_for_other_shapes_or_constants(monkeypatch):
    compiled = []

    def counting(*arguments, **options):
        compiled.append(ipusim.compile(*arguments, **options))
        return compiled[-1]

    monkeypatch.setattr(onnx_backend, "compile", counting)
    model = onnx_backend.prepare(RESHAPE, target=SMALL)
    for size, shape, k, count in [
        (6, [2, -1], 1, 1),
        (6, [2, -1], 2, 1),
        (6, [3, 2], 2, 2),
        (4, [2, -1], 3, 3),
    ]:
        y, z = model.run([np.arange(size), shape, k])
        assert (y.tolist(), z, len(compiled)) == (np.arange(size).reshape(shape).tolist(), -k, count)
    assert list(compiled[-1].inputs) == ["x", "k"]


def test_an_input_may_replace_its_initialiser():
    model = onnx_backend.prepare(parse("(float x, float w) => (y) { y = Mul(x, w) }", w=np.float32(2)))
    assert [model.run(x).y for x in ([3.0], {"x": 3.0, "w": 5.0}, [4.0])] == [6, 15, 8]


def test_half_overflows_to_infinity():
    x = np.array([6e4], np.float16)
    assert onnx_backend.run_node(onnx.helper.make_node("Add", ["a", "b"], ["c"]), [x, x])[0] == np.inf


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([[1.0]], "takes 3 inputs"),
        ({"shap": 1}, "did you mean 'shape'"),
        ([[1.0], [1, 1, 1], 1], "is 2"),
        ([[1.0, [2.0]], [1, 2], 1], "'x'"),
    ],
)
def test_bad_inputs_are_refused(inputs, message):
    with pytest.raises(ipusim.Error, match=message):
        onnx_backend.run_model(RESHAPE, inputs)


def test_devices():
    assert [onnx_backend.supports_device(each) for each in ("CPU", "IPU:0", "CUDA")] == [True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(9))
def test_light_network(index, monkeypatch):
    monkeypatch.delenv("IPUSIM_VERIFY")
    path = LIGHT[index]
    model = ipusim.compile(path)
    inputs = model.sample_inputs()
    [actual], [expected] = model.run(inputs).values(), run_onnxruntime(path, inputs).values()
    np.testing.assert_allclose(actual, expected, 1e-3)
    assert model.profile().to_dict()["cycles"]["compute"] > 0


def test_shapes_are_not_an_option():
    with pytest.raises(ipusim.Error, match="from the inputs"):
        onnx_backend.prepare(RESHAPE, shapes={"x": [6]})

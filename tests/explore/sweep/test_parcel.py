"""A model that travels without its weights has the profile of the whole one."""

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.explore.sweep.parcel import Parcel
from ipusim.optim import Adam
from tests.support.onnx_models import parse

SMALL = ipusim.Target.load(tiles=8)
TRAINING = {"loss": ipusim.MeanSquaredError(), "optimizer": Adam()}


def network():
    """With a weight, a mask that must not be trained, and a large table of integers that decides a shape."""
    return parse(
        """(float[80, 4096] x) => (y) {
            t = Transpose(w)  h = MatMul(x, t)  m = Add(h, mask)  p = Softmax(m)  b = Add(p, bias)
            shape = Slice(table, start, end)  y = Reshape(b, shape) }""",
        w=np.ones((80, 4096), np.float32),
        mask=np.triu(np.full((80, 80), -np.inf, np.float32), 1),
        bias=np.zeros(80, np.float32),
        table=np.array([40, 160] * 2000),
        start=[0],
        end=[2],
    )


def figures(model, **options):
    profile = ipusim.compile(model, target=SMALL, **options).profile()
    return profile.cycles, profile.peak_bytes.tolist()


def assert_same_and_small(model, **options):
    parcel = Parcel.of(model)
    assert sum(map(len, parcel.files.values())) < 100_000
    with parcel.opened() as travelled:
        assert figures(travelled, **options) == figures(model, **options)
    return parcel


@pytest.mark.parametrize("options", [{}, TRAINING], ids=["inference", "training"])
@pytest.mark.parametrize("form", ["proto", "file", "external"])
def test_same_profile(tmp_path, form, options):
    path = tmp_path / "model.onnx"
    onnx.save(network(), path, save_as_external_data=form == "external", size_threshold=0)
    assert_same_and_small(network() if form == "proto" else path, **options)


def test_the_callers_proto_keeps_its_weights():
    Parcel.of(proto := network())
    assert proto == network()


def test_weights_that_are_not_there(tmp_path):
    model = parse("(float[2, 64] x) => (y) { y = Add(x, b) }", b=np.ones(64, np.float32))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="gone", size_threshold=0)
    (tmp_path / "gone").unlink()
    assert_same_and_small(tmp_path / "m.onnx")


def test_a_weight_that_a_function_multiplies():
    model = parse("(float[2, 512] x) => (y) { y = my.Linear(x, w) }", w=np.ones((512, 512), np.float32))
    function = '<domain: "my", opset_import: ["" : 20]> Linear(a, b) => (c) { c = MatMul(a, b) }'
    model.functions.append(onnx.parser.parse_function(function))
    model.opset_import.add(domain="my", version=1)
    assert_same_and_small(model, **TRAINING)


def test_the_checkpoint_of_an_example(tmp_path):
    ipusim.compile("example:mlp", target=SMALL, optimizer=Adam()).save(tmp_path / "mlp.onnx")
    assert assert_same_and_small(tmp_path / "mlp.onnx", optimizer=Adam()).dims == ("batch",)

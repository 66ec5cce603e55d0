"""precision="fp8": products take FP8 operands, on a chip that has the arithmetic."""

import numpy as np
import pytest

import ipusim
from ipusim import ops
from ipusim.dtypes import F143, HALF
from tests.support.onnx_models import parse

RANDOM = np.random.default_rng(0)
C600 = ipusim.Target.load("c600", tiles=8)
TWO_LAYERS = "(float[64, 64] x) => (y) { [first] h = MatMul(x, w)  r = Relu(h)  [second] y = MatMul(r, w) }"
W, X = (RANDOM.standard_normal((64, 64)).astype(np.float32) / 8 for _ in range(2))


def operand_dtypes(model):
    return [{x.dtype for x in node.inputs} for node in model.graph if isinstance(node.op, ops.MatMul)]


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize("size", [2.0**-11, 1, 2.0**11])
def test_a_weight_of_any_size_is_scaled_into_range_and_rounded_once(size, mode):
    model = parse("(float[64, 64] x) => (y) { y = MatMul(x, w) }", w=W * np.float32(size))
    y = ipusim.compile(model, target=C600, precision="fp8").run({"x": X}, mode=mode)["y"]
    in_half = (W * size).astype(HALF).astype(np.float32) / size
    x, w = (each.astype(HALF).astype(F143).astype(np.float32) for each in (X, in_half * 4))
    np.testing.assert_allclose(y / size, x @ w / 4, atol=2e-3)


def test_a_convolution():
    w, x = W.reshape(16, 16, 4, 4), X.reshape(1, 16, 16, 16)
    model = parse("(float[1, 16, 16, 16] x) => (y) { y = Conv(x, w) }", w=w)
    narrow, full = (ipusim.compile(model, target=C600, precision=p).run({"x": x})["y"] for p in ("fp8", None))
    assert 0.01 < np.linalg.norm(narrow - full) / np.linalg.norm(full) < 0.06


def test_a_shared_weight_is_stored_once_and_the_products_are_faster():
    narrow, half = (ipusim.compile(parse(TWO_LAYERS, w=W), target=C600, precision=p) for p in ("fp8", "half"))
    assert operand_dtypes(narrow) == [{F143}] * 2
    assert [x.dtype for x in narrow.graph.values.values() if x.data and x.shape] == [F143]
    cycles = [
        sum(op["cycles"] for op in m.profile().to_dict()["ops"] if op["type"] == "MatMul")
        for m in (narrow, half)
    ]
    assert cycles[0] < cycles[1]


def test_a_kept_node_stays_float():
    model = ipusim.compile(parse(TWO_LAYERS, w=W), target=C600, precision="fp8", keep_float="second")
    assert operand_dtypes(model) == [{F143}, {W.dtype}]


@pytest.mark.parametrize("target", ["gc2", "gc200", "bow"])
def test_other_chips_refuse_it(target):
    with pytest.raises(ipusim.Error, match=f"which {target} lacks; use the target c600"):
        ipusim.compile(parse(TWO_LAYERS, w=W), target=target, precision="fp8")

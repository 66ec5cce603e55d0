"""A tensor has a gradient even where the forward passes would have done without it."""

import numpy as np
import pytest

import ipusim
from tests.support.onnx_models import parse


@pytest.mark.parametrize("ipus", [1, 2])
def test_bypassed_and_merged_tensors_have_their_own_gradients(ipus):
    model = parse(
        """(float[2,3] x) => (float loss) {
            y = Mul(x, w)
            there = Transpose(y)
            back = Transpose(there)
            first = Exp(back)
            second = Exp(back)
            twice = Add(second, second)
            total = Add(first, twice)
            loss = ReduceSum<keepdims=0>(total)
        }""",
        w=np.ones((2, 3), np.float32),
    )
    names = [f"Gradient___{name}" for name in ("there", "first", "second")]
    x = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
    results = ipusim.compile(model, loss="loss", optimizer=ipusim.optim.SGD(), anchors=names, ipus=ipus).run(
        {"x": x}
    )
    for name, expected in zip(names, (3 * np.exp(x).T, 1, 2), strict=True):
        np.testing.assert_allclose(results[name], expected, rtol=1e-6)

"""Masks and epsilons keep their meaning in the backward pass too. The right values are worked out by hand."""

import numpy as np
import pytest

import ipusim
from ipusim.optim import SGD
from tests.support.onnx_models import SMALL, parse

pytestmark = pytest.mark.parametrize("precision", ["float", "half"])


def f32(x):
    return np.array(x, np.float32)


def gradient(signature, body, precision, inputs, **stored):
    """Of the sum of y, with respect to w."""
    model = parse(f"({signature}) => (loss) {{ {body}  loss = ReduceSum<keepdims = 0>(y) }}", **stored)
    options = {"loss": "loss", "optimizer": SGD(lr=0.1), "anchors": "Gradient___w", "precision": precision}
    return ipusim.compile(model, target=SMALL, **options).run(inputs)["Gradient___w"]


@pytest.mark.parametrize(("low", "first_row"), [(-np.inf, [0, 0]), (-1e9, [0.25, -0.25])])
def test_exported_attention_with_a_row_that_is_wholly_masked(precision, low, first_row):
    body = """m = Where(visible, zero, low)  s = Add(w, m)  p = Softmax(s)
        empty = IsNaN(p)  q = Where(empty, zero, p)  y = Mul(q, v)"""
    inputs = {"visible": [[False, False], [True, True]], "v": [1, 0]}
    stored = {"w": np.ones((2, 2), np.float32), "zero": f32(0), "low": f32(low)}
    actual = gradient("bool[2, 2] visible, float[2] v", body, precision, inputs, **stored)
    np.testing.assert_allclose(actual, [first_row, [0.25, -0.25]], 2e-3)


@pytest.mark.parametrize("kind", ["int64", "float"])
def test_a_masked_mean_of_nothing(precision, kind):
    body = """m = Cast<to = 1>(flags)  h = Tanh(w)  kept = Mul(h, m)  total = ReduceSum(kept, last)
        n = ReduceSum(m, last)  count = Clip(n, e)  y = Div(total, count)"""
    stored = {"w": np.zeros((2, 2), np.float32), "last": [1], "e": f32(1e-9)}
    actual = gradient(f"{kind}[2, 2] flags", body, precision, {"flags": [[0, 0], [1, 1]]}, **stored)
    np.testing.assert_allclose(actual, [[0, 0], [0.5, 0.5]], 2e-3)


def test_the_logarithm_of_a_saturated_sigmoid(precision):
    w, body = f32([-14, 0]), "p = Sigmoid(w)  g = Add(p, e)  y = Log(g)"
    p = 1 / (1 + np.exp(-w))
    actual = gradient("", body, precision, {}, w=w, e=f32(1e-7))
    np.testing.assert_allclose(actual, p * (1 - p) / (p + 1e-7), 2e-3)

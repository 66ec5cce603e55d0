"""Operators of `aiGraphcore` against NumPy, or against their ONNX equivalents."""

import numpy as np
import pytest

import ipusim.popart as popart
from ipusim.onnx_io.registry import find_converter
from ipusim.popart.graphcore import OPERATORS
from tests.support.popart import floats, ready, step

X = floats(3, 4, 5)
INDICES = np.array([2, 0, 2, 3], np.int32)


def computed(write, *arrays):
    b = popart.Builder()
    inputs = {b.addInputTensor(popart.TensorInfo(each)): each for each in arrays}
    outputs = write(b, list(inputs))
    outputs = [outputs] if isinstance(outputs, str) else outputs
    return list(step(ready(b, outputs), inputs).values())


def test_every_operator_can_be_imported():
    assert all(find_converter(each.domain, each.type, 1) for each in OPERATORS.values())


def scattered(combine, start):
    table = np.full((3, 6, 5), start, np.float32)
    combine.at(table, (slice(None), INDICES), X)
    return np.where(np.isinf(table), 0, table)


@pytest.mark.parametrize(
    ("name", "arrays", "arguments", "expected"),
    [
        ("l1loss", [X], [0.5], [abs(X).mean() / 2]),
        ("scaledadd", [X, X], [0.5, 2], [2.5 * X]),
        ("slice", [X], [[3], [1], [2]], [X[..., 1:3]]),
        ("incrementmod", [X], [3, 2], [np.fmod(X + 3, 2)]),
        ("sort", [X], [1, 1], [-np.sort(-X, 1), np.argsort(-X, 1)]),
        ("reducemedian", [X], [[1], 0], [np.sort(X, 1)[:, 1], np.argsort(X, 1)[:, 1]]),
        ("reducemedian", [X], [[0, 2]], [np.median(X, (0, 2), keepdims=True)]),
        ("bucketize", [INDICES, np.int32([0, 2, 5])], [], [[1, 0, 1, 2]]),
        ("bucketize", [INDICES, np.int32([0, 2, 5])], [1], [[2, 1, 2, 2]]),
        ("groupedgather", [X, INDICES[:3, None]], [1, 3], [X[range(3), INDICES[:3], None]]),
        ("scatterreduce", [X, INDICES], [6, 1], [scattered(np.add, 0)]),
        ("scatterreduce", [X, INDICES], [6, 1, popart.ScatterReduction.Mul], [scattered(np.multiply, 1)]),
        (
            "scatterreduce",
            [X, INDICES],
            [6, 1, popart.ScatterReduction.Max],
            [scattered(np.maximum, -np.inf)],
        ),
    ],
)
def test_values(name, arrays, arguments, expected):
    results = computed(lambda b, ids: getattr(b.aiGraphcore, name)(ids, *arguments), *arrays)
    for result, wanted in zip(results, expected, strict=False):
        assert result.shape == np.shape(wanted)
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-6)


def test_batch_normalization_keeps_an_unbiased_variance():
    ones = np.ones(4, np.float32)
    results = computed(lambda b, ids: b.aiGraphcore.batchnormalization(ids, 5, momentum=0.25), X, *[ones] * 4)
    np.testing.assert_allclose(results[2], 0.25 + 0.75 * X.var((0, 2), ddof=1), rtol=1e-5)


def test_lstm():
    weights, biases, state = floats(4, 5 + 2, 2), floats(4, 2), floats(2, 4, 2)
    h, c = state
    outputs = []
    for x in X:
        gates = np.concatenate([x, h], 1) @ weights + biases[:, None]
        forget, input, _, output = 1 / (1 + np.exp(-gates))
        c = forget * c + input * np.tanh(gates[2])
        outputs.append(h := output * np.tanh(c))
    y, cell = computed(lambda b, ids: b.aiGraphcore.lstm(ids), X, weights, biases, state)
    np.testing.assert_allclose(y, outputs, atol=1e-5)
    np.testing.assert_allclose(cell, c, atol=1e-5)


def test_multiconv_is_its_convolutions():
    def write(b, ids):
        together = b.aiGraphcore.multiconv([ids[:2], ids[2:]], pads=[[1, 0], [1] * 4], strides=[[2], [1, 2]])
        first = b.aiOnnx.conv(ids[:2], group=2, pads=[1, 0], strides=[2])
        return [*together, first, b.aiOnnx.conv(ids[2:], pads=[1] * 4, strides=[1, 2])]

    results = computed(write, X, floats(2, 2, 3), X[None], floats(2, 3, 2, 2), floats(2))
    for together, apart in zip(results[:2], results[2:], strict=True):
        np.testing.assert_array_equal(together, apart)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_round_takes_ties_away_from_zero_and_nearbyint_to_even(dtype):
    x = np.array([0.5, 2.5, -0.5, -1.5, 1.7, np.nextafter(dtype(0.5), dtype(0)), 2047], dtype)
    away, even = computed(lambda b, ids: [b.aiGraphcore.round(ids), b.aiGraphcore.nearbyint(ids)], x)
    assert away.tolist() == [1, 3, -1, -2, 2, 0, 2047]
    assert even.tolist() == [0, 2, 0, -2, 2, 0, 2047]


def test_shaped_dropout_drops_whole_rows_and_their_gradients():
    b = popart.Builder()
    w = b.addInitializedInputTensor(np.ones((2000, 3), np.float32), "w")
    y = b.aiGraphcore.shapeddropout([w], [2000, 1], 0.2)
    loss, gradient = b.aiGraphcore.identityloss([y], popart.ReductionType.Sum), "Gradient___w"
    results = step(ready(b, [y, gradient], loss, popart.ConstSGD(0.1)), {})
    assert np.unique(results[y], axis=0).tolist() == [[0] * 3, [1.25] * 3]
    assert results[y].mean() == pytest.approx(1, abs=0.04)
    assert np.array_equal(results[gradient], results[y])


def test_the_supported_operations():
    listed = {(x.domain, x.type, x.version) for x in popart.getSupportedOperations(False)}
    assert {("ai.onnx", "Add", 7), ("ai.onnx", "Shrink", 9), ("ai.graphcore", "Nll", 1)} <= listed
    assert "StringNormalizer" not in {type for _, type, _ in listed}
    assert "SGD0VarUpdate" in {x.type for x in set(popart.getSupportedOperations(True)) - listed}

"""One step of SGD through each operator moves its operands as finite differences say it should."""

import numpy as np
import pytest
from onnx import numpy_helper

import ipusim
from tests.support.interpreter import interpret
from tests.support.onnx_models import SMALL, load, one_node, parse
from tests.support.operator_cases import CASES

OPERATORS = """
    Attention Col2Im CumProd CumSum DFT DeformConv Det Einsum GRU GatherElements GlobalLpPool GridSample LRN
    LSTM LogCumSumExp LpNormalization LpPool MaxUnpool NegativeLogLikelihoodLoss RNN Resize ReverseSequence
    RoiAlign STFT ScatterElements ScatterND SoftmaxCrossEntropyLoss TensorScatter
"""
LAST_OF_EACH = {each.values[0]: each for each in CASES if each.values[0] in OPERATORS.split()}


@pytest.mark.parametrize(("operator", "operands", "options"), LAST_OF_EACH.values())
def test_gradients(operator, operands, options):
    doubled = [x.astype("f8") if isinstance(x, np.ndarray) and x.dtype == "f4" else x for x in operands]
    model, inputs = one_node(operator, doubled, **options | {"outputs": 1})
    weights = {name: inputs.pop(name) for name, x in list(inputs.items()) if x.dtype == "f8"}
    graph, random = load(model), np.random.default_rng(0)
    targets = random.standard_normal(graph.outputs["y0"].shape)

    def loss(name, change):
        y = interpret(graph, inputs | weights | {name: weights[name] + change})["y0"]
        return np.mean((y - targets) ** 2)

    frozen = [each.name for each in model.graph.initializer]
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    trainer = ipusim.compile(
        model,
        target=SMALL,
        loss=ipusim.MeanSquaredError("y0"),
        optimizer=ipusim.optim.SGD(lr=1),
        frozen=frozen,
    )
    trainer.run(inputs | {"targets": targets}, mode="tiles")
    trained = trainer.weights()
    for name, before in weights.items():
        if operator.endswith("Loss") and name == "x2":  # the weights of the classes stay
            np.testing.assert_array_equal(trained[name], before)
            continue
        step = 1e-6 * random.standard_normal(before.shape)
        expected = (loss(name, step) - loss(name, -step)) / 2
        assert np.vdot(before - trained[name], step) == pytest.approx(expected, 1e-3), name


@pytest.mark.parametrize(
    "matrix",
    [
        [[0, 1], [0, 2]],
        [[0, 1, 2], [0, 3, 4], [0, 5, 7]],
        [[1, 2, 3], [2, 4, 5], [4, 8, 1]],
        [[1, 2, 4], [2, 4, 8], [4, 8, 16]],
        [[0, 0], [0, 0]],
    ],
)
def test_the_gradient_of_a_singular_determinant_is_its_cofactors(matrix):
    x = np.array(matrix, "f4")
    model, _ = one_node("Det", [x])
    model.graph.initializer.append(numpy_helper.from_array(x, "x0"))
    trainer = ipusim.compile(model, target=SMALL, loss="y0", optimizer=ipusim.optim.SGD(lr=1))
    assert trainer.run({})["loss"] == 0
    cofactors = [
        (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(x, i, 0), j, 1)) for i, j in np.ndindex(x.shape)
    ]
    assert (x - trainer.weights()["x0"]).ravel() == pytest.approx(cofactors, abs=1e-4)


def trainer_of(text, **weights):
    model = parse(text, **{name: np.float32(w) for name, w in weights.items()})
    return ipusim.compile(model, target=SMALL, loss="y", optimizer=ipusim.optim.SGD(lr=1))


@pytest.mark.parametrize(
    "norm",
    ["ReduceL2(w, last)", "GlobalLpPool(w)", "LpPool<kernel_shape = [2]>(w)", "GlobalLpPool<p = 3>(w)"],
)
def test_the_norm_of_zeros_has_no_slope(norm):
    """As in PyTorch. A row of padding would otherwise turn every weight into NaN."""
    text = f"() => (y) <int64[1] last = {{2}}> {{ n = {norm}  y = ReduceSum<keepdims = 0>(n) }}"
    trainer = trainer_of(text, w=[[[0, 0], [0, 4]]])
    assert trainer.run({})["loss"] == pytest.approx(4)
    assert trainer.weights()["w"].ravel() == pytest.approx([0, 0, 0, 3], abs=1e-5)


def test_a_row_of_zeros_is_normalised_with_a_finite_slope():
    trainer = trainer_of("() => (y) { n = LpNormalization(w)  y = ReduceSum<keepdims = 0>(n) }", w=[0, 0])
    trainer.run({})
    assert trainer.weights()["w"].tolist() == [-1, -1]


@pytest.mark.parametrize(
    "choice",
    [
        "y = Gather(w, i)",
        """second = Cast<to = 9>(i)
        y = If(second) <then_branch = a () => (p) { p = Gather(w, one) },
                        else_branch = b () => (q) { q = Gather(w, zero) }>""",
    ],
    ids=["index", "branch"],
)
def test_a_choice_follows_the_weights_as_they_train(choice):
    text = f"() => (y) <int64 zero = {{0}}, int64 one = {{1}}> {{ i = ArgMax<keepdims = 0>(w)  {choice} }}"
    trainer = trainer_of(text, w=[3, 2.5])
    assert [trainer.run({})["loss"] for _ in range(3)] == [3, 2.5, 2]

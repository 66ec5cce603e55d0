import numpy as np
import pytest

import ipusim
from ipusim.optim import SGD, Adam, Tunable
from tests.support.onnx_models import SMALL, op_counts, parse

FUSED = "NlllWithSoftmaxGradDirect"


def classifier(shape, w, loss=None, **options):
    """Its logits are x + w."""
    model = parse(f"(float{list(shape)} x) => (y) {{ y = Add(x, w) }}", w=np.asarray(w, np.float32))
    defaults = {"target": SMALL, "loss": loss or ipusim.CrossEntropy(), "optimizer": SGD(lr=1)}
    return ipusim.compile(model, **defaults | options)


def expected(logits, labels):
    """The mean loss of the rows that count, and its gradient summed over the rows."""
    logits, labels = np.float64(logits)[labels != -100], labels[labels != -100]
    logs, hot = logits - np.logaddexp.reduce(logits, -1, keepdims=True), np.eye(logits.shape[-1])[labels]
    return -(logs * hot).sum(-1).mean(), (np.exp(logs) - hot).mean(0)


@pytest.mark.parametrize("precision", ["float", "half"])
@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize(
    ("disabled", "op"), [([], FUSED), ([FUSED], "SoftmaxGradDirect"), (["SoftmaxGradDirect"], "NllGrad")]
)
def test_a_confident_mistake(precision, mode, disabled, op):
    model = classifier((1, 2), [50, 0], precision=precision, disable_passes=disabled)
    assert op in op_counts(model.graph)
    assert model.run({"x": [[0, 0]], "labels": [1]}, mode=mode)["loss"] == 50
    assert model.weights()["w"].tolist() == [49, 1]


def test_a_large_vocabulary_in_half():
    logits, labels = np.random.default_rng(0).normal(0, 2, (4, 32_000)), np.arange(4)
    model = classifier(logits.shape, np.zeros(32_000), precision="half", target="gc200")
    rows = np.logaddexp.reduce(logits, -1) - logits[labels, labels]
    assert model.run({"x": logits, "labels": labels})["loss"] == pytest.approx(rows.mean(), rel=2e-4)


@pytest.mark.parametrize("precision", ["float", "half"])
def test_masked_classes_and_an_ignored_row(precision):
    text = "(float[2, 3] x, bool[3] allowed) => (y) { s = Add(x, w)  y = Where(allowed, s, low) }"
    source = parse(text, w=np.float32([1, 2, 3]), low=np.float32(-np.inf))
    model = ipusim.compile(
        source, target=SMALL, precision=precision, loss=ipusim.CrossEntropy(), optimizer=SGD(1)
    )
    loss = model.run({"x": np.zeros((2, 3)), "allowed": [True, True, False], "labels": [0, -100]})["loss"]
    assert loss == pytest.approx(np.log1p(np.e), rel=1e-3) and model.weights()["w"][2] == 3


def test_classes_on_another_axis():
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(2, 3, 4, 5)), random.integers(3, size=(2, 4, 5))
    model = classifier(logits.shape, np.zeros((3, 1, 1)), ipusim.CrossEntropy(axis=1))
    loss, gradient = expected(np.moveaxis(logits, 1, -1), labels)
    assert model.run({"x": logits, "labels": labels})["loss"] == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(model.weights()["w"].ravel(), -gradient, 1e-4)
    assert FUSED in op_counts(model.graph)
    assert "over 3 classes" in model.profile().setup.training_facts[0]


@pytest.mark.parametrize("axis", [2, -3, 0.5, None])
def test_an_axis_that_is_not_there(axis):
    with pytest.raises(ipusim.Error, match="axis"):
        classifier((1, 2), [0, 0], ipusim.CrossEntropy(axis=axis))


@pytest.mark.parametrize(("accumulation", "replicas"), [(1, 1), (2, 1), (1, 2), (2, 2), (8, 1)])
@pytest.mark.parametrize(
    "options", [{}, {"precision": "half", "loss_scaling": Tunable(2**12)}, {"clip_norm": 100}], ids=str
)
def test_the_mean_is_over_the_labels_of_the_whole_update(accumulation, replicas, options):
    logits = np.random.default_rng(0).normal(size=(2, 8, 3))
    labels = np.array([[0, 1, 2, 0, 1, -100, -100, -100], [-100, 2, 1, -100, 0, 0, -100, 1]])
    loops = {"accumulation": accumulation, "replicas": replicas, "iterations": 2}
    model = classifier((8 // accumulation // replicas, 3), [0, 0, 0], **loops, **options)
    assert list(model.inputs) == list(model.sample_inputs()) == ["x", "labels"]
    batch = {"x": logits, "labels": labels}
    losses = model.run({name: x.reshape(model.inputs[name].shape) for name, x in batch.items()})["loss"]
    w, tolerance = np.zeros(3), 3e-3 if "precision" in options else 1e-6
    for step in range(2):
        loss, gradient = expected(logits[step] + w, labels[step])
        assert losses[step].mean() == pytest.approx(loss, abs=tolerance)
        w -= gradient
    np.testing.assert_allclose(model.weights()["w"], w, atol=tolerance)


def test_an_update_without_labels_changes_nothing():
    model = classifier((1, 2), [1, 2], accumulation=2, optimizer=Adam())
    assert model.run({"x": np.zeros((2, 1, 2)), "labels": [[-100], [-100]]})["loss"].tolist() == [0, 0]
    assert model.weights()["w"].tolist() == [1, 2]

"""Checkpoints that commit 296003e wrote of the tests' MLP after two updates.

`checkpoints_continued.npz` has the weights that it reached from each in three more.
"""

import warnings
from pathlib import Path

import numpy as np
import pytest

import ipusim
from ipusim.optim import SGD, AdamW, Lamb, RMSprop, Tunable
from tests.support.training import assert_weights, batches

HERE = Path(__file__).parent
CASES = {
    "momentum": {"optimizer": SGD(0.1, 0.9, weight_decay=0.1)},
    "dampened": {"optimizer": SGD(Tunable(0.1), Tunable(0.8), 0.3, 0.1), "loss_scaling": 8},
    "nesterov": {"optimizer": SGD(0.1, 0.9, weight_decay=0.1, nesterov=True), "accumulation": 2},
    "replicated": {
        "optimizer": SGD(0.1, 0.9, weight_decay=0.1, overrides={"b1": {"momentum": 0.5, "weight_decay": 0}}),
        "accumulation": 2,
        "replicas": 2,
    },
    "separate": {"optimizer": SGD(0.1, 0.9, 0.3, 0.1, separate_accumulator=True)},
    "half": {"optimizer": SGD(0.1, 0.9, weight_decay=0.1), "precision": "half"},
    "scaled": {"optimizer": AdamW(0.05), "precision": "half", "loss_scaling": "auto"},
    "lamb": {"optimizer": Lamb(0.05, weight_decay=0.1)},
    "rmsprop": {"optimizer": RMSprop(0.01, momentum=0.5, centered=True)},
}


def trainer(model, options):
    return ipusim.compile(
        model, loss=ipusim.CrossEntropy("logits"), target=ipusim.Target.load("gc200", tiles=4), **options
    )


def train(model, data):
    for batch in data:
        model.run({name: x.reshape(model.inputs[name].shape) for name, x in batch.items()})
    return model.weights()


def assert_continues(name, options):
    with warnings.catch_warnings(action="error"):
        resumed = trainer(HERE / f"checkpoint_{name}.onnx", options)
    weights, stored = train(resumed, batches(5)[2:]), np.load(HERE / "checkpoints_continued.npz")
    tolerance = 4e-3 if "precision" in options else 2e-6
    assert_weights(weights, {key: stored[f"{name}/{key}"] for key in ("w1", "b1", "w2")}, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_training_continues_as_it_would_have(name):
    assert_continues(name, CASES[name])


def test_the_velocity_can_go_on_doubling_as_the_accumulator():
    assert_continues("momentum", {"optimizer": SGD(0.1, 0.9, weight_decay=0.1, separate_accumulator=False)})


@pytest.mark.parametrize("precision", ["half", "float"])
def test_the_automatic_loss_scale_goes_on_from_where_it_was(precision):
    resumed = trainer(HERE / "checkpoint_scaled.onnx", CASES["scaled"] | {"precision": precision})
    [scale] = {"lossScaling_FLOAT", "lossScaling_FLOAT16"}.intersection(resumed.graph.values)
    assert resumed.read(scale) == 4

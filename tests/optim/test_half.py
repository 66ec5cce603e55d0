"""In half, small updates, decay and the optimiser's state survive."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ipusim
from ipusim.dtypes import FLOAT, HALF
from ipusim.optim import SGD, Adadelta, Adagrad, Adam, AdamW, Lamb, RMSprop, Tunable
from tests.support.optimizers import adam, adaptive, driven, sgd, stepped
from tests.support.training import assert_weights, batches, mlp_onnx

ONES, ZEROS = np.ones(4096), np.zeros(4096)
SMALL = ipusim.Target.load("gc200", tiles=4)


def mlp(optimizer, model=None, **options):
    options = {"precision": "half", "loss": ipusim.CrossEntropy("logits"), "target": SMALL} | options
    return ipusim.compile(model or mlp_onnx(), optimizer=optimizer, **options)


def train(model, data, mode="buffers"):
    for batch in data:
        model.run(batch, mode=mode)
    return model.weights()


@pytest.mark.parametrize("number", [float, Tunable])
@pytest.mark.parametrize(
    ("momentum", "separate", "expected"), [(0, True, 0.99700), (0.9, True, 0.97129), (0.9, False, 0.97129)]
)
def test_weight_decay(momentum, separate, expected, number):
    optimizer = SGD(number(0.01), momentum, weight_decay=number(0.001), separate_accumulator=separate)
    w = stepped(driven(optimizer, ONES, precision="half"), [ZEROS] * 300)
    assert w.mean() == pytest.approx(expected, abs=2e-4)


TF = {"tf_variant": True, "decoupled_weight_decay": True}
SMALL_STEPS = {
    "SGD": (SGD(1e-4), sgd, {"lr": 1e-4}),
    "momentum": (SGD(1e-6, Tunable(0.9999)), sgd, {"lr": 1e-6, "momentum": 0.9999}),
    "AdamW": (AdamW(2e-5, weight_decay=0.5), adam, {"lr": 2e-5, "weight_decay": 0.5}),
    "Lamb": (Lamb(2e-4), adam, {"lr": 2e-4, "mode": "Lamb"}),
    "RMSprop": (RMSprop(1e-6, momentum=0.9), adaptive, {"lr": 1e-6, "momentum": 0.9}),
    "RMSprop-TF": (
        RMSprop(1e-6, weight_decay=Tunable(1e-4), momentum=0.5, **TF),
        adaptive,
        {"lr": 1e-6, "weight_decay": 1e-4, "momentum": 0.5, "tf": True},
    ),
    "Adagrad": (Adagrad(1e-4), adaptive, {"lr": 1e-4, "mode": "AdaGrad"}),
    "Adadelta": (Adadelta(0.01), adaptive, {"lr": 0.01, "mode": "AdaDelta", "alpha": 0.9}),
}


@pytest.mark.parametrize("name", SMALL_STEPS)
def test_steps_below_the_last_bit_add_up(name):
    (optimizer, step, hypers), expected, state = SMALL_STEPS[name], ONES, {}
    for _ in range(200):
        expected = step(expected, ONES / 2, state, **hypers)
    w = stepped(driven(optimizer, ONES, precision="half"), [ONES / 2] * 200)
    assert 1 - w.mean() == pytest.approx(1 - expected.mean(), rel=0.02)
    nearest = driven(optimizer, ONES, precision="half", stochastic_rounding=False)
    assert (stepped(nearest, [ONES / 2] * 200) == 1).all()


def test_adamw_at_a_fine_tuning_rate_follows_float():
    data = batches(1) * 200
    half, wide, nearest = (
        mlp(AdamW(2e-5), **options)
        for options in ({}, {"precision": "float"}, {"stochastic_rounding": False})
    )
    first = mlp(AdamW(2e-5)).run(data[0])["loss"]
    gains = [first - [model.run(x) for x in data][-1]["loss"] for model in (half, wide, nearest)]
    assert gains[0] == pytest.approx(gains[1], rel=0.2)
    assert gains[2] < 0.2 * gains[1]


@pytest.mark.parametrize(
    "optimizer",
    [SGD(0.1), SGD(0.1, 0.9), SGD(0.1, 0.9, separate_accumulator=False), Adam(0.1, eps=1)],
    ids=["SGD0", "SGD2", "SGD1", "Adam"],
)
@pytest.mark.parametrize("accumulation", [64, 1024])
def test_many_micro_batches_add_up_as_in_float(optimizer, accumulation):
    gradients = [np.linspace(0.3, 1, 16)] * 3
    half, wide = (
        stepped(
            driven(optimizer, np.zeros(16), precision=x, accumulation=accumulation, loss_scaling=512),
            gradients,
        )
        for x in ("half", "float")
    )
    np.testing.assert_allclose(half, wide, rtol=4e-3)


@pytest.mark.parametrize(
    ("in_float", "accumulation", "dtypes"),
    [
        (None, 64, (HALF, FLOAT)),
        (None, 65, (FLOAT, FLOAT)),
        (True, 2, (FLOAT, FLOAT)),
        (False, 65, (HALF, HALF)),
    ],
)
def test_the_dtypes_of_the_accumulator_and_the_velocity(in_float, accumulation, dtypes):
    for kind, velocity in ((SGD, "Accl1___w1"), (RMSprop, "Accl3___w1")):
        model = mlp(kind(momentum=0.9, float_accumulators=in_float), accumulation=accumulation)
        assert (model.read("Accum___w1").dtype, model.read(velocity).dtype) == dtypes


@pytest.mark.parametrize(("rounding", "outputs", "weights"), [(None, 1, 2), (True, 2, 2), (False, 1, 1)])
def test_what_the_seed_changes(rounding, outputs, weights):
    models = [mlp(AdamW(1e-4), seed=seed, stochastic_rounding=rounding) for seed in (1, 1, 2)]
    assert len({model.run(batches(1)[0])["logits"].tobytes() for model in models}) == outputs
    assert len({model.weights()["w1"].tobytes() for model in models}) == weights


def test_a_reseeded_training_resumes_bit_for_bit(tmp_path):
    straight = mlp(AdamW(1e-4))
    straight.reseed(2**63 + 1)
    train(straight, batches(2))
    straight.save(path := tmp_path / "trained.onnx")
    assert_weights(train(mlp(AdamW(1e-4), path), batches(2)), train(straight, batches(2)), tolerance=0)


def test_a_half_model_trained_in_float_resumes_bit_for_bit(tmp_path):
    model = mlp_onnx()
    for x in (*model.graph.input, *model.graph.output):
        x.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for x in model.graph.initializer:
        x.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(x).astype(HALF), x.name))
    straight = mlp(Lamb(), model, precision="float")
    train(straight, batches(2))
    straight.save(path := tmp_path / "trained.onnx")
    resumed = mlp(Lamb(), path, precision="float")
    assert np.array_equal(resumed.read("w1"), straight.read("w1"))

    edited = onnx.load(path)
    edited.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.ones((5, 6), HALF), "w1"))
    assert (mlp(Lamb(), edited, precision="float").read("w1") == 1).all()


def test_both_engines_round_alike():
    gradients = np.random.default_rng(0).normal(size=(3, 4096))
    models = {
        mode: driven(SGD(1e-4, 0.9, weight_decay=0.1), ONES, precision="half")
        for mode in ("buffers", "tiles")
    }
    assert np.array_equal(*(stepped(model, gradients, mode) for mode, model in models.items()))


@pytest.mark.parametrize("options", [{"recompute": "all"}, {"anchors": ["Gradient___hidden"]}, {"ipus": 2}])
def test_the_rest_of_the_program_does_not_shift_the_rounding(options):
    assert_weights(*(train(mlp(AdamW(1e-4), **each), batches(3)) for each in (options, {})), tolerance=0)


@pytest.mark.parametrize(("saved_in", "resumed_in"), [("half", "float"), ("float", "half")])
@pytest.mark.parametrize("name", SMALL_STEPS)
def test_training_resumes_in_the_other_precision(name, saved_in, resumed_in, tmp_path):
    """LAMB suffers most from rounding to nearest: its step is `lr` of the weight, however small that is."""
    optimizer, path, gradients = SMALL_STEPS[name][0], tmp_path / "trained.onnx", [ONES / 2] * 100
    start = np.linspace(0.5, 1, 4096)
    first = driven(optimizer, start, precision=saved_in)
    stepped(first, gradients)
    first.save(path)
    resumed = ipusim.compile(path, loss="loss", optimizer=optimizer, target=SMALL, precision=resumed_in)
    straight = stepped(driven(optimizer, start), gradients * 2)
    assert np.mean(start - stepped(resumed, gradients)) == pytest.approx(np.mean(start - straight), rel=0.02)

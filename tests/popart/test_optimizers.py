import numpy as np
import pytest

import ipusim.popart as popart
from tests.support.popart import floats, linear, ready, step, weight

W, G = floats(3, seed=1), floats(3, seed=2)
L2 = popart.WeightDecayMode.L2Regularization


def after_a_step(optimizer, **fields):
    b, _, loss = linear(W)
    session = ready(b, [], loss, optimizer, **fields)
    step(session, {"x": G})
    return session


@pytest.mark.parametrize(
    ("optimizer", "change"),
    [
        (popart.SGD(), 0.1 * G),
        (popart.ConstSGD(0.2, 0.5, 128), 0.2 * (G + 0.5 * W)),
        (popart.SGD({"defaultMomentum": (0.5, False), "nesterov": (True, True)}), 0.15 * G),
        (popart.SGD({}, [popart.ClipNormSettings(["w"], 0.01)]), 0.001 * G / np.linalg.norm(G)),
        (popart.Adam({"defaultWeightDecay": (0.5, True)}), 0.1 * (np.sign(G) + 0.5 * W)),
        (popart.Adam({"defaultWeightDecay": (9, True)}, weight_decay_mode=L2), 0.1 * np.sign(G + 9 * W)),
        (popart.Adam({}, popart.AdamMode.Lamb), 0.1 * np.linalg.norm(W) * np.sign(G) / 3**0.5),
        (popart.Adaptive(), 0.1 * np.sign(G)),
        (popart.Adaptive(rmsprop_tf_variant=True), 0.01 * G / np.sqrt(0.99 + 0.01 * G * G)),
    ],
)
def test_first_step(optimizer, change):
    np.testing.assert_allclose(W - weight(after_a_step(optimizer), "w"), change, rtol=1e-3)


def specific(rate):
    optimizer = popart.SGD({"lossScaling": (8 * rate, False)})
    optimizer.insertSpecific("w", {"learningRate": (rate, False)})
    return optimizer


def test_specific_values_can_be_updated():
    session = after_a_step(specific(0.5))
    session.updateOptimizerFromHost(specific(2))
    step(session, {"x": G})
    np.testing.assert_allclose(weight(session, "w"), W - 2.5 * G, rtol=1e-5)


@pytest.mark.parametrize(
    ("other", "culprit"),
    [
        (popart.Adam(), "class"),
        (popart.ConstSGD(0.2), "learningRate"),
        (popart.SGD({"defaultLearningRate": (0.1, False)}), "learningRate"),
        (specific(1), "learningRate of w"),
    ],
)
def test_what_is_baked_in_cannot_be_updated(other, culprit):
    with pytest.raises(popart.popart_exception, match=culprit):
        after_a_step(popart.SGD()).updateOptimizerFromHost(other)


@pytest.mark.parametrize("how", ["specific", "clipped"])
def test_a_misspelt_weight_is_refused(how):
    optimizer = popart.SGD({}, [popart.ClipNormSettings(["v"], 1)] if how == "clipped" else [])
    if how == "specific":
        optimizer.insertSpecific("v", {"learningRate": (1, True)})
    with pytest.raises(popart.popart_exception, match="'v'"):
        after_a_step(optimizer)


def test_automatic_loss_scaling_needs_a_weight():
    b = popart.Builder()
    loss = b.aiGraphcore.l1loss([b.addInputTensor("FLOAT16", [2])], 1)
    optimizer, settings = popart.SGD({"lossScaling": (4, False)}), popart.AutomaticLossScalingSettings(True)
    with pytest.raises(popart.popart_exception, match="needs a weight"):
        ready(b, [loss], loss, optimizer, automaticLossScalingSettings=settings)


def test_automatic_loss_scaling_doubles_a_small_scale():
    b, _, loss = linear(W.astype(np.float16))
    name, settings = popart.reservedLossScalingPrefix() + "FLOAT16", popart.AutomaticLossScalingSettings(True)
    optimizer = popart.SGD({"lossScaling": (4, False)})
    session = ready(b, [name], loss, optimizer, batches=3, automaticLossScalingSettings=settings)
    assert step(session, {"x": floats(9)})[name].tolist() == [8, 16, 32]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"defaultLearningRat": (0.1, True)}, "did you mean 'defaultLearningRate'"),
        ({"defaultLearningRate": (0, True)}, "must be positive"),
        ({"defaultMomentum": "high"}, "takes a pair"),
        ({"lossScaling": (0, False)}, "must be positive"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(popart.popart_exception, match=message):
        popart.SGD(values)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("strategy", popart.MeanReductionStrategy)
def test_accumulation_by_a_factor_of_one_has_an_accumulator(strategy, replicas):
    b, _, loss = linear(W)
    session = ready(
        b, ["Accum___w"], loss, popart.ConstSGD(0.5), batches=2, ipus=replicas,
        enableGradientAccumulation=True, enableReplicatedGraphs=True, replicatedGraphCount=replicas,
        accumulationAndReplicationReductionType=popart.ReductionType.Mean,
        meanAccumulationAndReplicationReductionStrategy=strategy,
    )  # fmt: skip
    x = floats(2, replicas, 3, seed=1)
    np.testing.assert_allclose(step(session, {"x": x})["Accum___w"].reshape(x.shape), x, rtol=1e-6)
    np.testing.assert_allclose(weight(session, "w"), W - 0.5 * x.mean(1).sum(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "scale"), [(None, 2), ("AllNonViewChangingGradientTensors", 2), ("ConvAndMatmulGradients", 8)]
)
def test_which_gradients_the_automatic_scale_watches(method, scale):
    """Only the gradient between the two scalings is large."""
    b = popart.Builder()
    small = b.aiGraphcore.scale([b.addInitializedInputTensor(np.ones(3, np.float16), "w")], 1 / 4096)
    loss = b.aiGraphcore.identityloss(
        [b.aiGraphcore.scale([b.aiOnnx.relu([small])], 4096)], popart.ReductionType.Sum
    )
    settings = popart.AutomaticLossScalingSettings(True)
    if method:
        settings.gradientTensorTrackingMethod = getattr(popart.GradientTensorTrackingMethod, method)
    session = ready(
        b, [loss], loss, popart.SGD({"lossScaling": (4, False)}), automaticLossScalingSettings=settings
    )
    step(session, {})
    assert weight(session, "lossScaling_FLOAT16") == scale


def test_sgd_keeps_poparts_state_dampening_and_rounding():
    b, _, loss = linear(np.ones(64, np.float16))
    values = {"defaultLearningRate": 1e-4, "defaultMomentum": 0.5, "defaultDampening": 0.5}
    session = ready(b, [loss], loss, popart.SGD(values))
    step(session, {"x": np.full(64, 4, np.float16)})
    velocity = weight(session, "Accl___w")
    assert (velocity.dtype, set(velocity)) == (np.float16, {1})
    assert set(weight(session, "w")) == {1}


def test_a_pipeline_may_train_without_accumulation():
    b, _, loss = linear(W, ipus=(0, 1))
    manual = popart.VirtualGraphMode.Manual
    session = ready(
        b, [], loss, popart.ConstSGD(1), batches=3, ipus=2, virtualGraphMode=manual, enablePipelining=True
    )
    step(session, {"x": np.ones((3, 3), np.float32)})
    np.testing.assert_allclose(weight(session, "w"), W - 3, rtol=1e-6)

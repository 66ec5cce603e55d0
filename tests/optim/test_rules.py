"""Every rule and mode, under every way of collecting a gradient, against its equations."""

from dataclasses import replace

import numpy as np
import pytest

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF
from ipusim.errors import SimulationWarning
from ipusim.optim import SGD, Tunable
from ipusim.optim.batching import Averaging, Handling
from ipusim.popart.enums import AdamMode, AdaptiveMode
from ipusim.popart.update_rules import AdamRule, AdaptiveRule, SGDRule
from tests.support.optimizers import adam, adaptive, sgd, trained, uniformly
from tests.support.training import assert_weights, batches, nodes_of, train

DATA = batches(3)
DECAYING = {"lr": 0.05, "weight_decay": 0.1}
MOMENTUM = DECAYING | {"momentum": 0.8}
ADAM = DECAYING | {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3}
ADAPTIVE = DECAYING | {"alpha": 0.9, "eps": 1e-3}


def cases():
    """A name, a rule, its hyper-parameters, and the oracle's step."""
    dampened = DECAYING | {"dampening": 0.3}
    yield "SGD0", SGDRule(), dampened, uniformly(sgd, **dampened)
    for name, combined in (("SGD1", True), ("SGD2", False)):
        scaled = {"velocity_scaling": 4}
        yield (
            name,
            SGDRule(separate_accumulator=not combined),
            MOMENTUM | dampened | scaled,
            uniformly(sgd, **MOMENTUM, dampening=0.3),
        )
        yield (
            f"{name}-Nesterov",
            SGDRule(nesterov=True, separate_accumulator=not combined),
            MOMENTUM | scaled,
            uniformly(sgd, **MOMENTUM, nesterov=True),
        )
    for mode in AdamMode:
        for l2, scaled in ((False, False), (True, False), (True, True)):
            step = uniformly(adam, **ADAM, mode=mode.name, l2=l2, cap=1.5)
            rule = AdamRule(mode=mode, decoupled=not l2, scaled_state=scaled)
            yield f"{mode.name}{'-L2' * l2}{'-scaled' * scaled}", rule, ADAM | {"max_weight_norm": 1.5}, step
    for mode in AdaptiveMode:
        for tf in (False, True) if "RMS" in mode.name else (False,):
            for l2, momentum in ((False, 0), (False, 0.7), (True, 0.7)):
                hypers = ADAPTIVE | {"momentum": momentum}
                step = uniformly(adaptive, **hypers, mode=mode.name, l2=l2, tf=tf)
                yield (
                    f"{mode.name}{'-TF' * tf}{'-L2' * l2}-{momentum}",
                    AdaptiveRule(mode=mode, decoupled=not l2, tf_variant=tf),
                    hypers,
                    step,
                )


CASES = {name: case for name, *case in cases()}


def after_three_updates(trainer):
    for batch in DATA:
        trainer.update(batch)
    return trainer.weights()


@pytest.mark.parametrize("tunable", [False, True], ids=["const", "tunable"])
@pytest.mark.parametrize("name", CASES)
def test_equations(name, tunable):
    rule, hypers, step = CASES[name]
    values = {key: Tunable(x) if tunable and x else x for key, x in hypers.items()}
    trainer = train(replace(rule, **values), loss_scaling=Tunable(8) if tunable else 8)
    assert_weights(after_three_updates(trainer), trained(step, DATA))


@pytest.mark.parametrize("averaging", Averaging)
@pytest.mark.parametrize(("accumulation", "replicas"), [(4, 1), (1, 4), (2, 2)])
@pytest.mark.parametrize("name", ["SGD0", "SGD1", "SGD1-Nesterov", "SGD2", "Lamb-L2-scaled", "AdaDelta-0.7"])
def test_four_parts_equal_one_batch(name, accumulation, replicas, averaging):
    rule, hypers, step = CASES[name]
    trainer = train(
        replace(rule, **hypers, handling=Handling(averaging)), accumulation, replicas, loss_scaling=2
    )
    expected = trained(step, DATA, scale=4 if averaging is Averaging.SUM else 1)
    assert_weights(after_three_updates(trainer), expected)
    assert np.array_equal(trainer.read("w1"), trainer.read("w1", replicas - 1))


@pytest.mark.parametrize(
    "name", ["SGD0", "SGD1", "SGD2", "Adam", "Adam-L2-scaled", "AdaMax-L2-scaled", "RMSProp-0.7"]
)
def test_a_new_rate_and_loss_scale_act_at_once(name):
    rule, hypers, _ = CASES[name]
    trainer = train(replace(rule, **hypers | {"lr": Tunable(0.05)}), 2, loss_scaling=Tunable(2))
    trainer.update(DATA[0])
    trainer.set(loss_scaling=32)
    trainer.update(DATA[1])
    steady = train(replace(rule, **hypers))
    for batch in DATA[:2]:
        steady.update(batch)
    assert_weights(trainer.weights(), steady.weights())
    before = trainer.weights()
    trainer.set(lr=0)
    trainer.update(DATA[2])
    assert_weights(trainer.weights(), before, tolerance=0)


@pytest.mark.parametrize(("separate", "first"), [(True, 1), (False, 2)])
def test_a_new_momentum_is_an_update_late_in_sgd1(separate, first):
    trainer = train(SGD(0.1, momentum=Tunable(0.9), separate_accumulator=separate))
    trainer.update(DATA[0])
    trainer.set(momentum=0.2)
    trainer.update(DATA[1])
    trainer.update(DATA[2])
    expected = trained(lambda name, w, g, state, i: sgd(w, g, state, 0.1, 0.2 if i >= first else 0.9), DATA)
    assert_weights(trainer.weights(), expected)


def test_each_weight_may_have_its_own_values_and_variant():
    overrides = {"w*": {"momentum": 0.5}, "w2": {"lr": Tunable(0.3)}, "b1": {"weight_decay": 0}}
    trainer = train(SGD(0.1, weight_decay=0.2, overrides=overrides))
    assert [node.name for node in nodes_of(trainer.graph, ops.SGD0VarUpdate)] == ["b1_var_update"]
    trainer.set(overrides={"w2": {"lr": 0.01}})
    assert trainer.read("scaledLearningRate2___specific___w2") == np.float32(0.01)
    own = {"w1": (0.1, 0.5, 0, 0.2), "w2": (0.01, 0.5, 0, 0.2), "b1": (0.1,)}
    expected = trained(lambda name, w, g, state, i: sgd(w, g, state, *own[name]), DATA)
    assert_weights(after_three_updates(trainer), expected)


def test_a_tunable_momentum_of_zero_still_has_a_velocity():
    assert "Accl1___w1" in train(SGD(0.1, momentum=Tunable(0))).graph.values


def test_sgd1_scalars_and_successive_velocities():
    hypers = {"lr": 0.5, "momentum": 0.75, "dampening": 0.5, "weight_decay": 0.25, "velocity_scaling": 8}
    optimizer = SGDRule(**{name: Tunable(x) for name, x in hypers.items()}, separate_accumulator=False)
    trainer = train(optimizer, 4, 2, HALF, loss_scaling=16)
    scalars = {
        name.removesuffix("___default___FLOAT16"): x for name, x in trainer.hyperparameters.set().items()
    }
    assert {name: (x.dtype, x.item()) for name, x in scalars.items()} == {
        "scaledWeightDecay1": (FLOAT, 0.5 * 0.25 * 8),
        "dampeningScaleFactor1": (FLOAT, 0.5 * 8 / 4 / 16),
        "scaledLearningRate1": (FLOAT, 0.5 / (8 * 2)),
        "scaledMomentum1": (HALF, 0.75 / 2),
    }
    velocities = [name for name in trainer.graph.values if name.startswith("Acc") and name.endswith("w1")]
    assert velocities == [
        "Accl___w1",
        "AcclIntoReduce___w1",
        "AcclIntoUpdate___w1",
        "AcclOutOfAcclUpdate___w1",
    ]


def test_state_has_the_dtypes_asked_for():
    trainer = train(
        AdamRule(**ADAM, handling=Handling(dtypes={"Accl1": None}, accum_type=FLOAT)), 2, dtype=HALF
    )
    dtypes = [trainer.read(f"{prefix}___w1").dtype for prefix in ("Accum", "Accl1", "Accl2", "Step")]
    assert dtypes == [FLOAT, HALF, FLOAT, FLOAT]
    assert_weights(after_three_updates(trainer), trained(uniformly(adam, **ADAM), DATA), tolerance=5e-3)


def test_modes_without_bias_correction_or_a_norm_cap_build_neither():
    trainer = train(AdamRule(**ADAM, max_weight_norm=0, mode=AdamMode.LambNoBias))
    assert not [name for name in trainer.graph.values if name.startswith(("Step___", "LambR"))]
    assert_weights(after_three_updates(trainer), trained(uniformly(adam, **ADAM, mode="AdamNoBias"), DATA))


def test_in_poparts_rule_a_decay_too_small_for_half_vanishes_with_a_warning():
    with pytest.warns(SimulationWarning, match="no effect on half weights"):
        trainer = train(SGDRule(0.01, weight_decay=0.01), dtype=HALF)
    assert {node.op.wdsf0 for node in nodes_of(trainer.graph, ops.SGD0VarUpdate)} == {1}

from dataclasses import replace

import numpy as np
import pytest

from ipusim.dtypes import HALF
from ipusim.ir import Kind, Role
from ipusim.optim import SGD, Adam, RMSprop, Tunable
from ipusim.optim.batching import Averaging, Handling
from ipusim.passes.training.clipping import ClipGroup
from ipusim.passes.training.loss_scaling import AutomaticScaling
from ipusim.popart.update_rules import AdamRule, AdaptiveRule, SGDRule
from tests.support.optimizers import adam, sgd, trained, uniformly
from tests.support.training import (
    assert_weights,
    batches,
    initial_weights,
    mlp_gradients,
    train,
)

DATA = batches(3)
SCALE = "lossScaling_FLOAT16"


def scales(trainer, data, name=SCALE):
    seen = []
    for batch in data:
        trainer.update(batch)
        seen.append(trainer.read(name).item())
    return seen


@pytest.mark.parametrize("loss_scaling", [4, Tunable(4), "auto"], ids=str)
@pytest.mark.parametrize(("accumulation", "replicas"), [(1, 1), (2, 2)])
@pytest.mark.parametrize(("momentum", "limit"), [(0, 0.1), (0.9, 0.1), (0.9, 100)])
def test_clipping_sees_the_true_gradient(momentum, limit, accumulation, replicas, loss_scaling):
    trainer = train(SGD(0.5, momentum), accumulation, replicas, clip_norm=limit, loss_scaling=loss_scaling)
    for batch in DATA:
        trainer.update(batch)
    assert_weights(trainer.weights(), trained(uniformly(sgd, lr=0.5, momentum=momentum), DATA, clip=limit))


@pytest.mark.parametrize("inspection", [{"clip_norm": 0.1}, {"loss_scaling": "auto"}], ids=str)
@pytest.mark.parametrize("averaging", [Averaging.POST, Averaging.RUNNING])
@pytest.mark.parametrize(
    "rule",
    [
        SGDRule(),
        SGDRule(nesterov=True, separate_accumulator=False),
        AdamRule(scaled_state=True),
        AdaptiveRule(),
    ],
    ids=["SGD2", "Nesterov", "scaled Adam", "RMSProp"],
)
def test_an_accumulator_is_cleared_only_after_its_all_reduce(rule, averaging, inspection):
    """The first op of some of these updates does not read the gradient."""
    values = {"lr": 0.05} | ({"momentum": 0.9} if isinstance(rule, SGDRule) else {"eps": 1e-3})
    optimizer, options = (
        replace(rule, **values, handling=Handling(averaging)),
        {"loss_scaling": Tunable(4)} | inspection,
    )
    whole, dealt = train(optimizer, **options), train(optimizer, 2, 2, **options)
    for batch in DATA:
        whole.update(batch)
        dealt.update(batch)
    assert_weights(dealt.weights(), whole.weights())


def test_groups_are_clipped_apart():
    trainer = train(SGD(1, handling=Handling(clip_groups=[ClipGroup(0.01, ["w1"]), ClipGroup(0.02, ["w2"])])))
    trainer.update(DATA[0])
    steps = {name: np.linalg.norm(w - trainer.read(name)) for name, w in initial_weights().items()}
    free = np.linalg.norm(mlp_gradients(initial_weights(), DATA[0])["b1"])
    assert steps == pytest.approx({"w1": 0.01, "w2": 0.02, "b1": free}, rel=1e-4)


@pytest.mark.parametrize("scaled_state", [False, True])
def test_the_optimiser_follows_a_moving_scale_and_a_new_rate_leaves_it_be(scaled_state):
    optimizer = AdamRule(Tunable(0.01), eps=1e-2, scaled_state=scaled_state)
    trainer = train(optimizer, 2, 2, loss_scaling="auto")
    assert scales(trainer, DATA[:2], "lossScaling_FLOAT") == [2, 4]
    trainer.set(lr=0.02)
    assert scales(trainer, DATA[2:], "lossScaling_FLOAT") == [8]
    expected = trained(
        lambda name, w, g, state, i: adam(w, g, state, 0.02 if i == 2 else 0.01, eps=1e-2), DATA
    )
    assert_weights(trainer.weights(), expected)


def test_the_scale_hovers_where_the_largest_gradient_meets_the_edge():
    trainer = train(SGD(Tunable(0)), dtype=HALF, loss_scaling=AutomaticScaling(initial=4, edge=8 / 65504))
    largest = max(abs(g).max() for g in mlp_gradients(initial_weights(), DATA[0]).values())
    assert 0.125 < largest < 0.5
    top = 2 ** np.ceil(np.log2(8 / largest))
    assert sorted(scales(trainer, DATA[:1] * 8)[-2:]) == [top / 2, top]


@pytest.mark.parametrize(("threshold", "after"), [(0.99, 2), (1, 8)])
def test_the_share_covers_all_micro_batches_and_replicas(threshold, after):
    """With an edge of zero every element is large, so the share is exactly 1."""
    settings = AutomaticScaling(initial=4, edge=0, threshold=threshold)
    assert scales(train(SGD(0.1), 2, 2, HALF, loss_scaling=settings), DATA[:2]) == [after, after**2 / 4]


def test_the_period_and_the_ends_of_the_range():
    settings = AutomaticScaling(initial=2**14, threshold=1, period=2)
    assert scales(train(SGD(0.01), dtype=HALF, loss_scaling=settings), DATA * 2)[:4] == [2**14, *[2**15] * 3]
    settings = AutomaticScaling(initial=2**-13, edge=0)
    assert scales(train(SGD(0.01), dtype=HALF, loss_scaling=settings), DATA) == [2**-14] * 3


@pytest.mark.parametrize(
    "optimizer",
    [
        SGD(0.1, weight_decay=0.1),
        SGD(0.1, 0.9),
        Adam(0.01, weight_decay=0.1),
        RMSprop(0.01, momentum=0.5),
        AdamRule(scaled_state=True, handling=Handling(Averaging.RUNNING)),
    ],
    ids=["SGD0", "SGD1", "Adam", "RMSprop", "running"],
)
def test_an_update_with_a_nan_is_skipped_on_every_replica(optimizer):
    trainer = train(optimizer, 2, 2, HALF, loss_scaling=AutomaticScaling(initial=8))
    kept = [
        x.name
        for x in trainer.graph.with_role(Role.VARIABLE)
        if (x.is_trained or x.kind is Kind.STATE) and SCALE not in x.name
    ]
    trainer.update(DATA[0])
    before = {name: trainer.read(name) for name in kept}
    broken = DATA[1] | {"x": DATA[1]["x"].copy()}
    broken["x"][3] = np.nan  # on the second replica
    assert scales(trainer, [broken]) == [8]
    assert_weights({name: trainer.read(name) for name in kept}, before, tolerance=0)
    assert scales(trainer, DATA[2:]) == [16]
    assert 0 < abs(trainer.read("w1") - before["w1"]).max() < 1

import pickle

import numpy as np
import pytest

from ipusim import optim
from ipusim.errors import Error
from ipusim.optim import Tunable
from ipusim.optim.losses import CrossEntropy
from tests.support.training import Trainer, mlp


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(lr=0), "lr must be positive"),
        (lambda: optim.SGD(lr=Tunable(-1)), "lr must be at least 0"),
        (lambda: optim.SGD(lr="fast"), "lr must be a finite number"),
        (lambda: optim.SGD(lr=float("nan")), "lr must be a finite number"),
        (lambda: optim.SGD(momentum=-0.1), "momentum must be at least 0"),
        (lambda: optim.SGD(momentum=0.9, dampening=0.1, nesterov=True), "Nesterov"),
        (lambda: optim.SGD(weightdecay=0.1), "did you mean 'weight_decay'"),
        (lambda: optim.SGD(overrides={"w": {"eps": 1}}), "unknown SGD hyper-parameter 'eps'"),
        (lambda: optim.SGD(overrides={"w": {"lr": -1}}), "lr must be positive"),
        (lambda: optim.SGD(overrides={"w": 0.1}), "given as a dict"),
        (lambda: optim.Adagrad(0.1, 0.5), "Adagrad: too many positional arguments"),
        (lambda: optim.Lars(eta=-1), "eta must be at least 0"),
        (lambda: optim.Adam(eps=0), "eps must be positive"),
        (lambda: optim.Adam(betas=(0.9, 1)), "beta2 must be"),
        (lambda: optim.Adam(betas=0.9), "betas must be a pair"),
        (lambda: optim.Adam(amsgrad=True), "not supported"),
        (lambda: optim.SGD(maximize=True), r"SGD\(maximize=True\) is not supported"),
        (lambda: optim.Adagrad(lr_decay=0.1), "not supported"),
        (lambda: optim.SGD(lr=1e60), "lr must be a finite number"),
        (lambda: optim.SGD(overrides=["w"]), "overrides is a dict by glob"),
        (lambda: optim.SGD(overrides={1: {}}), "overrides is a dict by glob"),
        (lambda: optim.SGD(momentum=0.9, nesterov="no"), "nesterov must be True or False"),
        (lambda: optim.Adam(decoupled_weight_decay=0.01), "must be True or False"),
        (lambda: optim.Adam(fused="yes"), "fused must be True or False"),
        (lambda: optim.Adagrad(initial_accumulator_value="a"), "must be a finite number"),
        (lambda: optim.Adagrad(initial_accumulator_value=Tunable(1)), "not a Tunable"),
        (lambda: CrossEntropy(["logits"]), "takes the name of a tensor"),
        (lambda: optim.by_name("adamm"), "did you mean 'adam'"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(Error, match=message):
        make()


def test_the_defaults_of_a_pytorch_optimiser_can_be_passed_on():
    hints = {"amsgrad": False, "foreach": None, "capturable": False, "differentiable": False, "fused": None}
    assert optim.Adam(np.array(0.5), **hints) == optim.Adam(0.5)
    assert optim.AdamW(**hints | {"fused": True}, decoupled_weight_decay=True) == optim.AdamW()


def test_by_name_and_pickling():
    optimizer = pickle.loads(pickle.dumps(optim.by_name("adadelta", 0.5)))
    assert isinstance(optimizer, optim.Adadelta)
    assert optimizer.lr == 0.5
    assert optim.by_name("adamw").weight_decay == 0.01


def test_only_tunable_values_change_and_a_refused_change_leaves_no_trace():
    settings = Trainer(
        mlp(), loss=CrossEntropy(), optimizer=optim.Adam(Tunable(0.5), (Tunable(0.5), 0.9))
    ).hyperparameters
    first = {"learningRate___default___FLOAT": 0.5, "adamBeta1___default___FLOAT": 0.25}
    assert settings.set(betas=(0.25, 0.9)) == first
    for changes, message in (
        ({"lr": 0.25, "eps": 1e-3}, "eps is baked into the program"),
        ({"lr": 0.25, "loss_scaling": 2}, "loss_scaling is baked into the program"),
        ({"lr": -1}, "at least 0"),
        ({"overrides": 3}, "overrides is a dict by glob"),
        ({"rate": 1}, "unknown Adam hyper-parameter"),
        ({"overrides": {"w1": {"lr": 1}}}, "unknown override"),
    ):
        with pytest.raises(Error, match=message):
            settings.set(**changes)
    assert settings.set() == first

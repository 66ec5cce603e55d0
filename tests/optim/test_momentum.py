"""Momentum behaves as PyTorch's, whatever changes between the steps."""

import numpy as np
import pytest

from ipusim import optim
from ipusim.optim import SGD, Tunable
from tests.support.optimizers import driven, stepped

ONES = np.ones(4)


def test_a_written_weight_leaves_no_decay_behind():
    model = driven(SGD(lr=0.1, momentum=0.9, weight_decay=0.5), ONES)
    model.write("w", 0 * ONES)
    assert not stepped(model, [0] * 5).any()


@pytest.mark.parametrize("number", [float, Tunable])
@pytest.mark.parametrize(("momentum", "expected"), [(0.9, 0.76), (0, 0.8)])
def test_dampening_spares_the_first_step_and_needs_momentum(momentum, expected, number):
    optimizer = SGD(0.1, number(momentum), number(0.5))
    assert stepped(driven(optimizer, ONES), [1, 1]) == pytest.approx(expected)
    assert stepped(driven(optimizer, ONES, iterations=2), [1]) == pytest.approx(expected)


def test_a_skipped_update_is_not_the_first_step():
    model = driven(SGD(0.1, 0.9, 0.5), ONES, loss_scaling="auto")
    assert stepped(model, [np.nan, 1, 1]) == pytest.approx(0.76)


@pytest.mark.parametrize(("momenta", "expected"), [([0.9, 0.1], 0.79), ([0.9, 0, 0.5], 0.65)])
def test_a_new_momentum_acts_at_once(momenta, expected):
    model = driven(SGD(0.1, Tunable(0.9)), ONES)
    for momentum in momenta:
        model.set_hyperparameters(momentum=momentum)
        w = stepped(model, [1])
    assert w == pytest.approx(expected)


SCHEDULE = {
    "lr": [0.1, 0.05, 0.2, 0.1, 0.02, 0.1],
    "weight_decay": [0.1, 0, 0.3, 0.2, 0.1, 0],
    "momentum": [0.9, 0.5, 0, 0.8, 0, 0.3],
    "dampening": [0.5, 0.2, 0.3, 0, 0.6, 0.1],
    "betas": [(0.9, 0.99), (0.5, 0.9), (0, 0.5), (0.8, 0.999), (0.9, 0.9), (0.1, 0.2)],
    "alpha": [0.9, 0.99, 0.5, 0.8, 0.9, 0.7],
    "rho": [0.9, 0.99, 0.5, 0.8, 0.9, 0.7],
    "eps": [1e-3, 1e-2, 1e-6, 1e-3, 0.1, 1e-8],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulation": 3, "replicas": 2, "loss_scaling": Tunable(64), "clip_norm": 0.5},
        {
            "accumulation": 2,
            "replicas": 2,
            "loss_scaling": "auto",
            "shard_state": True,
            "offload_state": True,
        },
    ],
    ids=["plain", "clipped", "sharded"],
)
@pytest.mark.parametrize(
    ("name", "keywords", "changes"),
    [
        ("SGD", {}, {}),
        ("SGD", {}, {"momentum": [0, 0, 0.9, 0.8, 0, 0.5]}),
        ("SGD", {"momentum": 0.9, "nesterov": True}, {"dampening": [0] * 6}),
        ("Adam", {}, {}),
        ("Adam", {"decoupled_weight_decay": True}, {}),
        ("AdamW", {"foreach": True}, {}),
        ("RMSprop", {}, {}),
        ("RMSprop", {"centered": True}, {}),
        ("Adagrad", {"initial_accumulator_value": 0.1}, {}),
        ("Adadelta", {}, {}),
    ],
    ids=str,
)
def test_every_hyperparameter_changes_at_every_step_as_in_pytorch(name, keywords, changes, options):
    import torch

    random = np.random.default_rng(0)
    w = torch.tensor(random.normal(size=7), requires_grad=True)
    theirs = getattr(torch.optim, name)([w], **keywords)
    schedule = {key: values for key, values in (SCHEDULE | changes).items() if key in theirs.defaults}
    tunable = {
        key: tuple(map(Tunable, x[0])) if key == "betas" else Tunable(x[0]) for key, x in schedule.items()
    }
    ours = driven(getattr(optim, name)(**theirs.defaults | tunable), w.detach().numpy(), **options)
    for step in range(6):
        values = {key: each[step] for key, each in schedule.items()}
        theirs.param_groups[0].update(values)
        ours.set_hyperparameters(**values)
        gradients = random.normal(size=ours.inputs["g"].shape)
        w.grad = torch.tensor(gradients.reshape(-1, 7).mean(0))
        torch.nn.utils.clip_grad_norm_(w, options.get("clip_norm", np.inf))
        theirs.step()
        np.testing.assert_allclose(stepped(ours, [gradients]), w.detach(), atol=1e-5, err_msg=f"step {step}")

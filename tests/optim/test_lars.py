"""LARS against the algorithm in its paper, under everything that optimisers share."""

import numpy as np
import pytest

import ipusim
from ipusim.optim import Lars, Tunable
from tests.support.optimizers import driven, stepped, trained
from tests.support.training import assert_weights, batches, mlp_onnx

DATA = batches(4)
HYPERS = {"lr": 2.0, "momentum": 0.9, "weight_decay": 0.05, "eta": 0.02, "eps": 1e-3}
EXCLUDED = {"b*": {"eta": 0, "weight_decay": 0, "lr": 0.1}}
PIPELINED = {"split": ["second"], "pipeline": True, "accumulation": 4}


def lars(w, g, state, lr, momentum, weight_decay, eta, eps):
    w_norm, g_norm = np.linalg.norm(w), np.linalg.norm(g)
    local_rate = eta * w_norm / (g_norm + weight_decay * w_norm + eps) if eta and w_norm and g_norm else 1
    state["v"] = momentum * state.get("v", 0) + lr * local_rate * (g + weight_decay * w)
    return w - state["v"]


def as_mlperf(name, w, g, state, index):
    """A bias is left to plain momentum."""
    return lars(w, g, state, **HYPERS | (EXCLUDED["b*"] if name == "b1" else {}))


def trainer(optimizer, model=None, **options):
    rows = 8 // (options.get("accumulation", 1) * options.get("replicas", 1))
    common = {"loss": ipusim.CrossEntropy("logits"), "target": ipusim.Target.load("gc200", tiles=4)}
    return ipusim.compile(model or mlp_onnx(rows), optimizer=optimizer, **common, **options)


def train(model, data, mode="buffers"):
    for batch in data:
        model.run({name: x.reshape(model.inputs[name].shape) for name, x in batch.items()}, mode=mode)
    return model.weights()


CASES = {
    "plain": {},
    "accumulated": {"accumulation": 4, "loss_scaling": 8},
    "replicated": {"replicas": 2, "accumulation": 2, "loss_scaling": Tunable(8)},
    "sharded": {"replicas": 4, "shard_state": True},
    "offloaded": {"offload_state": True, "accumulation": 2},
    "pipelined": PIPELINED,
    "clipped": {"clip_norm": 0.3},
    "half": {"precision": "half", "loss_scaling": 64},
    "everything": PIPELINED
    | {"replicas": 2, "shard_state": True, "offload_state": True, "loss_scaling": "auto", "clip_norm": 0.3},
}


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize("case", CASES)
def test_it_follows_the_paper(case, mode):
    options = CASES[case]
    weights = train(trainer(Lars(**HYPERS, overrides=EXCLUDED), **options), DATA, mode)
    expected = trained(as_mlperf, DATA, clip=options.get("clip_norm"))
    assert_weights(weights, expected, 4e-3 if case == "half" else 2e-6)


def test_every_hyperparameter_changes_at_every_step():
    random, state = np.random.default_rng(0), {}
    w = random.normal(size=7)
    model = driven(Lars(**{name: Tunable(x) for name, x in HYPERS.items()}), w)
    for zero in (None, *HYPERS):
        values = {name: 0 if name == zero else x * random.uniform(0.5, 1) for name, x in HYPERS.items()}
        model.set_hyperparameters(**values)
        w = lars(w, g := random.normal(size=7), state, **values)
        np.testing.assert_allclose(stepped(model, [g]), w, atol=1e-5, err_msg=f"{zero} is 0")


@pytest.mark.parametrize(("w", "g", "expected"), [(0, 1, -0.5), (1, 0, 0.95)])
def test_a_norm_of_zero_leaves_the_rate_unscaled(w, g, expected):
    model = driven(Lars(0.5, momentum=0, weight_decay=0.1), np.full(4, w))
    assert stepped(model, [g]) == pytest.approx(expected)


def test_only_norms_and_a_velocity_that_are_needed_are_built():
    graph = trainer(Lars(overrides={"b1": {"eta": 0}, "w2": {"momentum": 0}})).graph
    assert (
        sorted(node.name for node in graph if node.type == "SquaredNorm") == ["w1_norm"] * 2 + ["w2_norm"] * 2
    )
    assert sorted(x.name for x in graph.with_kind(ipusim.ir.Kind.STATE)) == ["Accl1___b1", "Accl1___w1"]


@pytest.mark.parametrize("case", ["plain", "half", "everything"])
def test_it_resumes_bit_for_bit(case, tmp_path):
    optimizer, path = Lars(**HYPERS, overrides=EXCLUDED), tmp_path / "trained.onnx"
    straight = trainer(optimizer, **CASES[case])
    train(straight, DATA[:2])
    straight.save(path)
    assert_weights(train(trainer(optimizer, path, **CASES[case]), DATA[2:]), train(straight, DATA[2:]), 0)
    with pytest.warns(ipusim.SimulationWarning, match="for Lars, so SGD starts afresh"):
        trainer(ipusim.optim.SGD(0.1, 0.9), path, **CASES[case])

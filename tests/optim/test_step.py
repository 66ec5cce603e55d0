"""A user's own optimiser. Its `update` means on the device what it means on NumPy's arrays."""

import json
import subprocess
import sys
import tomllib

import numpy as np
import onnx
import pytest

import ipusim
from ipusim import optim
from ipusim.optim import Optimizer, Tunable, hyper
from tests.support.optimizers import driven, stepped
from tests.support.training import assert_weights, batches, mlp_onnx

W = np.linspace(-1, 2, 7)


class Array(np.ndarray):
    def assign(self, x):
        self[...] = x

    def add(self, x, scale=1):
        self += scale * x


class EagerStep:
    """The oracle: the same methods on arrays of float64."""

    def __init__(self, w):
        self.weight, self.states = w.copy().view(Array), {}

    def state(self, name, initial=0.0, scalar=False):
        first = initial(self.weight) if callable(initial) else initial
        return self.states.setdefault(name, np.full(() if scalar else W.shape, first, float).view(Array))

    def keep(self, x):
        return x + 0

    def norm(self, x):
        return np.linalg.norm(x)


def with_update(function):
    class Mine(Optimizer):
        lr: float = hyper(0.25)
        update = function

    return Mine


def old_values(self, step):
    m = step.state("M", 0.5)
    before, halved = m + 0, step.weight / 2
    m *= 0.5
    m += step.gradient
    step.weight -= self.lr * m
    step.weight -= self.lr * (m - before) * np.tanh(halved)


def averaged(self, step):
    slow, count = step.state("Slow", lambda w: 2 * w), step.state("Count", scalar=True)
    count.add(1)
    step.weight.add(np.sign(step.gradient), -self.lr)
    slow.assign(slow + (step.weight - slow) / count)
    step.weight.assign(np.where(count % 2 == 0, slow, step.weight))


def normalised(self, step):
    """A shard's padding would count in both norms."""
    m = step.state("M")
    m += np.cos(step.gradient)
    direction = step.keep(m + 1)
    step.weight -= self.lr * direction / (step.norm(direction) + step.norm(-3 * m))


def random_update(seed):
    def update(self, step):
        random = np.random.default_rng(seed)
        variables = [step.state("A", 0.25), step.state("B"), step.weight]
        terms = [step.gradient, *variables]

        def term():
            a, b = (terms[i] for i in random.integers(len(terms), size=2))
            forms = (lambda: a * np.tanh(b), lambda: self.lr * a - b / 2, lambda: 0 * a + 1 * np.sin(b))
            terms.append(forms[random.integers(3)]())
            return terms[-1]

        for variable in (*variables, *(variables[i] for i in random.integers(3, size=3))):
            terms.append(step.keep(term()) / (1 + step.norm(term())))
            variable.assign(0.5 * variable + term() + 0.1 * step.gradient)

    return update


SHARED = {
    "plain": {},
    "accumulated": {"accumulation": 2, "loss_scaling": "auto", "offload_state": True},
    "sharded": {"replicas": 3, "shard_state": True, "loss_scaling": 4},
    "all": {"replicas": 2, "accumulation": 2, "shard_state": True, "offload_state": True, "clip_norm": 1e3},
}
UPDATES = {each.__name__: each for each in (old_values, averaged, normalised)}
UPDATES |= {f"random{seed}": random_update(seed) for seed in range(6)}


@pytest.mark.parametrize("case", SHARED)
@pytest.mark.parametrize("name", UPDATES)
def test_the_device_computes_what_numpy_does(name, case):
    kind, eager, random = with_update(UPDATES[name]), EagerStep(W), np.random.default_rng(0)
    model = driven(kind(Tunable(0.25) if case in ("accumulated", "sharded") else 0.25), W, **SHARED[case])
    for mode in ("buffers", "tiles", "buffers"):
        gradients = random.normal(size=model.inputs["g"].shape)
        eager.gradient = gradients.reshape(-1, len(W)).mean(0)
        kind().update(eager)
        np.testing.assert_allclose(stepped(model, [gradients], mode), eager.weight, rtol=1e-4, atol=1e-4)
    for state, expected in eager.states.items():
        np.testing.assert_allclose(model.read(f"{state}___w"), expected, rtol=1e-4, atol=1e-4)


def test_its_state_is_saved_under_its_own_names_and_dropped_by_another_optimiser(tmp_path):
    kind, path = with_update(averaged), tmp_path / "trained.onnx"
    straight = driven(kind(), W)
    stepped(straight, [1, -2, 3])
    straight.save(path)

    def stored():
        return sorted(x.name for x in onnx.load(path).graph.initializer)

    assert stored() == ["Count___w", "Optimizer___Mine", "Slow___w", "w"]
    resumed = ipusim.compile(path, loss="loss", optimizer=kind(), target=ipusim.Target.load(tiles=4))
    assert np.array_equal(stepped(resumed, [1, 1]), stepped(straight, [1, 1]))
    with pytest.warns(ipusim.SimulationWarning, match="starts afresh"):
        ipusim.compile(path, loss="loss", optimizer=optim.SGD(), target=ipusim.Target.load(tiles=4)).save(
            path
        )
    assert stored() == ["Optimizer___SGD", "w"]


def test_it_is_traced_once_for_each_set_of_overrides():
    rates = []
    kind = with_update(lambda self, step: rates.append(self.lr) or step.weight.add(step.gradient, -self.lr))
    optimizer = kind(overrides={"b*": {"lr": 0.5}})
    ipusim.compile(
        mlp_onnx(), loss=ipusim.CrossEntropy(), optimizer=optimizer, target=ipusim.Target.load(tiles=4)
    )
    assert sorted(rates) == [0.25, 0.5]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (Optimizer.update, "must define update"),
        (lambda self, step: step.weight - step.gradient, "never changes the weight"),
        (lambda self, step: setattr(step, "weight", step.weight - step.gradient), "never changes the weight"),
        (lambda self, step: step.weight.add(step.state("M")), "reads the state M, but never assigns"),
        (lambda self, step: step.state("N", scalar=True).assign(step.gradient), "one number"),
        (lambda self, step: step.state("my_state"), "cannot be named 'my_state'"),
        (lambda self, step: step.state("Accum"), "cannot be named 'Accum'"),
        (lambda self, step: step.state("M", dtype=np.int32), "float16 or float32"),
        (lambda self, step: step.weight.assign(W), "the tensors of its step"),
        (lambda self, step: step.weight.assign(np.sum(step.gradient)), "np.sum cannot be traced"),
        (lambda self, step: step.gradient > 0 or 1, "cannot branch"),
    ],
)
def test_a_faulty_update_is_refused(update, message):
    with pytest.raises(ipusim.Error, match=f"Mine.update: .*{message}"):
        driven(with_update(update)(), W)


def test_what_may_be_registered():
    with pytest.raises(ipusim.Error, match="has an optimiser named 'adam'"):
        optim.optimizer(type("Adam", (Optimizer,), {}))
    with pytest.raises(ipusim.Error, match="subclass of Optimizer"):
        optim.optimizer(old_values)


@pytest.mark.parametrize("kind", optim.registered().values())
def test_an_optimiser_is_made_again_from_its_name_and_keywords(kind):
    given = {"lr": Tunable(0.5), "float_accumulators": True, "overrides": {"b*": {"weight_decay": 1}}}
    optimizer = kind(**given, foreach=True)
    assert (kind().keywords, optimizer.keywords) == ({}, given)
    assert optim.registered()[optimizer.name](**optimizer.keywords) == optimizer != kind()


SIGNUM = """
import numpy as np
from ipusim.extend import Optimizer, hyper, optimizer

@optimizer
class Signum(Optimizer):
    lr: float = hyper(1e-3)

    def update(self, step):
        mean = step.state("Mean")
        mean.assign(0.9 * mean + 0.1 * step.gradient)
        step.weight -= self.lr * np.sign(mean)
"""


def test_commands_plans_and_sweeps_find_a_loaded_one(tmp_path):
    def command(line):
        words = [sys.executable, "-m", "ipusim", *line.split(), "--load", "signum.py"]
        return subprocess.run(words, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    (tmp_path / "signum.py").write_text(SIGNUM)
    command("fit example:mlp --set tiles=32 --optimizer signum --lr 0.5 --budget 0.01 -o plan.toml")
    assert tomllib.loads((tmp_path / "plan.toml").read_text())["optimizer"] == {"name": "signum", "lr": 0.5}
    cycles = json.loads(command("profile example:mlp --plan plan.toml --json"))["cycles"]["total"]
    command("sweep example:mlp --plan plan.toml --vary optimizer=signum,lars -o table.csv")
    signum, lars = (row.split(",") for row in (tmp_path / "table.csv").read_text().splitlines()[1:])
    assert int(signum[2]) == cycles != int(lars[2])


def renamed(names):
    model = mlp_onnx()
    for x in model.graph.initializer:
        x.name = names.get(x.name, x.name)
    for node in model.graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    return model


def trainer(model, **options):
    options = {"optimizer": optim.Adam(Tunable(0.1)), "loss_scaling": "auto"} | options
    return ipusim.compile(model, loss=ipusim.CrossEntropy(), target=ipusim.Target.load(tiles=4), **options)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["Accl1___x", "Accl3___w1", "lossScaling_h", "Optimizer___Mine", "Step___b"])
def test_a_model_may_use_the_prefixes_of_training(name, frozen, tmp_path):
    names, path = {"b1": name, "hidden": "UpdatedVar___w1", "biased": "Accum___w2"}, tmp_path / "m.onnx"
    plain, odd = trainer(mlp_onnx(), frozen=["b1"] * frozen), trainer(renamed(names), frozen=[name] * frozen)
    first, second = batches(2)
    plain.run(first), odd.run(first), odd.save(path)
    resumed = trainer(path, frozen=[name] * frozen)
    plain.run(second), resumed.run(second)
    assert_weights(resumed.weights(), {names.get(key, key): w for key, w in plain.weights().items()}, 0)


@pytest.mark.parametrize("tensor", ["b1", "hidden"])
def test_a_name_that_a_checkpoint_needs_is_refused_before_any_training(tensor):
    with pytest.raises(ipusim.Error, match="needs the name 'Accl1___w1'"):
        trainer(renamed({tensor: "Accl1___w1"}), frozen=["*1___w1"] * (tensor == "b1"), precision="half")

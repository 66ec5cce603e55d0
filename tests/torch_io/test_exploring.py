"""A module in fit, sweep and check_numerics, and its costs beside those of its ONNX export."""

import random
import threading

import pytest
import torch
from torch import nn

import ipusim
from ipusim.compiler.sources import open_model
from tests.torch_io.eager import SMALL_CHIP, Function

X = {"input": torch.ones(4, 16)}


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))


@pytest.fixture
def module():
    """It counts its captures."""
    module, calls = mlp(), []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    yield module
    assert len(calls) == 1


def test_fit(module):
    plan = ipusim.fit(module, inputs=X, target=SMALL_CHIP, ipus=2, iterations=4)
    assert plan.fits and plan.trials > 1
    assert ipusim.compile(mlp(), inputs=X, plan=plan).profile().cycles == plan.profile.cycles


def test_sweep(module):
    rows = ipusim.sweep(module, {"precision": ["float", "half"]}, inputs=X, target=SMALL_CHIP)
    half = ipusim.compile(mlp(), inputs=X, target=SMALL_CHIP, precision="half").profile()
    assert rows[0]["cycles"] != rows[1]["cycles"] == half.cycles.total


def test_a_sweep_resumes_only_for_the_same_module(tmp_path, monkeypatch):
    monkeypatch.setattr("ipusim.explore.sweep.run.save_plot", lambda *arguments: None)
    counts = []
    options = {"output": tmp_path / "a.csv", "progress": lambda done, _: counts.append(done)}
    for _ in range(2):
        ipusim.sweep(mlp(), {"tiles": [8]}, inputs=X, **options)
    assert counts == [0, 1, 1]
    with pytest.raises(ipusim.Error, match="differs in: model"):
        ipusim.sweep(mlp(), {"tiles": [8]}, inputs=(torch.ones(2, 16),), **options)


def test_the_shapes_cannot_vary(module):
    model = open_model(module, X)
    for attempt in (
        lambda: ipusim.fit(model, allow="batch"),
        lambda: ipusim.sweep(model, {"batch": [1, 2]}),
        lambda: ipusim.sweep(model, {"tiles": [8]}, dims={"batch": 2}),
    ):
        with pytest.raises(ipusim.Error, match=r"shapes (of Sequential )?are fixed"):
            attempt()


def test_the_numerics_are_checked_on_the_example():
    module = Function(lambda _, x: x.exp())
    assert not ipusim.check_numerics(module, (torch.ones(4),), target=SMALL_CHIP).overflows
    [overflow] = ipusim.check_numerics(
        module, (torch.ones(4) * 12,), target=SMALL_CHIP, iterations=2
    ).overflows
    assert (overflow.op, overflow.count) == ("exp", 8)


def test_only_the_capturing_threads_draws_are_refused():
    """A Dask worker's event loop draws all the time."""

    def beside_a_draw(_, x):
        (other := threading.Thread(target=random.random)).start()
        other.join()
        return x + 1

    assert ipusim.compile(Function(beside_a_draw), (X["input"],), target=SMALL_CHIP).profile().fits
    with pytest.raises(ipusim.Error, match="draws from `random`"):
        ipusim.compile(Function(lambda _, x: x * random.randint(1, 9)), (X["input"],))


def convolutional():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(512, 4)), torch.ones(2, 3, 16, 16)


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 64}
    body = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))
    module = Function(lambda self, ids: self.body(ids, attention_mask=ids > 0).logits, body=body)
    return module, torch.ones(2, 16, dtype=torch.int64)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make", [lambda: (mlp(), X["input"]), convolutional, bert], ids=["mlp", "cnn", "bert"]
)
def test_a_module_costs_what_its_export_does(make):
    module, x = make()
    for weight in module.eval().parameters():  # the exporter merges weights that are equal
        nn.init.normal_(weight)
    training = {"optimizer": ipusim.optim.Adam(), "loss": ipusim.CrossEntropy()}
    models = open_model(module, (x,)), torch.onnx.export(module, (x,), optimize=False, verbose=False)
    for options in ({}, {"precision": "half", **training}):
        ours, theirs = (ipusim.compile(each, target=SMALL_CHIP, **options).profile() for each in models)
        assert ours.cycles.total == pytest.approx(theirs.cycles.total, rel=0.03)
        assert ours.peak_bytes.max() == pytest.approx(theirs.peak_bytes.max(), rel=0.03)

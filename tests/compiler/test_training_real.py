"""Whole models train, whether or not they would fit."""

import numpy as np
import pytest

import ipusim
from tests.support.published import EXPORTS, tokens
from tests.support.training import assert_weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the model would not fit")]


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    """Checking graphs of this size after every pass would take longer than training them."""
    monkeypatch.delenv("IPUSIM_VERIFY")


# bert-large is bert-base's code with other sizes, and test_many_ipus.py profiles its training.
@pytest.mark.parametrize(
    ("name", "precision"),
    [("mlp", "float"), ("mlp", "half"), ("bert-base", "half"), ("gpt2", "half"), ("resnet50", "float")],
)
def test_the_examples_profile_and_learn(name, precision):
    dims = {} if name in ("mlp", "resnet50") else {"sequence": 16}
    rate = {"resnet50": 1e-4, "gpt2": 2e-2}.get(name, 2e-3)  # enough for GPT-2 to leave half's ceiling
    options = {"dims": dims, "precision": precision, "loss_scaling": 128}
    trainer = ipusim.compile(f"example:{name}", optimizer=ipusim.optim.SGD(rate), **options)
    costly = {each["type"] for each in trainer.profile().to_dict()["ops"] if each["cycles"]}
    assert "SGD0VarUpdate" in costly
    batch = trainer.sample_inputs()
    losses = [trainer.run(batch)["loss"] for _ in range(2)]
    assert 0 < losses[-1] < losses[0]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_bert_base_export_follows_pytorch_on_4_ipus(tmp_path):
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(EXPORTS["BERT-base"][0], add_pooling_layer=False).eval()
    path, inputs = tmp_path / "bert.onnx", tokens()
    tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
    torch.onnx.export(model, (), path, kwargs=tensors, output_names=["y"], optimize=False, verbose=False)
    options = {"loss": ipusim.MeanSquaredError("y"), "optimizer": ipusim.optim.SGD(0.01)}
    trainer = ipusim.compile(path, **options, ipus=4, recompute=True)
    assert trainer.profile().fits
    targets = np.random.default_rng(0).standard_normal((1, 128, 768), np.float32)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(**tensors)[0], torch.from_numpy(targets)).backward()
        optimizer.step()
        losses.append(trainer.run(inputs | {"targets": targets})["loss"])
    assert losses[2] < losses[1] < losses[0]
    assert_weights(trainer.weights(), {name: w.numpy() for name, w in model.state_dict().items()})

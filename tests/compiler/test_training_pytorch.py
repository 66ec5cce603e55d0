"""Three steps beside PyTorch, on models exported by the recipe in docs/guides/training.md."""

import re
from pathlib import Path

import numpy as np
import pytest

import ipusim
from tests.support.training import assert_weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Converting a tensor"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Exporting a model while it is in training"),
]
SMALL = ipusim.Target.load("gc200", tiles=16)
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["TorchScript", "dynamo"])


def export_by_the_recipe(model, example, path, dynamo):
    manual = (Path(__file__).parents[2] / "docs/guides/training.md").read_text()
    exec(re.search(r"```python\n(import torch\s+def export.*?)```", manual, re.DOTALL)[1], recipe := {})
    recipe["export"](model, example, str(path), dynamo)


def compare(model, make_batch, name, keywords, path, tolerance, clip_norm=None, dynamo=False):
    import torch

    data = [make_batch() for _ in range(3)]
    export_by_the_recipe(model, data[0][0], path, dynamo)
    start = {key: x.clone() for key, x in model.state_dict().items()}
    model.load_state_dict({key: torch.tensor(ours) for key, ours in initial(path).items()}, strict=False)
    optimizer, losses = getattr(torch.optim, name)(model.parameters(), **keywords), []
    for x, labels in data:
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(x).flatten(0, -2), labels.flatten()))
        losses[-1].backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
    expected = {key: x.numpy() for key, x in model.state_dict().items() if x.is_floating_point()}
    assert all(not np.array_equal(expected[key], start[key]) for key in expected)
    for mode in ("buffers", "tiles"):
        ours = getattr(ipusim.optim, name)(**keywords)
        trainer = ipusim.compile(
            path, target=SMALL, loss=ipusim.CrossEntropy("logits"), optimizer=ours, clip_norm=clip_norm
        )
        seen = [trainer.run({"x": x.numpy(), "labels": y.numpy()}, mode=mode)["loss"] for x, y in data]
        np.testing.assert_allclose(seen, [loss.item() for loss in losses], rtol=10 * tolerance)
        assert_weights(trainer.weights(), expected, tolerance)


def initial(path):
    """Tracing in training mode moves the running statistics, so PyTorch restarts from those in the file."""
    import onnx

    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("SGD", {"lr": 0.1, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}),
        ("AdamW", {"lr": 0.01}),
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.9, "centered": True, "weight_decay": 0.1}),
        ("Adagrad", {}),
        ("Adagrad", {"initial_accumulator_value": 0.1, "weight_decay": 0.1}),
        ("Adadelta", {"weight_decay": 0.1}),
    ],
    ids=str,
)
def test_mlp(name, keywords, tmp_path):
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 4))
    compare(
        model, lambda: (torch.randn(8, 10), torch.randint(4, (8,))), name, keywords, tmp_path / "m.onnx", 1e-5
    )


@EXPORTERS
def test_cnn(dynamo, tmp_path):
    import torch
    from torch import nn

    torch.manual_seed(0)
    norm = nn.Identity() if dynamo else nn.BatchNorm2d(8)  # dynamo exports it as for inference
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), norm, nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, 2, 1, groups=2), nn.GroupNorm(2, 8), nn.SiLU()),
        *(nn.ConvTranspose2d(8, 4, 2, 2), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
        *(nn.Flatten(), nn.Linear(36, 5)),
    )
    batch = lambda: (torch.randn(4, 3, 12, 12), torch.randint(5, (4,)))  # noqa: E731
    compare(model, batch, "SGD", {"lr": 0.1}, tmp_path / "m.onnx", 1e-4, dynamo=dynamo)


@EXPORTERS
def test_transformer_with_a_tied_embedding_and_ignored_labels(dynamo, tmp_path):
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(30, 16)
            self.positions = nn.Parameter(torch.randn(6, 16))
            self.layers = nn.ModuleList(
                nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True) for _ in range(2)
            )
            self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(6), persistent=False)

        def forward(self, ids):
            x = self.embedding(ids) + self.positions
            for layer in self.layers:
                x = layer(x, self.mask)
            return x @ self.embedding.weight.T / 4

    def batch():
        labels = torch.randint(30, (2, 6))
        return torch.randint(30, (2, 6)), labels.masked_fill(labels < 10, -100)

    torch.manual_seed(0)
    compare(Model(), batch, "SGD", {"lr": 0.1}, tmp_path / "m.onnx", 1e-4, clip_norm=0.5, dynamo=dynamo)

"""Control flow as PyTorch's exporters write it. A step of training gives the weights that PyTorch gives."""

import numpy as np
import pytest

import ipusim
from tests.support.onnx_models import SMALL

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def modules():
    import torch
    from torch import nn

    class Scripted(nn.Module):
        """A cell over time that branches on its state, and is then halved until it is small."""

        def __init__(self):
            super().__init__()
            self.cell, self.other = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            h = torch.zeros_like(x[0])
            for time in range(x.size(0)):
                h = torch.tanh(self.cell(h) + x[time]) if bool(h.sum() > 0) else self.other(x[time]) + h
            while bool(h.abs().max() > 0.3):
                h = h * torch.sigmoid(self.cell(h))
            return h

    class Cond(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.other = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            h = self.one(x[0])
            return torch.cond(h.sum() > 0, lambda h: self.other(h).tanh(), lambda h: h * h, (h,))

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LSTM(4, 2, bidirectional=True), nn.GRU(4, 4)

        def forward(self, x):
            return self.second(self.first(x)[0])[0][-1]

    return {"scripted": Scripted, "cond": Cond, "recurrent": Recurrent}


@pytest.mark.parametrize("name", ["scripted", "cond", "recurrent"])
def test_two_steps_of_training(tmp_path, name):
    import torch

    torch.manual_seed(0)
    module, x, path = modules()[name](), torch.randn(5, 3, 4), tmp_path / "model.onnx"
    exported = torch.jit.script(module) if name == "scripted" else module
    torch.onnx.export(
        exported, (x,), path, input_names=["x"], dynamo=name == "cond", do_constant_folding=False
    )
    trainer = ipusim.compile(
        path, target=SMALL, loss=ipusim.MeanSquaredError(), optimizer=ipusim.optim.SGD(lr=1)
    )
    assert trainer.graph.subgraphs()
    optimizer, targets = torch.optim.SGD(module.parameters(), lr=1), torch.randn(3, 4)
    for mode, batch in (("buffers", x), ("tiles", -x)):
        trainer.run({"x": batch.numpy(), "targets": targets.numpy()}, mode=mode)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(module(batch), targets).backward()
        optimizer.step()
    for key, w in module.state_dict().items():
        np.testing.assert_allclose(trainer.weights()[key], w, 1e-4, 1e-5, err_msg=key)

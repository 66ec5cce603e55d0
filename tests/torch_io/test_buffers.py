"""A module's buffers are written in place, and its batch norms cost what an ONNX file's do."""

import io

import onnx
import pytest
import torch
from torch import nn

import ipusim
from ipusim import ops
from tests.torch_io.eager import SMALL_CHIP, Function, assert_runs_alike, assert_same_state

ALL = slice(None)
WRITES = {
    "index_copy_": lambda cache, x, at: cache.index_copy_(2, at, x),
    "at a position": lambda cache, x, at: cache.__setitem__((ALL, ALL, at), x),
    "scatter_": lambda cache, x, at: cache.scatter_(2, at.view(1, 1, 1, 1).expand_as(x), x),
    "slices": lambda cache, x, at: cache.__setitem__((slice(1), ALL, slice(3, 4)), x[:1]),
    "added to a slice": lambda cache, x, at: cache[:, :, 3:4].add_(x),
    "layer by layer": lambda cache, x, at: [cache[n].index_copy_(1, at, x[n]) for n in range(2)],
    "average": lambda cache, x, at: cache.mul_(0.9).add_(x, alpha=0.1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_cache_is_never_copied(name):
    def forward(m, x, at):
        WRITES[name](m.cache, x, at)
        return x @ m.cache.transpose(2, 3)

    module = Function(forward, cache=nn.Buffer(torch.randn(2, 3, 8, 4)))
    compiled = assert_runs_alike(module, (torch.randn(2, 3, 1, 4), torch.tensor([5])), runs=2)
    assert not any(isinstance(node.op, ops.Assign | ops.Snapshot) for node in compiled.graph)
    assert any(node.overwrites is not None for node in compiled.graph)


def test_an_argument_may_be_state():
    class Cell(nn.Module):
        def forward(self, x, h):
            return {"y": x * h, "next": h + x}

    x = torch.ones(2)
    compiled = ipusim.compile(Cell(), inputs=(x, x), state={"h": "next"}, target=SMALL_CHIP)
    assert [compiled.run({"x": x})["y"][0] for _ in range(3)] == [0, 1, 2]


def normalising():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 36, 4)
    )


def training():
    return {"loss": ipusim.CrossEntropy(), "optimizer": ipusim.optim.SGD(lr=1e-9), "target": SMALL_CHIP}


def test_replicas_that_share_their_statistics_are_one_batch():
    module, x = normalising(), torch.randn(2, 4, 3, 8, 8)
    trainer = ipusim.compile(module, inputs=(x[0],), replicas=2, norm_replicas=2, **training())
    trainer.run(trainer.sample_inputs() | {"input": x})
    module(x.flatten(0, 1))
    assert_same_state(trainer, module)


def test_a_frozen_batch_norm_keeps_its_buffers():
    trainer = ipusim.compile(
        module := normalising(), inputs=(torch.randn(4, 3, 8, 8),), frozen="1.*", **training()
    )
    trainer.run(trainer.sample_inputs())
    assert_same_state(trainer, module)


@pytest.mark.filterwarnings("ignore")
def test_batch_norm_costs_what_it_does_in_a_file():
    module, x, file = normalising(), torch.randn(4, 3, 8, 8), io.BytesIO()
    module(x)  # or the exporter merges the equal statistics
    mode = torch.onnx.TrainingMode.TRAINING
    torch.onnx.export(module, (x,), file, dynamo=False, training=mode, do_constant_folding=False)
    ours = ipusim.compile(module, inputs=(x,), **training()).profile()
    theirs = ipusim.compile(onnx.load_from_string(file.getvalue()), **training()).profile()
    assert ours.cycles.total == pytest.approx(theirs.cycles.total, rel=0.03)
    assert ours.peak_bytes.max() == pytest.approx(theirs.peak_bytes.max(), rel=0.03)

"""Eager PyTorch as the oracle."""

import copy

import numpy as np
import torch
from torch.utils import _pytree as pytree

import ipusim

SMALL_CHIP = ipusim.Target.load("gc200", tiles=16)  # plans faster, and computes the same


class Function(torch.nn.Module):
    """A function of the inputs and of the module, which has the given parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *xs):
        return self.function(self, *xs)


def assert_close(ours, theirs, tolerance=1e-4, what=""):
    theirs = theirs.detach()
    assert ours.shape == tuple(theirs.shape), what
    assert f"torch.{ours.dtype.name}" == str(theirs.dtype), what
    np.testing.assert_allclose(ours.astype(float), theirs.double(), tolerance, tolerance, err_msg=what)


def assert_same_state(compiled, module, tolerance=1e-4):
    weights = compiled.weights()
    assert list(weights) == list(module.state_dict())
    for name, expected in module.state_dict().items():
        assert_close(weights[name], expected, tolerance, name)


def _call(module, inputs):
    inputs = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
    return module(**inputs) if isinstance(inputs, dict) else module(*inputs)


def _by_name(compiled, inputs):
    if isinstance(inputs, dict):
        return inputs
    tensors = [x for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    return dict(zip(compiled.inputs, tensors, strict=True))


def assert_runs_alike(module, inputs, runs=1, tolerance=1e-4, **options):
    compiled = ipusim.compile(module, inputs=inputs, **{"target": SMALL_CHIP} | options)
    for _ in range(runs):
        expected = [y for y in pytree.tree_leaves(_call(module, inputs)) if isinstance(y, torch.Tensor)]
        for (name, y), wanted in zip(compiled.run(_by_name(compiled, inputs)).items(), expected, strict=True):
            assert_close(y, wanted, tolerance, name)
    assert_same_state(compiled, module, tolerance)
    return compiled


def assert_trains_alike(module, inputs, loss="output", steps=3, lr=0.1, tolerance=1e-4, **options):
    """Every loss, parameter and buffer, under SGD with momentum and decay. The module is left trained."""
    settings = {"lr": lr, "momentum": 0.9, "weight_decay": 0.01}
    options = {"target": SMALL_CHIP, "loss": loss, "optimizer": ipusim.optim.SGD(**settings)} | options
    before = copy.deepcopy(module.state_dict())
    trainer = ipusim.compile(module, inputs=inputs, **options)
    optimizer = torch.optim.SGD(module.parameters(), **settings)
    for _ in range(steps):
        optimizer.zero_grad()
        returned = _call(module, inputs)
        expected = returned if isinstance(returned, torch.Tensor) else returned[loss]
        expected.backward()
        optimizer.step()
        assert_close(trainer.run(_by_name(trainer, inputs))["loss"], expected, tolerance, "loss")
    assert any(not torch.equal(before[name], x) for name, x in module.state_dict().items())
    assert_same_state(trainer, module, tolerance)
    return trainer

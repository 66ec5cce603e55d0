"""Random nests of loops and branches: values against onnxruntime, and gradients against its differences."""

import numpy as np
import pytest

import ipusim
from ipusim.ops.scopes import EndIf, enclosing, scope_of
from tests.support.onnx_models import SMALL, assert_same, load, run_onnxruntime
from tests.support.region_graphs import random_model, weights_of, with_weights

MODES = "buffers", "tiles"
STEP = 1e-6


@pytest.mark.parametrize("seed", range(25))
def test_values(seed):
    model, inputs = random_model(seed)
    compiled = ipusim.compile(model, target=SMALL)
    for mode in MODES:
        assert_same(compiled.run(inputs, mode=mode), run_onnxruntime(model, inputs), 1e-6)


def assert_gradients(model, inputs, mode, **options):
    """A step of SGD at a rate of 1 is the gradient. Each weight is checked in a random direction."""
    trainer = ipusim.compile(model, target=SMALL, loss="loss", optimizer=ipusim.optim.SGD(lr=1), **options)
    batches = options.get("accumulation", 1)
    trainer.run(
        {name: np.stack([x] * batches) if batches > 1 else x for name, x in inputs.items()}, mode=mode
    )
    before, after = weights_of(model), trainer.weights()
    for name, w in before.items():
        direction = np.random.default_rng(0).normal(size=w.shape)
        up, down = (
            run_onnxruntime(with_weights(model, before | {name: w + step * direction}), inputs)["loss"]
            for step in (STEP, -STEP)
        )
        slope = np.sum((w - after.get(name, w)) * direction)
        assert slope == pytest.approx((up - down) / (2 * STEP), rel=1e-4, abs=1e-4), name


@pytest.mark.filterwarnings("ignore::ipusim.SimulationWarning")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(100, 115))
def test_gradients(seed, mode):
    assert_gradients(*random_model(seed), mode)


@pytest.mark.parametrize(
    "options",
    [
        {"recompute": "all"},
        {"ipus": 2},
        {"ipus": 2, "pipeline": True, "accumulation": 4},
        {"ipus": 2, "pipeline": True, "accumulation": 4, "recompute": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(200, 205))
def test_gradients_under_other_options(seed, options):
    assert_gradients(*random_model(seed, depth=1), "tiles", **options)


@pytest.mark.parametrize("seed", range(300, 350, 5))
def test_a_split_inside_a_branch(seed):
    model, inputs = random_model(seed)
    graph = load(model)
    branches = {scope for node in graph if isinstance(node.op, EndIf) for scope in node.op.scopes}
    inside = [
        node.name
        for node in graph
        if scope_of(node) and branches.issuperset(enclosing(scope_of(node))) and not node.op.is_view
    ]
    split = [inside[seed % len(inside)]]
    assert_gradients(model, inputs, "tiles", split=split)
    pipelined = ipusim.compile(model, target=SMALL, split=split, pipeline=True, iterations=2)
    batches = [inputs, inputs | {"x": -inputs["x"]}]
    results = pipelined.run(
        {name: np.stack([each[name] for each in batches]) for name in inputs}, mode="tiles"
    )
    np.testing.assert_allclose(results["y"], [run_onnxruntime(model, each)["y"] for each in batches], 1e-6)

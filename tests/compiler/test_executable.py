"""The methods of a compiled model, when they are misused."""

import numpy as np
import pytest

import ipusim
from ipusim.optim import Adam
from tests.support.networks import TINY
from tests.support.training import initial_weights, mlp_onnx


@pytest.fixture(scope="module")
def model():
    options = {"loss": ipusim.CrossEntropy(), "optimizer": Adam(), "precision": "half", "frozen": "b1"}
    return ipusim.compile(mlp_onnx(), target=TINY, offload_state=True, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.read("hidden"), r"compile with anchors=\['hidden'\]"),
        (lambda m: m.write("b1", np.ones(6)), "only trained weights"),
        (lambda m: m.write("w1", [[1], [1, 2]]), "'w1' is not an array"),
        (lambda m: m.write("w1", np.full((5, 6), 1j)), "cannot hold these values of complex128"),
        (lambda m: m.write("w1", np.full((5, 6), 1e6)), "is float16, which cannot hold"),
        (lambda m: m.write("Accl1___w1", np.ones(3)), r"which is \[5, 6\]"),
        (lambda m: m._engine.read(m._lowered.tensors[m.graph.value("Accl1___w1")], 1), "no replica 1 of 1"),
        (lambda m: m.sample_inputs(-1), "a seed is a whole number"),
        (lambda m: m.reseed("a"), "a seed is a whole number"),
        (lambda m: ipusim.CrossEntropy(ignore_index="pad"), "ignore_index must be a whole number"),
    ],
)
def test_refusals(model, call, message):
    with pytest.raises(ipusim.Error, match=message):
        call(model)


def test_what_is_read_is_a_copy(model):
    for name in ("w1", "b1"):
        model.read(name)[...] = 0
        assert np.array_equal(model.read(name), initial_weights()[name].astype(np.float16))


def test_the_warning_that_it_would_not_fit_points_at_the_caller():
    model = ipusim.compile(mlp_onnx(), target=ipusim.Target.load("gc200", tiles=1, tile_bytes=1024))
    with pytest.warns(ipusim.SimulationWarning, match="would not fit") as caught:
        model.run(model.sample_inputs())
    assert caught[0].filename == __file__

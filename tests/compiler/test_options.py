"""Whatever is typed for an option either works or is refused."""

from dataclasses import fields

import numpy as np
import pytest

import ipusim
from ipusim.compiler.options import Options
from ipusim.optim import Adam
from tests.support.networks import TINY
from tests.support.training import mlp_onnx

TRAINING = {"target": TINY, "loss": ipusim.CrossEntropy("logits"), "optimizer": Adam()}


@pytest.mark.parametrize("name", [each.name for each in fields(Options)])
def test_nonsense_is_refused(name):
    for value in (-1, "no?", b"xy", [["x"]], {1: 2}, np.array([-1, 2]), np.nan, object, iter(["w1"])):
        with pytest.raises(ipusim.Error):
            ipusim.compile(mlp_onnx(), **TRAINING | {name: value})


@pytest.mark.parametrize("name", ["ipus", "replicas", "iterations", "io_tiles", "seed"])
def test_a_count_is_no_switch(name):
    with pytest.raises(ipusim.Error, match=f"{name} must be a whole number"):
        Options.of({name: True})


@pytest.mark.parametrize("name", ["replicas", "accumulation", "iterations", "io_tiles", "seed"])
def test_a_count_that_is_too_large_is_told_so(name):
    with pytest.raises(ipusim.Error, match=rf"{name} must be a whole number below 2\^63"):
        Options.of({name: 10**30})


def test_numpys_numbers_and_arrays_stand_for_pythons():
    two = np.int64(2)
    given = {"iterations": two, "anchors": {"x": two}, "stage_ipus": np.arange(2), "pipeline": np.True_}
    plain = {"iterations": 2, "anchors": {"x": 2}, "stage_ipus": [0, 1], "pipeline": True}
    assert repr(Options.of(given)) == repr(Options.of(plain))

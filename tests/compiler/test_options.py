"""Whatever is typed for an option either works or is refused."""

import shlex

import click
import numpy as np
import pytest

import ipusim
from ipusim.cli.flags import keywords_of, on_a_model
from ipusim.compiler.options import SCHEMA, Options, as_flags
from ipusim.optim import Adam
from tests.support.networks import TINY
from tests.support.training import mlp_onnx

TRAINING = {"target": TINY, "loss": ipusim.CrossEntropy("logits"), "optimizer": Adam()}


@pytest.mark.parametrize("name", SCHEMA)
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


@pytest.mark.parametrize(
    "keywords",
    [
        {"dims": {"batch": 2, "a=b": 3}, "shapes": {"x": [2, 3], "y": [4]}, "trips": {"*": 0, "my loop": 7}},
        {"memory_proportion": [0.2, 0.6], "split": ["it's", "b"], "stage_ipus": [0, 1, 0], "ipus": 2},
        {"memory_proportion": 0.1, "serialize": {"b*": 2, "a": 4}, "precision": "half", "anchors": ["h"]},
        {"recompute": "norms", "pipeline": False, "offload_state": True, "frozen": ["w*"], "clip_norm": 0.5},
        {"fixed": {"flag": True, "rows": [[1, 2], [3, 4]], "one": [5]}, "loss_scaling": "auto"},
    ],
)
def test_keywords_survive_as_flags(keywords):
    command = click.command("any")(on_a_model(lambda model, **typed: keywords_of(typed)))
    seen = command(["model.onnx", *shlex.split(as_flags(keywords))], standalone_mode=False)
    assert {name: seen[name] for name in keywords} == keywords

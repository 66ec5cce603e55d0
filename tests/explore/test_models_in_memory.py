"""fit and sweep take a Model, and say what its fixed shapes rule out."""

import pytest

import ipusim
from ipusim.compiler.model import Model
from ipusim.onnx_io import load_model
from tests.support import faults

SMALL = ipusim.Target.load(tiles=8)
FILE = faults.mlp([8, 8, 8], 2)


@pytest.fixture
def model():
    return Model.as_marked(load_model(FILE, dims={}, shapes={}))


def test_it_gives_what_its_file_does(model):
    assert ipusim.sweep(model, {"tiles": [4, 8]}) == ipusim.sweep(FILE, {"tiles": [4, 8]})
    assert ipusim.fit(model, target=SMALL).profile.cycles == ipusim.fit(FILE, target=SMALL).profile.cycles


def test_it_goes_to_no_cluster(model):
    with pytest.raises(ipusim.Error, match="exists only in this process"):
        ipusim.sweep(model, {"tiles": [4]}, scheduler="no address")

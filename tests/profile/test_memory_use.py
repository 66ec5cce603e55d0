"""Totals of memory by name, module and category, against a count at every moment."""

import numpy as np
import pytest

import ipusim
from tests.support import faults
from tests.support.shards import two_stages


@pytest.fixture(scope="module")
def profile():
    target = ipusim.Target.load("gc200", tiles=4)
    return faults.pipelined(faults.mlp([16] * 13, 8), target=target, split=["layer6/fc"]).profile()


def counted(profile, variables, ipu=None, tile=None):
    live = np.zeros((len(profile.moments), *profile.peak_bytes.shape), int)
    for x in variables:
        live[x.first : x.last + 1] += profile.variable_tiles(x)
    by_ipu = (live.sum(axis=2) if tile is None else live[:, :, tile]).max(axis=0)
    return by_ipu.sum() if ipu is None else by_ipu[ipu]


@pytest.mark.parametrize("where", [{}, {"ipu": 1}, {"ipu": 0, "tile": 0}])
def test_a_total_is_the_most_at_one_time(profile, where):
    use, variables = profile.memory_of(**where), profile.variables
    assert use.bytes == counted(profile, variables, **where) < sum(use.by_layer.values())
    assert use.always_live_bytes == counted(profile, [x for x in variables if x.always_live], **where)
    for field in ("category", "layer", "module"):
        names = {getattr(x, field) for x in variables}
        sizes = {
            n: counted(profile, [x for x in variables if getattr(x, field) == n], **where) for n in names
        }
        assert getattr(use, f"by_{field}") == {name: size for name, size in sizes.items() if size}


def test_a_layers_weights_and_stashes_are_found_by_its_name(profile):
    weights = profile.memory_of("LAYER1", category="weights")
    assert [x.name for x in weights.variables] == ["w1"] and weights.bytes == 16 * 16 * 4
    stashes = [x for x in profile.variables if x.category == "stashes" and x.module == "layer1"]
    assert profile.memory_of("layer1").by_category["stashes"] == counted(profile, stashes) > 0
    assert profile.memory_of("layer", category="weights").bytes == 12 * weights.bytes
    assert profile.memory_of("layer1 weights") == weights and profile.memory_of("l.yer").bytes == 0


def test_every_shard_counts():
    once, real = two_stages(2), two_stages(2, spelt_out=True)
    for where in ({}, {"ipu": 3}, {"ipu": 1, "tile": 2}):
        assert once.memory_of(**where).by_category == real.memory_of(**where).by_category != {}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"category": "weight"}, "did you mean 'weights'"),
        ({"tile": 1}, "which IPU"),
        ({"ipu": 2}, "from 0 to 1"),
    ],
)
def test_mistakes_are_refused(profile, where, message):
    with pytest.raises(ipusim.Error, match=message):
        profile.memory_of(**where)

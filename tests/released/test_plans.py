"""Plans that `ipusim.fit` of commit 296003e wrote for `example:mlp`."""

from pathlib import Path

import pytest

import ipusim
from ipusim.dtypes import FLOAT, HALF

HERE = Path(__file__).parent


def state_of(compiled):
    variables = (x for x in compiled.graph.values.values() if x.data and x.name.startswith("Acc"))
    return {(x.name.partition("___")[0], x.dtype) for x in variables}


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("momentum", {("Accl", HALF)}),
        ("adam", {("Accum", HALF), ("Accl1", FLOAT), ("Accl2", FLOAT)}),
        ("stale", set()),
        ("inference", set()),
    ],
)
def test_a_plan_keeps_its_program_even_if_it_is_saved_again(name, state, tmp_path):
    compiled = ipusim.compile("example:mlp", plan=HERE / f"plan_{name}.toml")
    assert compiled.profile().fits
    assert compiled.profile().pipeline_cycles
    assert state_of(compiled) == state
    ipusim.fit("example:mlp", plan=HERE / f"plan_{name}.toml", budget=0.01).save(tmp_path / "plan.toml")
    assert state_of(ipusim.compile("example:mlp", plan=tmp_path / "plan.toml")) == state


def test_a_plan_that_accumulated_does_not_allow_stale_weights():
    with pytest.raises(ipusim.Error, match="give accumulation=3"):
        ipusim.compile("example:mlp", plan=HERE / "plan_adam.toml", accumulation=1, iterations=8)

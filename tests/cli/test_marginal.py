"""Every command that gives a verdict says when it is marginal, and keeps its exit status."""

import json
from pathlib import Path

import pytest

import ipusim as api
from ipusim.profile.measured_error import MEMORY_ERROR

MLP = "example:mlp --set tiles=16 --memory-proportion 1"
MARGINAL = f"(marginal, ±{MEMORY_ERROR:.0%})"


@pytest.fixture(scope="module")
def needed():
    target = api.Target.load(tiles=16, tile_bytes=200_000)
    return int(api.compile("example:mlp", target=target, memory_proportion=1).profile().peak_bytes.max())


@pytest.mark.parametrize("spare, status, verdict", [(64, 0, "Fits"), (-64, 1, "Does not fit")])
def test_profile_and_diff(ipusim, needed, spare, status, verdict):
    code, out, _ = ipusim(f"profile {MLP} --set tile_bytes={needed + spare} -o tight --trials 0")
    assert code == status and f"{verdict} {MARGINAL}: tile " in out and "no measurement" in out
    _, out, _ = ipusim("profile example:mlp -o roomy --trials 0")
    assert "marginal" not in out and "measured jobs" in out
    assert ipusim("diff tight roomy")[1].count(MARGINAL) == 1


def test_sweep(ipusim, needed):
    sizes = ",".join(str(needed * percent // 100) for percent in (50, 99, 101, 200))
    code, out, _ = ipusim(f"sweep {MLP} --vary tile_bytes={sizes} --jobs 1 -o table.csv")
    assert code == 0 and out.count("no, marginal") == out.count("yes, marginal") == 1
    entries = json.loads(Path("table.csv.json").read_text())["entries"]
    assert [each["result"]["marginal"] for each in entries] == [False, True, True, False]


def test_fit_says_when_it_found_nothing_safer(ipusim, needed):
    code, out, _ = ipusim(f"fit {MLP} --set tile_bytes={needed + 64}")
    assert code == 0 and f"Fits {MARGINAL}" in out and "no safer plan" in out

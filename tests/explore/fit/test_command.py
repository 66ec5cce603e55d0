"""`ipusim fit` and `--plan`."""

import json
import re
import shlex
import sys
import warnings

import onnx
import pytest

from ipusim.cli.app import run as main
from tests.support.uneven import uneven

JOB = "model.onnx --set tiles=8 --loss mse --optimizer adam --accumulation 4"


@pytest.fixture
def ipusim(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(uneven([64, 256, 128], rows=64), "model.onnx")

    def run(command):
        monkeypatch.setattr(sys, "argv", ["ipusim", *shlex.split(command)])
        with pytest.raises(SystemExit) as exit, warnings.catch_warnings():
            main()
        return exit.value.code, capsys.readouterr().out

    return run


def figures(output):
    profile = json.loads(output)
    return profile["cycles"]["total"], max(map(max, profile["tiles"]["peak_bytes"]))


def test_a_saved_plan_reproduces_the_result(ipusim):
    status, output = ipusim(
        f"fit {JOB} --ipus 2 --no-recompute --no-offload-state --memory-proportion 0.3 -o plan.toml"
    )
    cycles, peak = figures(ipusim("profile model.onnx --plan plan.toml --json")[1])
    assert status == 0 and f"needs {peak:,} of" in output and f"takes {cycles:,} cycles" in output
    assert f"{cycles:,}" in ipusim("sweep model.onnx --plan plan.toml --vary tiles=8,16")[1]


def test_a_total_of_ipus_shows_its_mixes_and_its_limit(ipusim):
    command = "fit model.onnx --set tiles=8 --memory-proportion 0.6 --total-ipus 2 --tensor-parallel 1"
    plan = json.loads(ipusim(f"{command} --json -o plan.toml")[1])
    assert figures(ipusim("profile model.onnx --plan plan.toml --json")[1])[0] == plan["cycles"]
    assert {(x["replicas"], x["ipus"]) for x in plan["mixes"]} == {(2, 1), (1, 2)}
    output = ipusim(command)[1]
    assert re.search(rf"2 +1 +1 +2 +{plan['throughput']:,.1f} +fits", output)
    assert f"limited by {plan['limit']} " in output


def test_the_status_is_1_when_nothing_fits(ipusim):
    status, output = ipusim("fit model.onnx --set tiles=1 --set tile_bytes=65536 -o plan.toml")
    assert status == 1 and "Nothing fits" in output and "cannot be split" in output
    assert ipusim("profile model.onnx --plan plan.toml")[0] == 1

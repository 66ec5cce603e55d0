"""No command overwrites its own input, under any name."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.onnx_models import parse


@pytest.fixture(autouse=True)
def folder(ipusim):
    model = parse("(float[batch, 64] x) => (y) { y = MatMul(x, w) }", w=np.ones((64, 128), np.float32))
    onnx.save(model, "a.onnx", save_as_external_data=True, location="a.data")
    np.savez("i.npz", x=np.ones((1, 64)))
    Path("chip.toml").write_text("tiles = 8")
    Path("plan.toml").write_text("format = 1\n[dims]\nbatch = 1")
    Path("ours.svg").write_text("id,target,kind,workload,metric,value,unit\na,gc2,host,{},time,1,us")
    os.mkdir("report")
    os.symlink("a.onnx", "link")
    os.symlink(".", "here")
    os.symlink("../a.data", "report/trace.json")
    os.link("a.onnx", "hard")


def contents():
    return {
        each: each.is_file() and each.read_bytes() for each in (*Path().iterdir(), *Path("report").iterdir())
    }


@pytest.mark.parametrize(
    "command",
    [
        *(f"run a.onnx -o {x}" for x in ("a.onnx", "link", "hard", "here/a.onnx", "new/../a.onnx", "a.data")),
        "run link -o a.onnx",
        "run a.onnx --inputs i.npz -o ./i.npz",
        "run a.onnx --target chip.toml -o chip.toml",
        "profile a.onnx --csv a.onnx",
        "profile a.onnx --plan plan.toml --csv plan.toml",
        "profile a.onnx -o report",
        "fit a.onnx -o a.onnx",
        "fit a.onnx --plan plan.toml -o plan.toml",
        "sweep a.onnx --vary batch=1,2 -o a.data",
        "sweep a.onnx --vary target=bow,chip.toml -o chip.toml",
        "bench matmul --target chip.toml --csv chip.toml",
        "validate ours.svg --plot ours.svg",
    ],
)
def test_an_input_is_kept(ipusim, command):
    before = contents()
    status, _, error = ipusim(command + " --dim batch=1" * (not command.startswith(("bench", "validate"))))
    assert (status, contents()) == (2, before) and "an input of this command" in error


@pytest.mark.parametrize(
    "command",
    [
        "profile example:mlp -o new --csv here/new/profile.json",
        "profile example:mlp -o new --csv new",
        "bench matmul --csv both.svg --plot both.svg",
    ],
)
def test_two_outputs_cannot_be_one_file(ipusim, command):
    before = contents()
    status, _, error = ipusim(command)
    assert (status, contents()) == (2, before) and "two outputs" in error


def test_an_earlier_output_is_replaced(ipusim):
    for _ in range(2):
        assert ipusim("run a.onnx --plan plan.toml --target bow --inputs i.npz -o bow")[0] == 0
    assert np.load("bow")["y"].tolist() == [[64] * 128]

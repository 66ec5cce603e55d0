"""The basic commands, as a shell sees them."""

import json
import pkgutil
import tomllib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest

from ipusim.cli import commands
from tests.support.onnx_models import parse

WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def ipusim(ipusim):
    """Beside a model.onnx."""
    onnx.save(parse("(float[batch, 4] x) => (y) { h = MatMul(x, w)  y = Relu(h) }", w=WEIGHT), "model.onnx")
    return ipusim


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
def test_run(ipusim, mode):
    x = np.array([[1, -2, 3, -4], [4, 3, 2, 1]], np.float32)
    np.savez("in.npz", x=x)
    assert ipusim(f"run model.onnx --dim batch=2 --inputs in.npz -o out.npz --mode {mode}")[0] == 0
    np.testing.assert_array_equal(np.load("out.npz")["y"], np.maximum(x @ WEIGHT, 0))


def test_random_inputs_follow_the_seed(ipusim):
    first, again, other = (ipusim(f"run model.onnx --shape x=5,4 --seed {seed}") for seed in (1, 1, 2))
    assert first == again != other


def test_profile_as_json(ipusim):
    status, out, _ = ipusim("profile model.onnx --dim batch=2 --set tiles=16 --json")
    profile = json.loads(out)
    cycles = profile["cycles"]
    assert (status, profile["format"], profile["fits"]) == (0, 1, True)
    assert cycles["total"] == sum(cycles[part] for part in ("compute", "exchange", "sync", "link", "host"))
    assert cycles["total"] == sum(op["cycles"] for op in profile["ops"]) > 0
    for name in ("peak_bytes", "compute_cycles", "received_bytes", "sent_bytes"):
        assert np.shape(profile["tiles"][name]) == (1, 16)


def test_a_model_that_does_not_fit_is_status_1_with_the_whole_report(ipusim, tmp_path):
    assert ipusim("profile example:mlp --set tiles=2 -o report")[0] == 1
    assert not json.loads((tmp_path / "report/profile.json").read_text())["fits"]


def test_ir(ipusim):
    assert "MatMul" in ipusim("ir model.onnx --dim batch=2")[1]
    assert "execute MatMul" in ipusim("ir model.onnx --dim batch=2 --lowered")[1]


def test_targets(ipusim):
    assert all(name in ipusim("targets")[1] for name in ("gc2", "gc200", "bow", "c600"))
    assert tomllib.loads(ipusim("targets gc2")[1])["tiles"] == 1216


def test_an_unbound_dimension_is_named_with_its_flag(ipusim):
    status, out, error = ipusim("profile model.onnx --json")
    assert (status, out) == (2, "")
    assert "--dim batch=" in error


def test_unsupported_operators_are_listed_at_once(ipusim):
    model = parse("(float[4] x) => (y) { a = Frobnicate(x)  b = Relu(a)  y = NonZero(b) }")
    for node, name in zip(model.graph.node, ["first", "second", "third"], strict=True):
        node.name = name
    onnx.save(model, "odd.onnx")
    status, _, error = ipusim("run odd.onnx")
    assert status == 2
    assert all(word in error for word in ("odd.onnx", "Frobnicate", "first", "NonZero", "third"))
    assert "second" not in error


@pytest.mark.parametrize(
    "command", ["", "bench matmul", *(each.name for each in pkgutil.iter_modules(commands.__path__))]
)
def test_help(ipusim, command):
    status, out, _ = ipusim(f"{command} --help")
    assert status == 0 and f"Usage: ipusim {command}" in out


def test_help_has_the_shared_flags_under_headings_and_no_stray_indent(ipusim):
    own, shared = ipusim("generate --help")[1].split("\nArithmetic:\n")
    assert "--prompt TEXT" in own and "\n  Unless they" in own and shared.startswith("  --precision")


def test_version(ipusim):
    assert ipusim("--version")[:2] == (0, f"ipusim {version('ipusim')}\n")


@pytest.mark.parametrize("model", ["example:bert-base", "hf:someone/model-1.5b"])
def test_a_name_without_its_prefix_is_told_it(ipusim, model):
    status, _, error = ipusim(f"ir {model.partition(':')[2]}")
    assert status == 2 and error.endswith(f"write {model}\n")


def test_validate_has_no_table_of_errors_when_nothing_was_measured(ipusim):
    workload = '"{""op"": ""matmul"", ""m"": 8, ""k"": 8, ""n"": 8, ""dtype"": ""half""}"'
    Path("ours.csv").write_text(
        f"id,target,kind,workload,metric,value,unit\nffn,bow,matmul,{workload},time,,us"
    )
    status, out, _ = ipusim("validate ours.csv")
    assert status == 0 and "ffn" in out and "median error" not in out

"""ONNX's own node cases, from the installed package. Each gives the expected values, or is refused."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ipusim
from ipusim import onnx_backend
from tests.support.onnx_models import SMALL

pytestmark = pytest.mark.slow

RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")
# Every step rounds to half, as on the IPU. These miss their tolerance by two units in the last place at most.
ROUNDING = re.compile(r"test_attention_4d_(causal|gqa_with_past_and_present)_fp16")


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def agrees(actual, expected, rtol, atol):
    expected = (
        numpy_helper.to_array(expected) if isinstance(expected, onnx.TensorProto) else np.asarray(expected)
    )
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind in "biu":
        return np.array_equal(actual, expected)
    rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol  # as in ONNX's own runner
    return np.allclose(actual.astype(float), expected.astype(float), rtol, atol, equal_nan=True)


def outcome(case, target, mode):
    if RANDOM.match(case.name):
        return "random"
    model = onnx_backend.prepare(case.model, target=target)
    try:
        pairs = [p for x, ys in case.data_sets for p in zip(model.run(x, mode=mode), ys, strict=True)]
    except ipusim.Error:
        return "refused"
    if all(agrees(*pair, case.rtol, case.atol) for pair in pairs):
        return "passed"
    if ROUNDING.match(case.name) and all(agrees(*pair, 2e-3, case.atol) for pair in pairs):
        return "rounding"
    return "wrong"


@pytest.mark.filterwarnings("ignore::ipusim.SimulationWarning")
@pytest.mark.parametrize(("target", "mode", "step"), [("gc200", "buffers", 1), (SMALL, "tiles", 11)])
def test_node_cases(cases, monkeypatch, target, mode, step):
    if step == 1:
        monkeypatch.delenv("IPUSIM_VERIFY")  # it would take as long as all the rest
    outcomes = {case.name: outcome(case, target, mode) for case in cases[::step]}
    counts = Counter(outcomes.values())
    print(f"onnx {onnx.__version__}: {dict(counts)}")
    assert [name for name, each in outcomes.items() if each == "wrong"] == []
    assert counts["passed"] >= 0.92 * len(outcomes)

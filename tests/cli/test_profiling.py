"""`profile`, `diff` and `run --check-numerics`, as a shell sees them."""

import json
from pathlib import Path

import numpy as np

from tests.support import faults


def test_a_model_that_does_not_fit_gets_its_whole_report(ipusim):
    names = [*faults.HOSTILE, "\x1b[2Jwipe"]
    model = faults.mlp([1024, 512, 512, 512, 8], 8, names)
    status, out, _ = ipusim("profile model.onnx --set tiles=4 -o report --csv ops.csv", model)
    assert status == 1 and "Does not fit" in out and "1. IPU 0 is out of memory" in out
    assert all(name in out for name in faults.HOSTILE) and "\x1b" not in out and "\\x1b[2Jwipe" in out
    assert sorted(x.name for x in Path("report").iterdir()) == ["profile.json", "report.html", "trace.json"]
    assert "\n'=1+1,MatMul" in Path("ops.csv").read_text()
    printed = json.loads(ipusim("profile model.onnx --set tiles=4 --json")[1])
    assert printed == json.loads(Path("report/profile.json").read_text())


def test_diff(ipusim):
    for folder, planted in (("a", True), ("b", False)):
        ipusim(f"profile model.onnx -o {folder}", faults.transposed_before_matmul(planted, 128))
    before, after = (json.loads(Path(x, "profile.json").read_text())["cycles"]["total"] for x in "ab")
    status, out, _ = ipusim("diff a b/profile.json")
    assert status == 0 and "Gone: " in out and "than Transpose 'turn' left it in" in out
    assert f"cycles {before:,} {after:,} {after - before:+,}" in " ".join(out.split())
    assert "New: " in ipusim("diff b a")[1] and "by op" not in ipusim("diff a a")[1]
    assert json.loads(ipusim("diff a b --json")[1])["cycles"]["after"] == after
    for other in ("missing", "a/trace.json", "model.onnx"):
        status, out, error = ipusim(f"diff a {other}")
        assert (status, out, error.count("\n")) == (2, "", 1) and other in error


def test_check_numerics_suggests_flags_that_work(ipusim):
    np.savez("in.npz", x=np.full((2, 4), 300, np.float32))
    command = "run model.onnx --set tiles=4 --inputs in.npz --check-numerics"
    status, out, _ = ipusim(command, faults.spelt_out_gelu())
    assert status == 0 and "1. Pow 'gelu/cube' overflows half" in out and "should have been 2.7e+07" in out
    flags = out.split("Try ")[1].splitlines()[0]
    assert "nothing overflows" in ipusim(f"{command} {flags}")[1]

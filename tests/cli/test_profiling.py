"""`profile`, `diff` and `run --check-numerics`, as a shell sees them."""

import html
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser

from ipusim import Profile
from tests.support import faults


def test_a_model_that_does_not_fit_gets_its_whole_report(ipusim):
    names = [*faults.HOSTILE, "\x1b[2Jwipe"]
    model = faults.mlp([1024, 512, 512, 512, 8], 8, names)
    status, out, _ = ipusim("profile model.onnx --set tiles=4 -o report --trials 1 --csv ops.csv", model)
    assert status == 1 and "Does not fit" in out and "1. IPU 0 is out of memory" in out
    assert all(name in out for name in faults.HOSTILE) and "\x1b" not in out and "\\x1b[2Jwipe" in out
    assert sorted(x.name for x in Path("report").iterdir()) == ["profile.json", "report.html", "trace.json"]
    assert "\n'=1+1,MatMul" in Path("ops.csv").read_text()
    printed = json.loads(ipusim("profile model.onnx --set tiles=4 --json --trials 1")[1])
    assert printed == json.loads(Path("report/profile.json").read_text())


def test_diff(ipusim):
    for folder, planted in (("a", True), ("b", False)):
        ipusim(f"profile model.onnx -o {folder} --trials 0", faults.transposed_before_matmul(planted))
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


def test_what_the_profile_assumes_is_said_everywhere(ipusim):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        doubling (float x, bool go) => (float y) {
            [decode] y = Loop("", go, x) <body = step (int64 i, bool was, float a) => (bool again, float b) {
                b = Add(a, a)  again = Less(a, b) }>
        }""")
    status, out, _ = ipusim("profile model.onnx --set tiles=4 --trips 7 -o saved --trials 0", model)
    profile = Profile.load("saved")
    [sentence] = profile.setup.assumptions
    assert status == 0 and "'decode'" in sentence and "7 trips" in sentence and sentence in out
    for page in (Path("saved/report.html").read_text("utf-8"), profile._repr_html_()):
        assert sentence in html.unescape(page)


def test_a_profile_imports_no_other_command():
    code = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import ipusim.cli"
    arguments = [
        sys.executable,
        "-c",
        f"{code}; ipusim.cli.main()",
        "profile",
        "example:mlp",
        "--set",
        "tiles=16",
    ]
    loaded = set(subprocess.check_output(arguments, text=True).splitlines()[-1].split())
    assert "ipusim.cli.commands.profile" in loaded
    assert not loaded & {"ipusim.explore", "ipusim.accuracy", "ipusim.bench", "jinja2", "matplotlib"}


def test_the_summary_tells_ops_of_one_name_apart(ipusim):
    _, out, _ = ipusim("profile example:mlp --set tiles=16")
    assert "output (MatMul)" in out and "output (Add)" in out and "`ipusim targets gc200`" in out

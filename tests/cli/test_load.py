"""`--load`. What a file registers lasts as long as the process, so each command gets its own."""

import csv
import json
import shlex
import subprocess
import sys
from pathlib import Path

import onnx.parser
import pytest

CUBE = """\
from ipusim import ops
from ipusim.extend import converts

@converts("Cube", domain="com.example")
def cube(b, x):
    return b(ops.Mul(), b(ops.Mul(), x, x), x)
"""
MODEL = """<ir_version: 8, opset_import: ["" : 17, "com.example" : 1]>
    cubes (float[batch, 8] x) => (float[batch, 8] y) { y = com.example.Cube(x) }"""
JOB = "model.onnx --set tiles=4"


@pytest.fixture
def process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    Path("mine").mkdir()
    Path("mine/cube.py").write_text(CUBE)

    def run(command):
        done = subprocess.run(
            [sys.executable, "-m", "ipusim", *shlex.split(command)], capture_output=True, text=True
        )
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize("command", ["profile", "run", "ir", "fit"])
def test_every_command_knows_a_loaded_op(process, ipusim, command):
    assert "Cube" in ipusim(f"{command} {JOB} --dim batch=2")[2]
    status, _, error = process(f"{command} {JOB} --dim batch=2 --load mine/cube.py")
    assert (status, error) == (0, "")


def test_a_file_is_imported_once_under_its_name_unless_that_is_taken(process):
    Path("mine/first.py").write_text("print('first'); ANSWER = 42")
    Path("mine/random.py").write_text("import first, random; print(first.ANSWER, random.choice([7]))")
    status, out, _ = process("ir example:mlp --load mine/first.py --load mine/random.py --load mine/first.py")
    assert status == 0 and out.startswith("first\n42 7\ngraph")


def test_a_sweep_uses_the_file_and_notices_a_change(process):
    sweep = f"sweep {JOB} --vary batch=2 -o out.csv --load mine/cube.py"
    profile = json.loads(process(f"profile {JOB} --dim batch=2 --json --load mine/cube.py")[1])
    assert process(sweep)[0] == 0
    [row] = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert int(row["cycles"]) == profile["cycles"]["total"]
    Path("mine/cube.py").write_text(CUBE.replace("ops.Mul(), x, x", "ops.Add(), x, x"))
    status, _, error = process(sweep)
    assert status == 2 and "differs in: the files of --load" in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot load faulty.py: No such file"),
        ("def f():\n    1 / 0\nf()", "cannot load faulty.py: line 2: ZeroDivisionError: division by zero"),
        ("x = 1\ndef", "cannot load faulty.py: SyntaxError: invalid syntax (faulty.py, line 2)"),
        ("raise SystemExit(0)", "line 1: SystemExit"),
        ("import ipusim\nipusim.Target.load(tiles=0)", "line 2: "),
    ],
)
def test_a_faulty_file_is_named_with_the_cause(ipusim, text, message):
    if text:
        Path("faulty.py").write_text(text)
    status, _, error = ipusim("profile example:mlp --load faulty.py")
    assert status == 2 and message in error


def test_a_loaded_file_is_not_overwritten(ipusim):
    Path("harmless.py").write_text("")
    status, _, error = ipusim("profile example:mlp --load harmless.py --csv harmless.py")
    assert status == 2 and "an input of this command" in error

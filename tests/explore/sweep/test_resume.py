"""An earlier run's file is continued or left alone."""

import csv
import io
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.explore.sweep import sweep
from tests.support.processes import foreground

pytestmark = pytest.mark.usefixtures("no_plot")
OUT = Path("out.csv")


def run(batches=(1, 2, 3), **options):
    """The rows, and how many of them were finished at the start."""
    counts = []
    vary = {"batch": batches, "stochastic_rounding": [False]}
    options = {"target": ipusim.Target.load(tiles=8)} | options
    rows = sweep("model.onnx", vary, output=OUT, progress=lambda done, _: counts.append(done), **options)
    return rows, counts[0]


def files():
    return {each.name: each.read_bytes() for each in Path().iterdir()}


def assert_refused(message, *arguments, **options):
    before = files()
    with pytest.raises(ipusim.Error, match=message):
        run(*arguments, **options)
    assert files() == before


def test_only_missing_rows_are_computed(model):
    rows, whole = run()[0], OUT.read_bytes()
    assert run() == (rows, 3)
    OUT.write_bytes(b"".join(whole.splitlines(keepends=True)[::2]))
    assert run() == (rows, 1) and OUT.read_bytes() == whole
    more, kept = run([4, 3, 2, 1])
    assert kept == 3 and more[:0:-1] == rows
    OUT.unlink()
    assert run(precision="half")[1] == 0


def test_a_spreadsheet_may_save_it(model):
    rows, whole = run()[0], OUT.read_bytes()
    headings, *lines = csv.reader(OUT.read_text().splitlines())
    saved = [
        [batch, flag.upper(), fits.upper(), f"{int(cycles):,}", f"{float(seconds):.2E}", peak, phase]
        for batch, flag, fits, cycles, seconds, peak, phase, _ in reversed(lines)
    ]
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([headings, *saved, [""] * 8])
    OUT.write_text(text.getvalue(), "utf-8-sig", newline="")
    assert run() == (rows, 3) and OUT.read_bytes() == whole


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace(",", ";").encode(), "separated by commas"),
        (lambda text: text.encode("utf-16"), "UTF-8"),
        (lambda text: text.replace("true,", "true,9", 1).encode(), "line 2 .* not what the sweep wrote"),
        (lambda text: (text.rstrip() + ",my note").encode(), "line 4 .* more cells"),
        (lambda text: b"name,age\nx,3\n", "headings"),
    ],
)
def test_an_edited_or_foreign_table_is_kept(model, edit, message):
    run()
    OUT.write_bytes(edit(OUT.read_text()))
    assert_refused(message)


def test_rows_of_another_sweep_are_never_mixed_in(model):
    Path("chip.toml").write_text("tiles = 8")
    run(target="chip.toml")
    assert run(memory_proportion=0.6, split=[])[1] == 3  # the same, however it is said
    assert_refused("differs in: precision", precision="half")
    assert_refused("batch=3 .* leaves out", [1, 2])
    Path("chip.toml").write_text("tiles = 16")
    assert_refused("differs in: target", target="chip.toml")
    proto = onnx.load(model)
    proto.graph.node[1].op_type = "Tanh"
    onnx.save(proto, model)
    assert_refused("differs in: model")
    Path("out.csv.json").write_text('{"sweep_format": 2}')
    assert_refused("sweep format 2")
    Path("out.csv.json").unlink()
    assert_refused(r"without out\.csv\.json")


def test_rows_are_computed_again_when_serialize_globs_change_places(model):
    first, swapped = {"*": 2, "a": 4}, {"a": 4, "*": 2}
    before = run(serialize=first)[0]
    assert run(serialize=first) == (before, 3)
    after, kept = run(serialize=swapped)
    OUT.unlink()
    assert kept == 0 and before != after == run(serialize=swapped)[0]


@pytest.mark.parametrize("name", ["out.csv", "out.csv.json", "out.png"])
def test_a_foreign_file_is_kept(model, name):
    Path(name).write_text('{"mine": 1}')
    assert_refused(name)


def test_two_sweeps_cannot_share_a_file(model):
    def intrude(done, total):
        if not done:
            run(precision="half")

    with pytest.raises(ipusim.Error, match="another sweep is writing"):
        sweep(model, {"batch": np.arange(1, 3)}, output=OUT, progress=intrude)
    assert run(precision="half")[1] == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_command_resumes(command, number):
    flags = f"--vary batch={','.join(map(str, range(1, 21)))} --set tiles=8 --jobs 1"
    with foreground(
        [sys.executable, "-m", "ipusim", "sweep", "model.onnx", "-o", OUT, *flags.split()]
    ) as process:
        while process.poll() is None and not (OUT.exists() and len(OUT.read_text().splitlines()) > 2):
            time.sleep(0.002)
        os.killpg(process.pid, number)
        error = process.communicate(timeout=60)[1]
    if number == signal.SIGINT:
        assert (process.returncode, error) == (130, "interrupted; the same command resumes the sweep\n")
    part = OUT.read_text().splitlines()
    assert command(flags)[0] == 0
    whole = OUT.read_text().splitlines()
    assert len(part) < len(whole) == 21 and whole[: len(part)] == part

"""`ipusim sweep`, against a plain profile of each point."""

import csv
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import ipusim
from ipusim.cli.flags import FLAGS
from ipusim.cli.vary import grid_of
from ipusim.explore.sweep.grid import OPTIONS
from ipusim.optim import SGD, Adam

pytestmark = pytest.mark.usefixtures("no_plot")
TRAINING = {"loss": ipusim.MeanSquaredError(), "optimizer": SGD()}


def rows():
    return list(csv.reader(Path("out.csv").read_text().splitlines()))


def expected(batch, target="gc200", fields=(), **options):
    target = ipusim.Target.load(target, **{"tiles": 8} | dict(fields))
    profile = ipusim.compile("model.onnx", target=target, dims={"batch": batch}, **options).profile()
    figures = profile.cycles.total, profile.seconds, profile.peak_bytes.max(), profile.bottleneck
    return [str(profile.fits).lower(), *map(str, figures), ""]


def test_a_row_for_each_combination_in_order(command):
    status, out, _ = command("--vary batch=4096,2 --vary tiles=2,8 --dim batch=7 --precision half")
    assert status == 0 and "4 rows" in out
    assert rows() == [
        ["batch", "tiles", "fits", "cycles", "seconds", "peak_tile_bytes", "bottleneck", "error"],
        *(
            [str(batch), str(tiles), *expected(batch, fields={"tiles": tiles}, precision="half")]
            for batch in (4096, 2)
            for tiles in (2, 8)
        ),
    ]
    assert {row[2] for row in rows()[1:]} == {"true", "false"}


@pytest.mark.parametrize(
    ("flags", "points"),
    [
        ("--vary precision=default,half --precision half", [{}, {"precision": "half"}]),
        ("--vary memory-proportion=0,0.9", [{"memory_proportion": 0}, {"memory_proportion": 0.9}]),
        ("--vary target=gc2,mine.toml", [{"target": "gc2"}, {"fields": {"sync_cycles": 999}}]),
        ("--vary clock_hz=1e9", [{"fields": {"clock_hz": 1e9}}]),
        ("--ipus 3 --vary split=b+c", [{"ipus": 3, "split": ["b", "c"]}]),
        (
            '--ipus 2 --split b --split c --vary stage_ipus="0,1,0","0,1,1"',
            [{"ipus": 2, "split": ["b", "c"], "stage_ipus": [0, 1, last]} for last in (0, 1)],
        ),
        (
            "--loss mse --lr 0.5 --vary optimizer=sgd,adam",
            [TRAINING | {"optimizer": kind(0.5)} for kind in (SGD, Adam)],
        ),
        ("--loss mse --optimizer sgd --vary frozen=w,default", [TRAINING | {"frozen": "w"}, TRAINING]),
        (
            "--loss mse --optimizer sgd --vary recompute=off,all",
            [TRAINING | {"recompute": mode} for mode in (False, "all")],
        ),
        ('--vary shapes="x=4,96"', [{}]),
    ],
)
def test_options_mean_what_their_flags_do(command, flags, points):
    Path("mine.toml").write_text("sync_cycles = 999")
    assert command(f"--dim batch=4 --set tiles=8 {flags}")[0] == 0
    assert [row[1:] for row in rows()[1:]] == [expected(4, **point) for point in points]


@pytest.mark.parametrize("name", sorted({*OPTIONS, *FLAGS} - {"dim", "set", "load"}))
def test_every_flag_and_keyword_can_vary(name):
    grid = grid_of([f"{name.replace('_', '-')}=default"], dict.fromkeys(FLAGS), (), decodes=True)
    assert grid.options(("default",)).target == ipusim.Target.load("gc200")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary bacth=1,2", "did you mean 'batch'"),
        ("--vary tile=8", "did you mean 'tiles'"),
        ("--vary memory-proportoin=0.1", "did you mean 'memory_proportion'"),
        ("--vary batch", "NAME=VALUE"),
        ("--vary batch=", "no values"),
        ("--vary batch=1,,2", "empty value"),
        ("--vary batch=1,two", "whole number, not 'two'"),
        ("--vary tiles=8,8.0", "both 8"),
        ("--vary batch=1 --vary dim.batch=2", "varied twice"),
        ("--vary pipeline=maybe", "true or false"),
        ("--vary batch=1,2 --precision hlaf", "did you mean 'half'"),
        ("--vary batch=1 --jobs 0", "at least 1"),
        ("--vary batch=1 --jobs 2 --scheduler tcp://127.0.0.1:1", "one or the other"),
        (" ".join(f"--vary {x}={','.join(map(str, range(1, 102)))}" for x in ("batch", "tiles")), "10,201"),
    ],
    ids=lambda each: each[:30],
)
def test_refused_before_anything_is_written(command, flags, message):
    status, _, error = command(flags)
    assert status == 2 and message in error
    assert [each.name for each in Path().iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("dim", "message"), [("seed", "dim.seed or option.seed"), ("seconds", "dim.seconds")]
)
def test_a_name_with_two_meanings_needs_its_kind(command, model, dim, message):
    proto = onnx.load(model)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = dim
    onnx.save(proto, model)
    assert message in command(f"--vary {dim}=2")[2]
    assert command(f"--vary dim.{dim}=2 --set tiles=8")[0] == 0


def test_a_point_that_fails_is_a_row(command):
    status, out, _ = command("--dim batch=2 --vary tiles=0,8 --vary anchor=h,=SUM(A1)")
    assert status == 0 and "2 points failed" in out
    no_tiles, _, good, no_tensor = rows()[1:]
    assert no_tiles[2:7] == [""] * 5 and "tiles must be" in no_tiles[7]
    assert good[2:] == expected(2, anchors=["h"])
    assert no_tensor[1] == "'=SUM(A1)" and "=SUM(A1)" in no_tensor[7]


def test_a_sweep_without_results_can_be_corrected(command):
    status, _, error = command("--vary tiles=4,8")
    assert status == 2 and "model.onnx: the model leaves dimension 'batch' open" in error
    assert command("--vary batch=2 --set tiles=8")[0] == 0
    assert rows()[1:] == [["2", *expected(2)]]


def test_dask_is_an_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, error = command("--vary batch=1 --scheduler tcp://127.0.0.1:1")
    assert status == 2 and "ipusim[dask]" in error and not Path("out.csv").exists()


def test_importing_loads_nothing_heavy():
    code = "import sys, ipusim.cli; print({'dask', 'distributed', 'matplotlib', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

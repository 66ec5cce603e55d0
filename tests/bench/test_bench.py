import csv
import json
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner

from ipusim import Error, Target, bench, kernels, tilelib
from ipusim.cli.app import app

CHIP = Target.load("c600", tiles=24)
KERNELS = [
    partial(bench.matmul, 33, 70, 45, groups=2),
    partial(bench.matmul, 16, 64, 32, dtype="fp8"),
    partial(bench.matmul, 5, 7, 9, dtype="int32"),
    partial(bench.conv, 9, 6, 8, batch=2, stride=2, groups=2, dtype="float"),
    partial(bench.conv, (7, 10), 3, 16, (2, 5), padding="valid", partials="half"),
    partial(bench.scaled_add, 1001, a=2, b=-3, dtype="float", y_dtype="half"),
    partial(bench.map, "where(x > y, x, -y) + sqrt(z) / 3", 1001),
    partial(bench.map, lambda x, y: np.exp(x) * y, 77, dtype="float"),
    partial(bench.cast, 1001, "half", "fp8"),
    partial(bench.reduce, (3, 500, 2), [1], "square_add", dtype="half"),
    partial(bench.reduce, 500, 0, "maximum"),
    *(
        partial(bench.exchange, name, 30, 12)
        for name in ("p2p", "broadcast", "gather", "scatter", "all-to-all")
    ),
    partial(bench.all_reduce, 1000, 3),
]


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel_agrees_with_numpy_and_its_figures_add_up(kernel):
    result, unchecked = kernel(target=CHIP, check=True), kernel(target=CHIP)
    assert result.agrees and unchecked.agrees is None
    assert result.cycles == unchecked.cycles and result.peak_bytes == unchecked.peak_bytes
    assert sum(cycles.total for _, cycles in result.steps) == result.cycles.total > 0
    assert 0 < result.share_of_peak <= 1 and 0 < result.tile_balance <= 1


def invoked(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_the_check_catches_a_wrong_kernel(monkeypatch):
    right = tilelib.scaled_add_to
    monkeypatch.setattr(tilelib, "scaled_add_to", lambda g, x, y, b, a: right(g, x, y, 1.1 * b, a))
    result = invoked("scaled-add", "--size", 100, "--check")
    assert result.exit_code == 1 and "DIFFERS" in result.stdout


def test_the_check_expects_no_number_where_numpy_has_none(monkeypatch):
    assert all(bench.map(formula, 500, check=True).agrees for formula in ("log(x - 0.25)", "x * 512 * 512"))
    right = tilelib.map
    monkeypatch.setattr(tilelib, "map", lambda g, _, x: right(g, lambda x: np.log(x - 0.25), x))
    result = invoked("map", "log(abs(x - 0.25))", "--size", 500, "--check", "--json")
    assert result.exit_code == 1 and json.loads(result.stdout)["rows"][0]["error"] == 1


def test_the_share_of_peak_is_of_the_advertised_rate():
    result = bench.matmul(2048, 2048, 2048, partials="half")
    assert result.share_of_peak == pytest.approx(2 * 2048**3 / result.seconds / 250e12, rel=0.01)
    assert 0.4 < result.share_of_peak < 0.8


def test_lists_of_sizes_give_a_table_a_csv_and_a_plot(tmp_path):
    flags = ["matmul", "--size", "32,64", "--k", "16", "--dtype", "half,float", "--set", "tiles=8"]
    table = invoked(*flags, "--csv", tmp_path / "out.csv", "--plot", tmp_path / "out.svg").stdout
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    expected = bench.matmul(64, 16, 64, dtype="float", target=Target.load("gc200", tiles=8)).cycles.total
    assert (len(rows), rows[3]["size"], rows[3]["dtype"], rows[3]["cycles"]) == (
        4,
        "64",
        "float",
        str(expected),
    )
    assert f"{expected:,}" in table and "size=64 dtype=float" in (tmp_path / "out.svg").read_text()
    assert json.loads(invoked(*flags, "--json").stdout)["rows"][3]["cycles"]["total"] == expected


@pytest.mark.parametrize(
    "kernel",
    ["conv", "scaled-add", "map", "cast", "reduce", "exchange", "all-reduce", "reduce-scatter", "all-gather"],
)
def test_every_command_works_without_flags(kernel):
    assert "share of peak" in invoked(kernel).stdout


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(bench.matmul, 0, 1, 1), "m must be a whole number"),
        (partial(bench.matmul, 10**6, 1, 10**6), "beyond the limit"),
        (partial(bench.matmul, 8, 8, 8, dtype="hlaf"), "did you mean 'half'"),
        (partial(bench.matmul, 8, 8, 8, dtype="fp8"), "no FP8"),
        (partial(bench.cast, 8, "half", "fp8"), "no FP8"),
        (partial(bench.conv, 8, 6, 8, groups=4), "do not divide"),
        (partial(bench.conv, 2, 6, 8, padding="valid"), "larger than the field"),
        (partial(bench.map, "__import__(os)", 8), "unknown function"),
        (partial(bench.map, "x.real", 8), "cannot contain"),
        (partial(bench.map, "log(x - 1)", 8, check=True), "nothing is left to check"),
        (partial(bench.matmul, 8, 8, 8, partials="int32"), "partials must be half or float"),
        (partial(bench.map, kernels.erf, 8, check=True), "NumPy cannot evaluate"),
        (partial(bench.map, "x +", 8), "cannot read"),
        (partial(bench.map, "x + 9 ** 9 ** 9", 8), "cannot compute"),
        (partial(bench.exchange, "gahter"), "did you mean 'gather'"),
        (partial(bench.exchange, "p2p", 10**9), "IPUs"),
        (partial(bench.all_reduce, 8, 1), "replicas must be"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(Error, match=message):
        call()

import csv
import json
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner

import ipusim
from ipusim import Error, Target, bench, kernels, tilelib
from ipusim.cli.app import app
from ipusim.cli.commands.bench import command
from ipusim.ops import attention
from tests.support.onnx_models import parse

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
    partial(bench.attention, 21, 4, 8, batch=2, queries=5, kv_heads=2, causal=True),
    partial(bench.attention, 21, 2, 8, causal=True, pieces=4, dtype="float"),
    partial(bench.softmax, 3, 2001),
    partial(bench.layer_norm, 50, 33, dtype="float"),
    partial(bench.gather, 500, 7, 31, dtype="int8"),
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


def test_the_check_catches_attention_without_its_scale(monkeypatch):
    monkeypatch.setattr(attention, "attention", partial(attention.attention, scale=1.0))
    assert bench.attention(16, 1, 4, target=CHIP, check=True).agrees is False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "text", "options"),
    [
        (partial(bench.softmax, 40, 300), "(float16[40, 300] x) => (y) { y = Softmax(x) }", {}),
        (
            partial(bench.layer_norm, 40, 300),
            "(float16[40, 300] x, float16[300] g, float16[300] b) => (y) { y = LayerNormalization(x, g, b) }",
            {},
        ),
        (
            partial(bench.gather, 900, 40, 30),
            "(float16[900, 40] table, int64[30] i) => (y) { y = Gather(table, i) }",
            {},
        ),
        (
            partial(bench.attention, 32, 2, 16, partials="half", memory_proportion=0.002),
            "(float16[2, 32, 16] q, float16[2, 32, 16] k, float16[2, 32, 16] v) => (y) {"
            "c = Constant <value_float = 0.25> ()  h = CastLike(c, q)  a = Mul(q, h)"
            "t = Transpose <perm = [0, 2, 1]> (k)  s = MatMul(a, t)  p = Softmax(s)  y = MatMul(p, v) }",
            {"partials": "half", "memory_proportion": 0.002},
        ),
        (
            partial(bench.attention, 32, 4, 8, kv_heads=2, causal=True, pieces=2),
            "(float16[1, 4, 32, 8] q, float16[1, 2, 32, 8] k, float16[1, 2, 32, 8] v) => (y)"
            "{ y = Attention <is_causal = 1> (q, k, v) }",
            {"attention_pieces": 2},
        ),
    ],
)
def test_a_layer_costs_what_it_does_in_a_model(kernel, text, options):
    model = ipusim.compile(parse(text, opset=23), target=CHIP, **options).profile()
    steps = [step for step in model.steps if not step.kind.startswith("stream")]
    result = kernel(target=CHIP)
    assert [x.total for _, x in result.steps] == [step.executions * step.cycles.total for step in steps]
    assert result.flops == sum(op.flops for op in model.ops)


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


@pytest.mark.parametrize("kernel", sorted(command.commands.keys() - {"matmul"}))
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
        (partial(bench.attention, 10**6), "the scores would have the shape"),
        (partial(bench.attention, 8, kv_heads=5), "cannot share"),
        (partial(bench.attention, 8, queries=9, causal=True), "no more queries"),
        (partial(bench.attention, 8, pieces=9), "as many queries"),
        (partial(bench.softmax, 8, 8, dtype="int32"), "half and float"),
        (partial(bench.layer_norm, 8, 0), "size must be"),
        (partial(bench.gather, 2**31, 1, 1), "32 bits"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(Error, match=message):
        call()

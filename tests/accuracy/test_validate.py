import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from ipusim import Target, bench
from ipusim.accuracy import Measurement, errors_by_kind, read_measurements, validate
from ipusim.cli.app import app

PUBLISHED = {row.id: row for row in read_measurements()}
# The median and the 90th percentile, just above what docs/accuracy.md reports.
CEILINGS = {
    "matmul": (0.01, 0.03),
    "elementwise": (0.01, 0.02),
    "exchange": (0.025, 0.17),
    "link": (0.02, 0.22),
    "host": (0.01, 0.03),
    "collective": (0.06, 0.18),
    "reduce": (0.025, 0.04),
    "conv": (0.07, 0.34),
    "model": (0.15, 0.2),
}
PAGE = (Path(__file__).parents[2] / "docs" / "accuracy.md").read_text("utf-8")
# How the line of each scored model starts.
MODELS = {
    "bytemlperf/resnet50-torch-fp32/fp16/b4": "ResNet-50, half, batch 4 ",
    "poprt/resnet50/b80": "ResNet-50, half, batch 80 ",
    "poprt/bert_base/b16": "BERT-base, half, batch 16 ",
}


def documented(start):
    """The cells of the first line of a table that starts so, after its name and its chip."""
    line = next(line for line in PAGE.splitlines() if line.startswith(f"| {start}"))
    return [cell.strip() for cell in line.split("|")[3:-1]]


def number(cell):
    return float(re.match(r"[+-]?[\d,.]+", cell)[0].replace(",", ""))


def assert_documented(start, comparison, scale=1):
    """`scale` takes the row's unit to the page's."""
    measured, prediction, error, fits = documented(start)
    assert number(measured) == pytest.approx(comparison.row.value * scale, rel=0.001)
    assert number(prediction) == pytest.approx(comparison.predicted * scale, rel=0.01)
    assert number(error) == pytest.approx(100 * comparison.error, abs=1)
    assert fits == ("yes" if comparison.fits else "no")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind == "conv")) for kind in CEILINGS]
)
def test_the_error_of_each_kind_is_as_documented_and_gets_no_worse(kind):
    comparisons = validate(row for row in PUBLISHED.values() if (row.kind, row.use) == (kind, "score"))
    errors = errors_by_kind(comparisons)[kind]
    assert not errors.unpredicted
    assert errors.median <= CEILINGS[kind][0] and errors.percentile90 <= CEILINGS[kind][1]
    if kind == "model":
        assert errors.worst < 0.2 and all(each.fits for each in comparisons)
        for each in comparisons:
            assert_documented(MODELS[each.row.id], each)
    else:
        rows, *figures = map(number, documented(f"`{kind}`"))
        assert rows == errors.rows
        assert figures == pytest.approx([100 * errors.median, 100 * errors.percentile90], rel=0.05, abs=0.1)


def test_the_error_on_a_third_of_the_convolutions_gets_no_worse():
    rows = [row for row in PUBLISHED.values() if (row.kind, row.use) == ("conv", "score")]
    errors = errors_by_kind(validate(rows[::3]))["conv"]
    assert not errors.unpredicted and errors.median <= 0.06 and errors.percentile90 <= 0.38


def test_every_scored_kind_has_a_ceiling():
    assert {row.kind for row in PUBLISHED.values() if row.use == "score"} == set(CEILINGS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "start"), [("fp8", "ViT, FP8:"), ("fp8_weights_fp16_compute", "ViT, FP8 weights")]
)
def test_the_vit_takes_the_memory_that_it_took_on_a_c600(precision, start):
    [comparison] = validate([PUBLISHED[f"vit-c600/model/{precision}/mean_tile_memory"]])
    assert comparison.fits and abs(comparison.error) < 0.15
    assert_documented(start, comparison)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "start", "period", "ceiling"),
    [("bert", "BERT-large training", "block", 0.2), ("resnet", "ResNet-50 training", "epoch", 0.45)],
)
def test_the_step_time_of_mlperf_training_is_as_documented(job, start, period, ceiling):
    row = PUBLISHED[f"mlperf/v2.0/{job}/pod16"]
    [comparison] = validate([row])
    steps = row.workload[f"samples_per_{period}"] / row.workload["global_batch"]
    assert abs(comparison.error) < ceiling
    assert_documented(start, comparison, scale=1000 / steps)


def predicted(row, **changes):
    return validate([replace(row, **changes)])[0].predicted


def test_a_prediction_ignores_the_id_the_value_the_use_and_the_source():
    row = PUBLISHED["jia/conv/alexnet/conv3/b1"]
    assert predicted(row) == predicted(row, id="x", value=None, use="context", source="")


def test_a_prediction_is_the_benchmark_in_the_unit_of_the_row():
    workload = {"op": "matmul", "m": 100, "k": 200, "n": 300, "dtype": "float", "tiles": 64, "clock_hz": 2e9}
    row = Measurement("ours", "bow", "matmul", workload, "cycles", None, "cycles")
    cycles = bench.matmul(100, 200, 300, dtype="float", target=Target.load("bow", tiles=64)).cycles.total
    assert predicted(row) == cycles
    assert predicted(row, metric="time", unit="ns") == pytest.approx(cycles / 2)
    assert predicted(row, metric="throughput", unit="GFLOP/s") == pytest.approx(
        2 * 100 * 200 * 300 * 2 / cycles
    )


@pytest.mark.parametrize(
    ("id", "one", "other"),
    [
        ("jia/exchange/gather/latency/t76", {"tiles": 50.0}, {"tiles": 50}),
        (
            "jia/conv/alexnet/conv3/b1",
            {"padding": "valid"},
            {"padding_lower": [0, 0], "padding_upper": [0, 0]},
        ),
        ("poprt/bert_base/b16", {"model": "mlp", "precision": "fp16"}, {"model": "mlp"}),
    ],
)
def test_two_ways_to_write_a_workload(id, one, other):
    row = PUBLISHED[id]
    keys = {key: value for key, value in row.workload.items() if key != "sequence"}
    assert predicted(row, workload=keys | one) == predicted(row, workload=keys | other) > 0


@pytest.mark.parametrize(
    ("changes", "keys", "reason"),
    [
        ({"target": "gc3"}, {}, "unknown target"),
        ({"unit": "GB/s"}, {}, "unknown unit"),
        ({"metric": "latancy"}, {}, "did you mean 'latency'"),
        ({}, {"pattern": "ring"}, "unknown pattern"),
        ({}, {"tiles": "many"}, "'tiles' is 'many'"),
        ({}, {"tiles": 0}, "tiles must be"),
        ({}, {"tiles": 10**9}, "fewer than"),
        ({}, {"topology": "ladder100000"}, "IPUs"),
        ({}, {"clock_hz": -1}, "clock_hz"),
        ({}, {"model": "resnet51"}, "did you mean 'resnet50'"),
    ],
)
def test_a_row_that_cannot_be_predicted_says_why(changes, keys, reason):
    row = PUBLISHED["jia/exchange/gather/latency/t76"]
    [comparison] = validate([replace(row, workload=row.workload | keys, **changes)])
    assert comparison.predicted is None and reason in comparison.reason


def test_the_command_prints_a_table_json_and_a_plot(tmp_path):
    file, plot = tmp_path / "ours.csv", tmp_path / "plot.svg"
    workload = '"{""pattern"": ""gather"", ""tiles"": 1000, ""message_bytes"": 400}"'
    lines = [f"[bold],gc2,$x_$,{workload},cycles,50000,cycles", "b,gc2,conv,{},time,1,us"]
    file.write_text("\n".join(["id,target,kind,workload,metric,value,unit", *lines]))

    def printed(*flags):
        return CliRunner().invoke(app, ["validate", str(file), *flags], catch_exceptions=False).stdout

    first, second = json.loads(printed("--json"))["rows"]
    assert (first["id"], first["measured"], second["predicted"]) == ("[bold]", 50000, None)
    assert first["predicted"] == pytest.approx(100_000, rel=0.01)
    assert "[bold]" in printed("--plot", str(plot)) and "predicted, cycles" in plot.read_text()
    faster = json.loads(printed("--json", "--set", "exchange_bytes_per_cycle=8"))
    assert faster["kinds"]["$x_$"]["median"] < 0.01

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from ipusim import Target, bench
from ipusim.accuracy import Measurement, read_measurements, validate, validate_left_out
from ipusim.cli.app import app

PUBLISHED = {row.id: row for row in read_measurements()}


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


def test_leaving_out_changes_only_rows_that_were_fitted():
    rows = [PUBLISHED["vit-c600/cast/q"], PUBLISHED["jia/exchange/broadcast/latency/t1216"]]
    fitted, left_out = ([x.predicted for x in check(rows)] for check in (validate, validate_left_out))
    assert fitted[0] == left_out[0] and fitted[1] != left_out[1]
    printed = CliRunner().invoke(app, ["validate", "--left-out", "--json", "--only", rows[1].id]).stdout
    assert json.loads(printed)["rows"][0]["predicted"] == left_out[1]
    assert CliRunner().invoke(app, ["validate", "--left-out", "--set", "tiles=4"]).exit_code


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

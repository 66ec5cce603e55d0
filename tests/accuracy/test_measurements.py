import csv
import io

import pytest

from ipusim import Error
from ipusim.accuracy import Measurement, read_measurements

HEADING = ["id", "target", "kind", "use", "workload", "metric", "value", "unit", "source"]
ROW = ["a", "gc2", "host", "score", '{"tiles": 2, "ipus": 1}', "latency", "8.5", "us", "ours; rack 2"]
EXPECTED = Measurement(
    "a", "gc2", "host", {"tiles": 2, "ipus": 1}, "latency", 8.5, "us", "score", "ours; rack 2"
)


def table(*rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read(tmp_path, contents):
    (tmp_path / "m.csv").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_measurements(tmp_path / "m.csv")


@pytest.mark.parametrize(
    "contents",
    [
        table(HEADING, ROW, lineterminator="\n"),
        "\ufeff" + table(HEADING, ROW, quoting=csv.QUOTE_ALL),
        table(HEADING, ROW, delimiter=";"),
        table(HEADING, ROW, delimiter="\t", lineterminator="\r"),
        table(["Our measurements"], [], [f" {x.title()} " for x in HEADING], [""] * 9, [*ROW, "", ""], []),
        table(HEADING[::-1], ROW[::-1]),
        table(HEADING, [cell.replace("8.5", "8,5") for cell in ROW], delimiter=";"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, contents):
    assert read(tmp_path, contents) == [EXPECTED]


def changed(**cells):
    return table(HEADING, (dict(zip(HEADING, ROW, strict=True)) | cells).values())


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "no line has the column names"),
        (table(HEADING), "no rows"),
        (table(HEADING[1:], ROW[1:]), "column named 'id'"),
        (changed(value="8,500"), "line 2: the value '8,500'"),
        (changed(value="8,5") + table(ROW), "line 2: the value '8,5'"),
        (changed(value="nan"), "plain number"),
        (changed(workload="{tiles: 2}"), "not JSON"),
        (changed(workload="[2]"), "JSON object"),
        (changed(use="scored"), "did you mean 'score'"),
        (changed(kind="exchange."), "line 2: unknown kind 'exchange.'; did you mean 'exchange'"),
        (changed(kind="hots"), "did you mean 'host'"),
        (changed(unit=""), "no unit"),
        (table(HEADING, [*ROW, "more"]), "10 cells for 9 columns"),
        (changed().encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, contents, message):
    with pytest.raises(Error, match=message):
        read(tmp_path, contents)


def test_one_plain_decimal_comma_settles_the_others(tmp_path):
    rows = ([cell.replace("8.5", value) for cell in ROW] for value in ("1,258", "0,094", "12"))
    assert [row.value for row in read(tmp_path, table(HEADING, *rows, delimiter=";"))] == [1.258, 0.094, 12]


def test_a_kind_may_be_a_label_of_ones_own(tmp_path):
    assert read(tmp_path, changed(kind="rack 2"))[0].kind == "rack 2"


def test_every_published_row_has_a_source_and_an_id_of_its_own():
    rows = read_measurements()
    assert all(row.source and row.value is not None for row in rows)
    assert len({row.id for row in rows}) == len(rows)

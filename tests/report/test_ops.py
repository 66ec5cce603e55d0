"""The table of operations."""

import csv

import pytest

import ipusim
from ipusim.profile.words import size
from tests.support import faults
from tests.support.pages import column, numbers, saved_csv
from tests.support.shards import two_stages

pytestmark = pytest.mark.slow


def compiled(names):
    model = faults.mlp([8] * (len(names) + 1), 2, names)
    for node in model.graph.node[1::2]:
        node.name = f"tanh_of_{node.input[0]}".replace("/", "_")
    return ipusim.compile(model, target=ipusim.Target.load("gc200", tiles=4)).profile()


def names(page):
    return [text.splitlines()[0] for text in column(page, "ops", "name", "tr:not(.group)")]


def test_a_modules_name_finds_exactly_its_ops(visit):
    ops = ["h/1/mlp/up", "h/1/attn/q", "h/10/mlp/up", "h/1x/mlp/up", "mlp/up", "head/h_1"]
    page = visit(compiled(ops), "#ops?ops.group=module")
    assert page.is_hidden("#ops-modules")
    for query, found in {
        "h/1": ops[:2],
        "h.1.": ops[:2],
        "h/1/mlp": ops[:1],
        "mlp": ["mlp/up"],  # a whole path comes before a part of one
        "attn": ops[1:2],
        "h/1 UP": ops[:1],
        "of_h_1_": ["tanh_of_h_1_mlp_up", "tanh_of_h_1_attn_q"],
        "(": [],
    }.items():
        page.fill("#ops-filter", query)
        assert {row["name"] for row in saved_csv(page, "ops")} == set(found)
    page.fill("#ops-filter", "h/1")
    assert sorted(names(page)) == sorted(ops[:2])
    assert sorted(x.split()[0] for x in column(page, "ops", "name", "tr.group")) == ["h/1/attn", "h/1/mlp"]


def test_no_module_is_guessed(visit):
    page = visit(compiled(["fc1", "fc10"]))
    assert "records no modules" in page.inner_text("#ops")
    assert page.locator("#ops-grouping option").all_inner_texts() == ["type", "nothing"]
    page.fill("#ops-filter", "fc1 matmul")
    assert names(page) == ["fc1"]


def test_groups_add_up_and_the_slowest_op_is_first_even_off_the_critical_path(visit, profile):
    page = visit(profile)
    groups = [name.rpartition(" ")[0] for name in column(page, "ops", "name", "tr.group")]
    for group, cycles in zip(groups, numbers(column(page, "ops", "busy cycles", "tr.group")), strict=True):
        assert cycles == sum(op.busy_cycles for op in profile.ops if (op.layer or "(no module)") == group)
    assert sum(numbers(column(page, "ops", "critical path", "tr.group"))) == profile.cycles.total
    shares = [float(share[:-1]) for share in column(page, "ops", "share", "tr.group")]
    assert sum(shares) == pytest.approx(100, abs=0.05 * len(shares))

    page.select_option("#ops-grouping", "nothing")
    slowest = sorted(profile.ops, key=lambda op: -op.busy_cycles)
    assert names(page) == [op.name for op in slowest]
    assert slowest != sorted(slowest, key=lambda op: -op.cycles.total)


def test_the_csv_has_what_is_shown(visit, profile, tmp_path):
    page = visit(profile, "#ops?ops.filter=matmul&ops.sort=exchange")
    saved = saved_csv(page, "ops")
    assert [row["name"] for row in saved] == names(page)

    profile.save_csv(tmp_path / "ops.csv")
    with open(tmp_path / "ops.csv", newline="") as file:
        expected = [row for row in csv.DictReader(file) if row["type"] == "MatMul"]
    by_op = {(row["name"], row["added_by"]): row for row in saved}
    assert len(saved) == len(expected)
    for row in expected:
        assert list(by_op[row["name"], row["added_by"]].items()) == list(row.items())


def test_shards_are_added_up(visit):
    profile = two_stages(4)
    page = visit(profile, "#ops?ops.filter=product&ops.group=type")
    assert column(page, "ops", "memory") == 2 * [size(profile.op("product").memory_bytes)]
    facts = page.inner_text("#step-facts")
    assert "IPUs 4-7" in facts and "each of 4 shards" in facts

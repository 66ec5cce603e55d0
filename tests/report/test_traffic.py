"""The views Traffic and Roofline."""

import pytest

import ipusim
from ipusim.profile.words import size
from tests.support import faults
from tests.support.pages import column, numbers, picture, reload, saved_csv
from tests.support.shards import two_stages

pytestmark = pytest.mark.slow


def test_the_host_and_the_all_reduces_are_listed_by_tensor(visit, profile):
    page = visit(profile, "#traffic")
    totals = dict(zip(column(page, "kinds", "kind"), numbers(column(page, "kinds", "cycles")), strict=True))
    assert totals["host"] == sum(x.cycles.total for x in profile.traffic if x.kind == "host") > 0
    for phase in ("host", "link", "exchange"):
        assert numbers(column(page, "kinds", f"in {phase}")[-1:]) == [getattr(profile.cycles, phase)]

    page.click("#kinds-table tr:has-text('collectives')")
    page.fill("#traffic-filter", "w1")
    reload(page)
    [listed] = (x for x in profile.traffic if x.kind == "collectives" and x.tensor.endswith("w1"))
    assert column(page, "traffic", "tensor") == [f"{listed.tensor}\n{listed.reason}"]
    assert column(page, "traffic", "bytes") == [size(4 * 256 * 256)]
    assert numbers(column(page, "traffic", "busy cycles")) == [listed.busy_cycles]
    page.click("#traffic-table tbody tr")
    assert profile.steps[listed.step].name in page.inner_text("#step-title")

    page = visit(profile, "#traffic?traffic.kind=host&traffic.sort=tensor")
    streams = sorted((x.tensor, x.bytes) for x in profile.traffic if x.kind == "host")
    assert [(row["tensor"], int(row["bytes"])) for row in saved_csv(page, "traffic")] == streams


def test_the_matrix_has_a_group_of_shards_as_one_place(visit):
    profile = two_stages(4)
    cells = visit(profile).locator("#traffic-matrix tbody tr >> nth=0").locator("td")
    sent = profile.link_bytes[:4]
    assert cells.all_inner_texts()[:2] == [size(sent[:, :4].sum()), size(sent[:, 4:].sum())]


def test_the_roofline_by_keyboard(visit):
    chip = ipusim.Target.load("gc200", tiles=16)
    profile = ipusim.compile(faults.mlp([64, 256, 32], 8), target=chip, offload_weights=True).profile()
    page = visit(profile, "#roofline", width=1280)
    assert page.eval_on_selector("#roofline-table .scroll", "box => box.scrollWidth <= box.clientWidth")
    for phase in ("host", "streaming memory"):  # which every view keeps apart, as the summary does
        assert numbers(column(page, "kinds", f"in {phase}")[-1:]) == [profile.phases[phase]]
        assert all(phase in page.inner_text(f"#{view}-legend") for view in ("timeline", "ops"))
    limits = dict(zip(column(page, "roofline", "name"), column(page, "roofline", "bound by"), strict=True))
    assert (limits["layer1/fc"], limits["x"]) == ("streaming memory", "host")
    assert page.inner_text("#roofline-title") == "MatMul layer0/fc"

    first = picture(page, "#roofline-streaming")
    page.press("#roofline-streaming", "ArrowRight")
    assert picture(page, "#roofline-streaming") != first
    reload(page)
    [op] = (op for op in profile.roofline.ops if op.name == "layer1/fc")
    assert page.inner_text("#roofline-title") == "MatMul layer1/fc"
    assert f"{op.share:.1%} of the streaming memory roof" in page.inner_text("#roofline-facts")
    page.press("#roofline-exchange", "Enter")
    assert "w1" in page.inner_text("#step-title")

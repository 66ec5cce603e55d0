"""The page with two profiles side by side."""

from pathlib import Path

import pytest

import ipusim
from ipusim.profile import diff, save_diff
from tests.support import faults
from tests.support.decoders import tiny_decoder
from tests.support.pages import column, numbers, reload, saved_csv, travel

pytestmark = pytest.mark.slow


@pytest.fixture
def compare(visit, tmp_path):
    def compare(before, after, address="", **more):
        save_diff(before, after, tmp_path, **more)
        return visit(tmp_path / "diff.html", address)

    return compare


def summed(page, table, side):
    return sum(float(row[side] or 0) for row in saved_csv(page, table))


def test_two_profiles_and_their_differences(compare):
    model, chip = faults.mlp([256] * 4, 8, faults.HOSTILE), ipusim.Target.load(tiles=4, tile_bytes=200_000)
    before, after = (ipusim.compile(model, target=chip, ipus=n).profile() for n in (1, 2))
    page = compare(before, after, "#diff_ops?ops.group=nothing&ops.measure=cycles", labels=faults.HOSTILE[:2])
    assert "Does not fit" in page.inner_text("#before") and "Fits" in page.inner_text("#after")
    assert faults.HOSTILE[0] in page.inner_text("#before") and not page.locator("img").count()
    assert page.locator("#settings td").all_inner_texts() == ["ipus", "1", "2"]
    assert f"Gone: {before.findings[0].title}" in page.inner_text("#summary")
    assert set(faults.HOSTILE) < set(column(page, "ops", "name"))
    changes = [x.delta for x in diff(before, after).cycles_by_op]
    assert [abs(x) for x in numbers(column(page, "ops", "change")) if x] == list(map(abs, changes))
    for side, profile in (("before", before), ("after", after)):
        assert summed(page, "categories", side) == profile.peak_bytes.max()
        assert summed(page, "phases", side) == profile.cycles.total

    page.press("#after-ipus button >> nth=1", "Enter")
    page.press("#after-tiles", "End")
    page.click("#traffic-measure button:has-text('Bytes')")
    page.fill("#traffic-filter", "links")
    reload(page)
    tiles = page.inner_text("#tile-change")
    assert (
        f"{before.peak_bytes[0, 3]:,} bytes before, on IPU 0; {after.peak_bytes[1, 3]:,} bytes after" in tiles
    )
    assert summed(page, "traffic", "after") == after.link_bytes.sum()
    travel(page, -1)
    assert page.input_value("#traffic-filter") == ""


def test_unlike_jobs_are_compared_by_the_sample(compare):
    released = ipusim.Profile.load(Path(__file__).parents[1] / "released/profile_training.json")
    other = ipusim.compile(faults.mlp([16, 16], 32), target=ipusim.Target.load("bow", tiles=8)).profile()
    page = compare(released, other, "#diff_ops?ops.measure=cycles")
    assert page.locator(".caveat").count() == 3 and "bow" in page.inner_text("#settings")
    for side, profile in (("before", released), ("after", other)):
        assert summed(page, "ops", side) == pytest.approx(1e6 / profile.throughput)
    assert "The profile before records no modules" in page.inner_text("#diff_ops")


def test_decoders_have_both_programs(compare):
    before, after = (tiny_decoder(ipus=n).profile() for n in (1, 2))
    page = compare(before, after)
    assert f"{after.tokens_per_second:,.1f}" in page.inner_text("#speeds tr:has-text('tokens/s')")
    assert summed(page, "phases", "after") == after.decode.cycles.total
    page.click("#programs button:has-text('prefill')")
    assert summed(page, "phases", "after") == after.prefill.cycles.total

"""The report as a whole."""

from pathlib import Path

import numpy as np
import pytest

import ipusim
from ipusim import tile
from ipusim.profile.words import duration
from tests.support import faults
from tests.support.decoders import tiny_decoder
from tests.support.pages import column, reload, saved_csv, settle

pytestmark = pytest.mark.slow

AWKWARD = "a#b&c=%2F+\"d\",'é模😀'/?e"  # for an address and for a CSV file

# The texts whose contrast with what is behind them is under 4.5, by the formula of WCAG 2.
FAINT_TEXTS = """() => {
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (pixel.fillStyle of colours) pixel.fillRect(0, 0, 1, 1);
    const linear = (x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data].map((x) => linear(x / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (x) => (x ? [...behind(x.parentElement), getComputedStyle(x).backgroundColor] : []);
  const hasText = (x) => [...x.childNodes].some((node) => node.data?.trim()) && x.checkVisibility();
  return [...document.body.querySelectorAll("*")].filter(hasText).filter((x) => {
    const ratio = luminance(behind(x)) / luminance([...behind(x), getComputedStyle(x).color]);
    return Math.max(ratio, 1 / ratio) < 4.5;
  }).map((x) => x.textContent);
}"""


def test_the_verdict(visit, profile):
    data = profile.to_dict()
    page = visit(profile)
    text = page.inner_text("#summary")
    for number in (*data["cycles"].values(), np.max(data["tiles"]["peak_bytes"])):
        assert f"{number:,}" in text
    assert "Fits" in text and f"{data['throughput']:,.1f}" in text
    titles = page.locator(".finding h3:visible").all_inner_texts()
    assert titles == [finding["title"] for finding in data["findings"][:3]]


def test_a_decoder_shows_both_rates_and_links_its_programs(visit, report_of):
    both = tiny_decoder(ipus=2).profile()
    page = visit(both)
    for link, shown in (("#first-token a", both.decode), ("#tokens-per-second a", both.prefill)):
        assert duration(both.first_token_seconds) in page.inner_text("#first-token")
        assert f"{both.tokens_per_second:,.1f}" in page.inner_text("#tokens-per-second")
        assert "Limited by IPUs waiting for each other" in page.inner_text("#first-token")
        assert f"{shown.cycles.total:,} cycles" in page.inner_text("#time")
        with page.expect_navigation():
            page.click(link)
        page.wait_for_selector("body[data-ready]")
    assert page.url == report_of(both).as_uri()


def test_names_stay_text(visit):
    name = faults.HOSTILE[0]
    model = faults.mlp([2048, 2048, 8, 8, 8], 8, [*faults.HOSTILE, AWKWARD])
    page = visit(ipusim.compile(model, target=ipusim.Target.load("gc200", tiles=16)).profile())
    assert all(each in page.inner_text("#ops-table") for each in faults.HOSTILE)
    assert "Does not fit" in page.inner_text("#fits")
    for view in ("summary", "memory", "timeline", "program"):
        assert name in page.inner_text(f"#{view}")
    page.hover("#timeline-chart", position={"x": 690, "y": 60})
    assert name in page.inner_text("#tooltip") and not page.locator("img").count()

    page.fill("#ops-filter", "=1+1")
    assert {row["name"] for row in saved_csv(page, "ops")} == {"'=1+1"}

    page.fill("#ops-filter", AWKWARD)
    page.click("#ops-table tr.group")
    reload(page)
    assert page.input_value("#ops-filter") == AWKWARD and not column(page, "ops", "name", "tr:not(.group)")
    assert [row["name"] for row in saved_csv(page, "ops")] == [AWKWARD]


def test_a_program_with_no_steps(visit):
    page = visit(ipusim.Profile.of(tile.Graph(ipusim.Target.load("gc200", tiles=1))), "#timeline?step=0")
    assert page.inner_text("#ops-total").startswith("0 ops, 0 cycles")
    page.press("#timeline-chart", "ArrowRight")
    page.click("#zoom-in")
    assert page.is_hidden("#step")


def test_a_profile_of_the_first_release(visit):
    old = ipusim.Profile.load(Path(__file__).parents[1] / "released/profile_training.json")
    page = visit(old)
    assert page.inner_text("#ops-total").startswith(f"{len(old.ops)} ops, {old.cycles.total:,} cycles")
    copies = [name for name in column(page, "roofline", "name") if name.startswith("IpuCopy")]
    assert len(set(copies)) == len(copies) == 2


def test_the_colours_follow_the_system(visit, profile):
    page = visit(profile)

    def look():
        assert not page.evaluate(FAINT_TEXTS)
        canvases = page.eval_on_selector_all("canvas:visible", "all => all.map((x) => x.toDataURL())")
        return [page.evaluate("getComputedStyle(document.documentElement).backgroundColor"), *canvases]

    light = look()
    page.emulate_media(color_scheme="dark")
    settle(page)
    assert all(before != after for before, after in zip(light, look(), strict=True))


def test_a_phone_needs_no_scrolling_sideways(visit, profile):
    assert visit(profile, width=390).evaluate("document.documentElement.scrollWidth") <= 390


def test_bert_large_on_eight_ipus_stays_small(visit, report_of, monkeypatch):
    monkeypatch.delenv("IPUSIM_VERIFY")  # it would double the time
    options = {"ipus": 8, "pipeline": True, "accumulation": 256, "precision": "half"}
    profile = ipusim.compile("example:bert-large", optimizer=ipusim.optim.Adam(), **options).profile()
    page = visit(profile)
    assert report_of(profile).stat().st_size < 15e6
    page.click("#memory-ipus button >> nth=7")
    assert f"{profile.peak_bytes[7].max():,}" in page.inner_text("#memory")
    page.select_option("#ops-grouping", "nothing")
    assert f"{len(profile.ops):,} ops" in page.inner_text("#ops-total")
    assert page.locator("*").count() < 15_000  # what keeps it responsive

    page.set_viewport_size({"width": 1280, "height": 900})
    page.click("#ops-table tr:has-text('Show more')")
    heights = page.eval_on_selector_all("#ops-table tbody tr", "all => all.map((row) => row.offsetHeight)")
    assert len(heights) > 300 and max(heights) < 100  # two lines of name, and two of notes
    assert page.eval_on_selector("#ops-table .scroll", "box => box.scrollWidth <= box.clientWidth")

"""The report in headless Chromium, from a file, with the network off."""

import numpy as np
import pytest

import ipusim
from ipusim import tile
from ipusim.profile.records import LOADED_STATE
from ipusim.profile.words import duration, size
from tests.support import faults
from tests.support.decoders import tiny_decoder
from tests.support.pages import numbers
from tests.support.shards import two_stages

pytestmark = pytest.mark.slow


def column(page, table, number, rows="tr"):
    return page.locator(f"{table} tbody {rows} td:nth-child({number})").all_inner_texts()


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


def test_memory_and_liveness(visit, profile):
    page = visit(profile)
    page.click("#memory-ipus button >> nth=0")
    page.click("#memory-map", position={"x": 5, "y": 13})
    assert page.input_value("#tile-number") == "0"
    page.fill("#tile-number", "700")
    page.press("#tile-number", "Enter")
    held = profile.tile(0, 700)
    assert f"needs {held.peak_bytes:,} bytes" in page.inner_text("#tile-title")
    assert sum(numbers(column(page, "#tile-variables", 2))) == held.live_bytes.max()

    page.check("#tile-all")
    while (closed := page.locator("#tile-variables tr[aria-expanded=false]")).count():
        closed.first.click()
    rows = "tr:not([aria-expanded]):not([title='code and stack'])"
    shown = zip(
        column(page, "#tile-variables", 4, rows),
        numbers(column(page, "#tile-variables", 2, rows)),
        strict=True,
    )
    expected = zip(profile.addresses(0, 700).tolist(), held.variable_bytes.tolist(), strict=True)
    assert sorted((int(address, 16), count) for address, count in shown) == sorted(
        x for x in expected if x[1]
    )

    page.hover("#memory-chart", position={"x": 400, "y": 100})
    number = int(page.inner_text("#tooltip").split(":")[0].removeprefix("Tile "))
    assert f"weights: {size(profile.tile(0, number).categories['weights'])}" in page.inner_text("#tooltip")

    page.click("#liveness-scope button >> nth=0")
    assert page.inner_text("#liveness-title").startswith(
        f"{held.live_bytes.max():,} bytes are live at the peak"
    )
    page.click("#liveness-chart", position={"x": 69, "y": 100})
    assert page.inner_text("#liveness-title").startswith(f"{held.live_bytes[0]:,} bytes")


def test_the_timeline_and_a_steps_tiles(visit, profile):
    step = max((x for x in profile.steps if x.origin.name == "layer3/fc"), key=lambda x: x.cycles.total)
    page = visit(profile)
    page.select_option("#ops-grouping", "nothing")
    page.fill("#ops-filter", "layer3/fc matmul")
    page.click("#ops-table tr:has(td:text-is('MatMul')):not(:has-text('_grad'))")
    assert f"{step.cycles.total:,} (compute {step.cycles.compute:,}" in page.inner_text("#step-facts")
    assert step.moves[0].reason in page.inner_text("#step-facts")
    page.click("#step-next")
    title = page.inner_text("#step-title")
    page.click("#step-previous")
    page.click("#timeline-chart", position={"x": 690, "y": 150})  # the middle of IPU 1
    assert title != page.inner_text("#step-title") == f"Step {step.name} (compute)"
    assert f"stage 1\nMatMul layer3/fc\nstep {step.name}" in page.inner_text("#tooltip")

    page.hover("#step-cycles", position={"x": 200, "y": 60})
    lines, tiles = page.inner_text("#tooltip").splitlines(), profile.step_tiles(step)
    counts = [
        each[1, int(lines[0].split()[1])]
        for each in (tiles.compute_cycles, tiles.received_bytes, tiles.sent_bytes)
    ]
    assert numbers(line.split()[0] for line in lines[1:]) == counts

    def picture():
        return page.eval_on_selector("#timeline-chart", "canvas => canvas.toDataURL()")

    page.click("#zoom-all")
    whole = picture()
    page.click("#zoom-in")
    zoomed = picture()
    chart = page.locator("#timeline-chart")
    chart.drag_to(chart, source_position={"x": 600, "y": 60}, target_position={"x": 400, "y": 60})
    assert len({whole, zoomed, picture()}) == 3
    page.click("#zoom-out")
    assert picture() == whole


def test_traffic_and_program(visit, profile):
    page = visit(profile)
    cell = page.locator("#traffic-matrix tbody tr >> nth=0").locator("td >> nth=2")
    assert cell.get_attribute("title") == f"{profile.link_bytes[0, 1]:,} bytes"
    assert "layer1/tanh is made on IPU 0" in page.inner_text("#traffic-moves")
    page.click("#traffic-kinds button:has-text('Operands')")
    assert "needs each part of" in page.inner_text("#traffic-moves")

    steady = page.locator("#program-tree summary:has-text('steady state')")
    assert f"{profile.pipeline_cycles['steady state']:,} cycles" in steady.inner_text()
    steady.click()
    page.click("#program-tree summary:has-text('stage 1') >> visible=true")
    page.click("#program-tree summary:has-text('MatMul layer2/fc') >> nth=0")
    page.click("#program-tree .step >> nth=0")
    assert page.inner_text("#step-title") == "Step layer2/fc (compute)"


def test_offloaded_state_is_among_the_categories(visit):
    options = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.Adam(), "offload_state": True}
    target = ipusim.Target.load("gc200", tiles=16)
    profile = ipusim.compile(faults.mlp([512, 512], 2), target=target, **options).profile()
    assert LOADED_STATE in profile.worst_tile.categories
    page = visit(profile)
    assert LOADED_STATE in page.inner_text("#memory-legend").splitlines()
    assert LOADED_STATE in page.inner_text("#liveness-legend").splitlines()


def test_names_stay_text(visit):
    profile = ipusim.compile(
        faults.mlp([2048, 2048, 8, 8], 8, faults.HOSTILE), target=ipusim.Target.load("gc200", tiles=16)
    ).profile()
    page = visit(profile)
    assert all(name in page.inner_text("#ops-table") for name in faults.HOSTILE)
    assert "Does not fit" in page.inner_text("#fits")
    for view in ("summary", "memory", "timeline", "traffic", "program"):
        assert faults.HOSTILE[0] in page.inner_text(f"#{view}")
    page.hover("#timeline-chart", position={"x": 690, "y": 60})
    assert faults.HOSTILE[0] in page.inner_text("#tooltip") and not page.locator("img").count()


def test_tile_programs(visit):
    page = visit(ipusim.Profile.of(tile.Graph(ipusim.Target.load("gc200", tiles=1))))
    assert page.inner_text("#ops-total") == "0 ops, 0 cycles on the critical path"
    page = visit(faults.on_one_tile(True))
    assert page.input_value("#tile-number") == "3" and "single tile" in page.inner_text(".finding >> nth=0")


def test_each_group_of_shards_is_shown_once(visit):
    profile = two_stages(4)
    page = visit(profile)
    page.click("#memory-ipus button >> nth=1")
    assert f"of IPUs 4-7 needs {profile.peak_bytes[4].max():,}" in page.inner_text("#tile-title")
    sent = profile.link_bytes[:4]
    assert column(page, "#traffic-matrix", 2)[0] == size(sent[:, :4].sum())
    assert column(page, "#traffic-matrix", 3)[0] == size(sent[:, 4:].sum())


def test_bert_large_on_eight_ipus_stays_small(visit, report_of, monkeypatch):
    monkeypatch.delenv("IPUSIM_VERIFY")  # it would double the time
    options = {"ipus": 8, "pipeline": True, "accumulation": 256, "precision": "half"}
    profile = ipusim.compile("example:bert-large", optimizer=ipusim.optim.Adam(), **options).profile()
    page = visit(profile)
    assert report_of(profile).stat().st_size < 15e6
    page.click("#memory-ipus button >> nth=7")
    assert f"{profile.peak_bytes[7].max():,}" in page.inner_text("#tile-title")
    page.select_option("#ops-grouping", "nothing")
    assert f"{len(profile.ops):,} ops" in page.inner_text("#ops-total")
    assert page.locator("*").count() < 15_000  # what keeps it responsive

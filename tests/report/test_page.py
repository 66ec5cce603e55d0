"""The report in headless Chromium, from a file, with the network off."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest

import ipusim
from ipusim import tile
from ipusim.profile.records import LOADED_STATE
from ipusim.profile.words import duration, size
from tests.support import faults
from tests.support.decoders import tiny_decoder
from tests.support.shards import two_stages

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def opened(browser, profile, folder):
    profile.save(folder)
    page, troubles = browser.new_context(offline=True, viewport={"width": 1400, "height": 900}).new_page(), []
    page.on("console", lambda message: troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(error.stack))
    page.on("dialog", lambda dialog: (troubles.append("a dialog"), dialog.dismiss()))
    page.on("request", lambda x: x.url.startswith(("file:", "blob:", "data:")) or troubles.append(x.url))
    page.goto((folder / "report.html").as_uri())
    page.wait_for_selector("body[data-ready]")
    yield page
    page.context.close()
    assert not troubles


def column(page, table, number, rows="tr"):
    return page.locator(f"{table} tbody {rows} td:nth-child({number})").all_inner_texts()


def numbers(texts):
    return [int(text.replace(",", "")) for text in texts]


@pytest.fixture(scope="module")
def profile():
    return faults.pipelined(faults.mlp([256] * 7, 32), split=["layer2/fc"], replicas=2).profile()


def test_the_verdict(browser, profile, tmp_path):
    data = profile.to_dict()
    with opened(browser, profile, tmp_path) as page:
        text = page.inner_text("#summary")
        for number in (*data["cycles"].values(), np.max(data["tiles"]["peak_bytes"])):
            assert f"{number:,}" in text
        assert "Fits" in text and f"{data['throughput']:,.1f}" in text
        titles = page.locator(".finding h3:visible").all_inner_texts()
        assert titles == [finding["title"] for finding in data["findings"][:3]]


def test_a_decoder_shows_both_rates_and_links_its_programs(browser, tmp_path):
    both = tiny_decoder(ipus=2).profile()
    with opened(browser, both, tmp_path) as page:
        for link, shown in (("#first-token a", both.decode), ("#tokens-per-second a", both.prefill)):
            assert duration(both.first_token_seconds) in page.inner_text("#first-token")
            assert f"{both.tokens_per_second:,.1f}" in page.inner_text("#tokens-per-second")
            assert "Limited by IPUs waiting for each other" in page.inner_text("#first-token")
            assert f"{shown.cycles.total:,} cycles" in page.inner_text("#time")
            with page.expect_navigation():
                page.click(link)
            page.wait_for_selector("body[data-ready]")
        assert page.url == (tmp_path / "report.html").as_uri()


def test_memory_and_liveness(browser, profile, tmp_path):
    with opened(browser, profile, tmp_path) as page:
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
        assert f"weights: {size(profile.tile(0, number).categories['weights'])}" in page.inner_text(
            "#tooltip"
        )

        page.click("#liveness-scope button >> nth=0")
        assert page.inner_text("#liveness-title").startswith(
            f"{held.live_bytes.max():,} bytes are live at the peak"
        )
        page.click("#liveness-chart", position={"x": 69, "y": 100})
        assert page.inner_text("#liveness-title").startswith(f"{held.live_bytes[0]:,} bytes")


def test_the_timeline_and_a_steps_tiles(browser, profile, tmp_path):
    step = max((x for x in profile.steps if x.origin.name == "layer3/fc"), key=lambda x: x.cycles.total)
    with opened(browser, profile, tmp_path) as page:
        page.select_option("#ops-grouping", "nothing")
        page.fill("#ops-filter", "layer3/fc matmul")
        page.click("#ops-table tr.op:has(td:text-is('layer3/fc'))")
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


def test_ops_traffic_and_program(browser, profile, tmp_path):
    with opened(browser, profile, tmp_path) as page:
        assert sum(numbers(column(page, "#ops-table", 3, "tr[aria-expanded]"))) == profile.cycles.total
        page.select_option("#ops-grouping", "nothing")
        assert numbers(column(page, "#ops-table", 3)) == sorted(
            (x.cycles.total for x in profile.ops), reverse=True
        )
        page.click("#ops-table th:text-is('cycles')")
        assert numbers(column(page, "#ops-table", 3)) == sorted(x.cycles.total for x in profile.ops)
        page.fill("#ops-filter", "AMP")
        assert column(page, "#ops-table", 12).count(profile.op("layer0/fc").plan) >= 6
        assert set(column(page, "#ops-table", 2)) == {"MatMul"}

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


def test_offloaded_state_is_among_the_categories(browser, tmp_path):
    options = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.Adam(), "offload_state": True}
    target = ipusim.Target.load("gc200", tiles=16)
    profile = ipusim.compile(faults.mlp([512, 512], 2), target=target, **options).profile()
    assert LOADED_STATE in profile.worst_tile.categories
    with opened(browser, profile, tmp_path) as page:
        assert LOADED_STATE in page.inner_text("#memory-legend").splitlines()
        assert LOADED_STATE in page.inner_text("#liveness-legend").splitlines()


def test_names_stay_text(browser, tmp_path):
    profile = ipusim.compile(
        faults.mlp([2048, 2048, 8, 8], 8, faults.HOSTILE), target=ipusim.Target.load("gc200", tiles=16)
    ).profile()
    with opened(browser, profile, tmp_path) as page:
        assert set(faults.HOSTILE) <= set(column(page, "#ops-table", 1))
        assert "Does not fit" in page.inner_text("#fits")
        for view in ("summary", "memory", "timeline", "traffic", "program"):
            assert faults.HOSTILE[0] in page.inner_text(f"#{view}")
        page.hover("#timeline-chart", position={"x": 690, "y": 60})
        assert faults.HOSTILE[0] in page.inner_text("#tooltip") and not page.locator("img").count()
        with page.expect_download() as download:
            page.click("#ops-csv")
        profile.save_csv(tmp_path / "ops.csv")
        assert download.value.path().read_bytes() == (tmp_path / "ops.csv").read_bytes()


def test_tile_programs(browser, tmp_path):
    with opened(
        browser, ipusim.Profile.of(tile.Graph(ipusim.Target.load("gc200", tiles=1))), tmp_path
    ) as page:
        assert page.inner_text("#ops-total") == "0 ops, 0 cycles"
    with opened(browser, faults.on_one_tile(True), tmp_path) as page:
        assert page.input_value("#tile-number") == "3" and "single tile" in page.inner_text(
            ".finding >> nth=0"
        )


def test_each_group_of_shards_is_shown_once(browser, tmp_path):
    profile = two_stages(4)
    with opened(browser, profile, tmp_path) as page:
        page.click("#memory-ipus button >> nth=1")
        assert f"of IPUs 4-7 needs {profile.peak_bytes[4].max():,}" in page.inner_text("#tile-title")
        sent = profile.link_bytes[:4]
        assert column(page, "#traffic-matrix", 2)[0] == size(sent[:, :4].sum())
        assert column(page, "#traffic-matrix", 3)[0] == size(sent[:, 4:].sum())


def test_bert_large_on_eight_ipus_stays_small(browser, tmp_path, monkeypatch):
    monkeypatch.delenv("IPUSIM_VERIFY")  # it would double the time
    options = {"ipus": 8, "pipeline": True, "accumulation": 256, "precision": "half"}
    profile = ipusim.compile("example:bert-large", optimizer=ipusim.optim.Adam(), **options).profile()
    with opened(browser, profile, tmp_path) as page:
        assert (tmp_path / "report.html").stat().st_size < 15e6
        page.click("#memory-ipus button >> nth=7")
        assert f"{profile.peak_bytes[7].max():,}" in page.inner_text("#tile-title")
        page.select_option("#ops-grouping", "nothing")
        assert f"{len(profile.ops):,} ops" in page.inner_text("#ops-total")
        assert page.locator("*").count() < 15_000  # what keeps it responsive

"""Memory, Liveness and Compare in Chromium, against the profile's figures in Python."""

from collections import Counter

import pytest

import ipusim
from ipusim import tile
from ipusim.profile.records import LOADED_STATE, VARIABLE_CATEGORIES
from ipusim.profile.words import size
from tests.support import faults
from tests.support.pages import column, numbers, picture, reload, saved_csv, travel
from tests.support.peaks import peaking_job
from tests.support.shards import two_stages

pytestmark = pytest.mark.slow


def as_shown(categories):
    """The page has one category for all that is not variables."""
    shown = Counter()
    for name, count in categories.items():
        shown[name if name in (*VARIABLE_CATEGORIES, "gaps") else "code and stack"] += count
    return dict(+shown)


def groups(page, table, heading="bytes"):
    names = (
        text.split(" \N{MULTIPLICATION SIGN}")[0] for text in column(page, table, "variable", "tr.group")
    )
    return dict(zip(names, numbers(column(page, table, heading, "tr.group")), strict=True))


def saved_categories(page, table):
    found = Counter()
    for row in saved_csv(page, table):
        found[row["group"]] += int(row["bytes"])
    return dict(found)


def enter(page, field, number):
    page.fill(field, str(number))
    page.press(field, "Enter")


@pytest.mark.parametrize("special", ["fewer bytes than elsewhere", "banks"])
def test_every_view_names_the_step_that_reaches_the_highest_address(visit, special):
    profile = peaking_job(special)
    worst, page = profile.worst_tile, visit(profile)
    assert page.inner_text("#tile-peak") == worst.peak_reason in page.inner_text("#summary")
    step, figures = page.inner_text("#liveness-title").splitlines()
    assert step.endswith(f"the peak of tile {worst.tile}: {worst.peak_step}")
    assert f"{worst.peak_bytes:,} bytes, {worst.peak_bytes - profile.target.tile_bytes:,} over" in figures
    assert saved_categories(page, "peak") == saved_categories(page, "live") == as_shown(worst.categories)
    shares = column(page, "peak", "share", "tr[aria-level='1']")
    assert sum(float(share.rstrip("%")) for share in shares) == pytest.approx(100, abs=0.3)

    page.press("#liveness-chart", "Home")
    for highest, live in zip(worst.highest_addresses, worst.live_bytes, strict=True):
        text = page.inner_text("#liveness-title")
        assert (
            f"is {highest:,} bytes" in text and f"{live:,} are live and {highest - live:,} are gaps" in text
        )
        page.keyboard.press("ArrowRight")
    page.click("#liveness-peak")
    assert page.inner_text("#liveness-title").startswith(step)


def test_liveness_rises_above_the_line_of_the_limit(visit):
    page = visit(peaking_job("fewer bytes than elsewhere"))
    first_rows_with = """(canvas, variables) => {
        const width = canvas.width - 120; // without the line's label
        const { data } = canvas.getContext("2d").getImageData(0, 0, width, canvas.height);
        return variables.map((variable) => {
            canvas.style.color = `var(${variable})`;
            const colour = getComputedStyle(canvas).color.match(/\\d+/g).map(Number);
            const at = data.findIndex((_, n) => n % 4 === 0 && colour.every((x, k) => data[n + k] === x));
            return Math.floor(at / 4 / width);
        });
    }"""
    gaps, line = page.eval_on_selector("#liveness-chart", first_rows_with, ["--gaps", "--bad"])
    assert 0 < gaps < line


def test_any_tile_can_be_chosen(visit, profile):
    page = visit(profile)
    assert page.input_value("#tile-number") == str(profile.worst_tile.tile)
    page.click("#memory-ipus button >> nth=0")
    page.click("#memory-map", position={"x": 5, "y": 13})
    assert page.input_value("#tile-number") == "0"
    enter(page, "#tile-number", 699)
    page.press("#memory-chart", "ArrowRight")
    held = profile.tile(0, 700)
    assert f"needs {held.peak_bytes:,} bytes" in page.inner_text("#tile-title")
    assert page.inner_text("#tile-peak") == held.peak_reason
    for name, count in as_shown(held.categories).items():
        assert f"{name}: {size(count)}" in page.get_attribute("#memory-chart", "aria-valuetext")
    assert page.get_attribute("#tile-addresses", "aria-valuetext").startswith(held.top_variables[0].name)

    page.click("#variables-scope button:has-text('Tile 700')")
    expected = zip(profile.addresses(0, 700).tolist(), held.variable_bytes.tolist(), strict=True)
    shown = [(int(row["address"]), int(row["bytes"])) for row in saved_csv(page, "variables")]
    assert sorted(shown) == sorted(x for x in expected if x[1])


def test_a_layers_weights_and_stashes_are_found_by_its_name(visit, profile):
    page = visit(profile, "#memory?ipu=0&tile=0")
    assert not page.is_visible("#variables-modules")
    assert {"weights", "stashes"} <= profile.memory_of("layer1").by_category.keys()
    for button, where in enumerate([{}, {"ipu": 0}, {"ipu": 0, "tile": 0}]):
        page.click(f"#variables-scope button >> nth={button}")
        for search in ("layer1", "layer3", "FC temporaries"):
            page.fill("#variables-filter", search)
            use = profile.memory_of(search, **where)
            assert groups(page, "variables") == use.by_category
            assert f"at most {use.bytes:,} bytes" in page.inner_text("#variables-total")
    page.select_option("#variables-grouping", "layer")
    assert groups(page, "variables") == {name or "(no module)": count for name, count in use.by_layer.items()}


def test_a_groups_total_includes_its_largest_members(visit):
    profile = ipusim.compile(faults.mlp([8, 8, 512, 512], 2), target=ipusim.Target.load("gc200", tiles=4))
    worst = profile.profile().worst_tile
    assert "weights of MatMul (2 other variables)" in worst.largest_variables
    page = visit(profile.profile(), "#memory?peak.group=cause")
    assert groups(page, "peak")["weights of MatMul"] == worst.categories["weights"]


def test_a_program_without_modules_or_a_peak_says_so(visit):
    page = visit(ipusim.Profile.of(tile.Graph(ipusim.Target.load("gc200", tiles=1))))
    assert page.is_visible("#variables-modules") and "module" not in page.inner_text("#variables-grouping")
    assert "every step reaches its peak" in page.inner_text("#tile-peak")


def compared(page):
    return {x["figure"]: (int(x["A"]), int(x["B"]), int(x["difference"])) for x in saved_csv(page, "figures")}


def test_two_tiles_and_two_ipus_side_by_side(visit, profile):
    page = visit(profile, "#compare?ipu=0&tile=5")
    enter(page, "#compare-b-tile", 9)
    reload(page)
    one, other, figures = profile.tile(0, 5), profile.tile(1, 9), compared(page)
    assert figures["bytes needed"] == (one.peak_bytes, other.peak_bytes, other.peak_bytes - one.peak_bytes)
    assert figures["bytes sent"][:2] == (profile.tiles.sent_bytes[0, 5], profile.tiles.sent_bytes[1, 9])
    for n, (side, held) in enumerate((("A", one), ("B", other))):
        categories = as_shown(held.categories)
        assert {name: figures[name][n] for name in categories} == categories
        categories.pop("gaps", None)
        assert +Counter(groups(page, "differences", side)) == categories
        assert page.inner_text(f"#compare-{side.lower()}-peak") == held.peak_reason
    tiles = picture(page, "#compare-b-chart")

    page.press("#compare-what button:has-text('Two IPUs')", "Enter")
    figures = compared(page)
    assert figures["bytes needed"][:2] == tuple(profile.peak_bytes.sum(axis=1))
    assert figures["idle cycles"][:2] == tuple(profile.idle_cycles)
    assert figures["stashes"] == (profile.stash_bytes[0], 0, -profile.stash_bytes[0])
    assert groups(page, "differences", "B").items() >= profile.memory_of(ipu=1).by_category.items()
    assert picture(page, "#compare-b-chart") != tiles
    travel(page, -1)
    assert picture(page, "#compare-b-chart") == tiles


def test_offloaded_state_is_among_the_categories(visit):
    options = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.Adam(), "offload_state": True}
    target = ipusim.Target.load("gc200", tiles=16)
    page = visit(ipusim.compile(faults.mlp([512, 512], 2), target=target, **options).profile())
    assert LOADED_STATE in page.inner_text("#memory-legend").splitlines()
    assert LOADED_STATE in page.inner_text("#liveness-legend").splitlines()


def test_shards_are_shown_once_and_all_counted(visit):
    profile = two_stages(4)
    page = visit(profile, "#memory?ipu=5")
    assert f"of IPUs 4-7 needs {profile.peak_bytes[5].max():,}" in page.inner_text("#tile-title")
    assert groups(page, "variables") == profile.memory_of().by_category

"""The whole view is in the address."""

from urllib.parse import quote

import pytest

from tests.support import faults
from tests.support.pages import address, picture, reload, travel

pytestmark = pytest.mark.slow


def view_of(page):
    """All that the page shows: its texts, its fields and its charts."""
    return page.evaluate(
        """() => [
          document.querySelector("main").innerText,
          ...[...document.querySelectorAll("input, select")].map((x) => `${x.value} ${x.checked}`),
          ...[...document.querySelectorAll("canvas")].map((x) => x.clientWidth && x.toDataURL()),
        ]"""
    )


def test_back_forward_a_reload_and_a_link_give_the_same_view(visit, profile):
    page = visit(profile)
    actions = [
        lambda: page.click("#memory-ipus button >> nth=0"),
        lambda: (page.fill("#tile-number", "700"), page.press("#tile-number", "Enter")),
        lambda: page.click("#zoom-in"),
        lambda: page.click("#round-next"),
        lambda: (page.click("#ops-plans summary"), page.wait_for_url("**ops-plans*")),
        lambda: page.select_option("#ops-grouping", "type"),
        lambda: page.click("#ops-table tr.group >> nth=0"),
        lambda: page.click("#ops-table th:has-text('exchange') button"),
        lambda: page.fill("#ops-filter", "autodiff"),
        lambda: page.click("#program-table tr:has-text('steady state')"),
    ]
    views = [view_of(page)]
    for act in actions:
        act()
        assert view_of(page) != views[-1]
        views.append(view_of(page))
    link = address(page)

    for earlier in views[-2::-1]:
        travel(page, -1)
        assert view_of(page) == earlier
    travel(page, 1)
    assert view_of(page) == views[1]
    travel(page, 1)
    reload(page)
    assert view_of(page) == views[2]

    page = visit(profile, link)
    assert view_of(page) == views[-1]
    assert page.inner_text("nav [aria-current]") == "Program"
    assert page.locator("#program").bounding_box()["y"] < 900


def test_back_returns_to_the_row_that_led_away(visit, profile):
    page = visit(profile, "#ops?ops.group=nothing")
    row = page.locator("#ops-table tbody tr >> nth=3")
    row.focus()
    scrolled = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    assert "#timeline?" in address(page) and page.evaluate("scrollY") < scrolled
    travel(page, -1)
    assert page.evaluate("scrollY") == scrolled and row.evaluate("row => row === document.activeElement")

    page.dispatch_event("body", "keydown", {"key": "Alt", "repeat": True})  # and let go in another window
    page.click("nav a:text('Memory')")
    assert address(page) == "#memory?ops.group=nothing"
    travel(page, -1)
    assert address(page) == "#ops?ops.group=nothing"


def test_typing_and_dragging_make_one_entry_each(visit, profile):
    page = visit(profile, "#timeline?zoom=1000000-1300000")
    page.evaluate("Date.now = () => 0")  # so that a busy machine makes no pause in the typing
    start = picture(page, "#timeline-chart")
    box = page.locator("#timeline-chart").bounding_box()
    page.mouse.move(600, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(300, box["y"] + 60, steps=12)
    page.mouse.up()
    dragged = picture(page, "#timeline-chart")
    page.locator("#ops-filter").press_sequentially("layer3 matmul")
    assert address(page).endswith("layer3+matmul")

    travel(page, -1)
    assert page.input_value("#ops-filter") == "" and picture(page, "#timeline-chart") == dragged != start
    travel(page, -1)
    assert picture(page, "#timeline-chart") == start


def test_a_damaged_address_gives_the_defaults_and_its_text_stays_text(visit, profile):
    page = visit(profile)
    default = view_of(page)
    damaged = "ipu=2&tile=-1&step=99999&zoom=9-3&step.tile=1e3&ops.sort=x&ops.group=__proto__&ops.open=%&=&"
    page = visit(profile, f"#tooltip?{damaged}program.closed=%22]&ops-plans=perhaps")
    assert view_of(page) == default

    page.evaluate("hash => (location.hash = hash)", f"#ops?ops.filter={quote(faults.HOSTILE[0])}")
    assert page.input_value("#ops-filter") == faults.HOSTILE[0] and not page.locator("img").count()
    assert "Nothing to show" in page.inner_text("#ops-table")

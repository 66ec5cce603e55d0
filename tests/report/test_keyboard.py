"""The page without a mouse."""

import pytest

from tests.support.pages import column, numbers

pytestmark = pytest.mark.slow


def press(page, *keys):
    """Gives the text of what then has the focus."""
    for key in keys:
        page.keyboard.press(key)
    return page.evaluate("document.activeElement.innerText")


def test_tab_reaches_everything_and_the_focus_shows(visit, profile):
    page = visit(profile)
    page.evaluate(
        """addEventListener("focusin", ({ target }) => {
          if (getComputedStyle(target).outlineStyle !== "none") target.dataset.reached = true;
        })"""
    )
    for _ in range(500):  # a trap for the focus must fail the test, and not hang it
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.matches('footer *')"):
            break
    wanted = "a, button:enabled, input, select, summary, canvas, tbody:has(.clickable)"
    missed = page.locator(f":is({wanted}):visible:not([data-reached], :has([data-reached]))")
    assert not missed.evaluate_all("all => all.map((x) => x.outerHTML)")

    for chart in page.locator("canvas:visible").all():
        assert chart.get_attribute("aria-label")
        chart.press("Home")
        first = chart.get_attribute("aria-valuetext")
        chart.press("End")
        assert first != chart.get_attribute("aria-valuetext") == page.inner_text("#tooltip")


def test_a_table_keeps_the_focus_and_its_open_groups(visit, profile):
    page = visit(profile, "#ops?ops.group=type")
    page.focus("#ops-table th:has-text('FLOPs') button")
    assert press(page, "Enter") == "FLOPs"
    assert page.inner_text("#ops-table [aria-sort=descending]") == "FLOPs"

    page.focus("#ops-table th >> nth=-1 >> button")
    assert press(page, "Tab", "ArrowRight").startswith("MatMul")
    members = column(page, "ops", "type", "tr:not(.group)")
    assert members == ["MatMul"] * sum(op.type == "MatMul" for op in profile.ops)
    assert "plan: AMP" in press(page, "ArrowDown", "ArrowDown")
    assert press(page, "ArrowLeft").startswith("MatMul")

    page.press("#ops-table th:has-text('busy cycles') button", "Space")
    cycles = numbers(column(page, "ops", "busy cycles", "tr:not(.group)"))
    assert cycles == sorted((op.busy_cycles for op in profile.ops if op.type == "MatMul"), reverse=True)

    page.focus("#memory-ipus button >> nth=0")
    assert press(page, "Enter").startswith("IPU 0")

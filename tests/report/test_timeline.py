"""The timeline, and the ways into it from Operations and Program."""

import re
from urllib.parse import parse_qs

import pytest

from tests.support.pages import address, column, numbers, picture, travel

pytestmark = pytest.mark.slow


def unrolled(profile, block=-1, start=0):
    """Every execution in the order of the program, as its step and its first cycle."""
    for event in profile.blocks[block].events:
        for count in range(event.repeats):
            if event.block is None:
                step = profile.steps[event.step]
                yield step, start + event.start + count * step.cycles.total
            else:
                begins = start + event.start + count * profile.blocks[event.block].duration
                yield from unrolled(profile, event.block, begins)


def chosen(page):
    """The chosen step's name and first cycle."""
    start = re.search(r"at cycle ([\d,]+)", page.inner_text("#step-facts"))[1]
    return re.fullmatch(r"Step (.*) \(.*\)", page.inner_text("#step-title"))[1], *numbers([start])


def round_and_span(page):
    start, stop = map(int, parse_qs(address(page).partition("?")[2])["zoom"][0].split("-"))
    assert start <= chosen(page)[1] < stop
    return re.search(r"steady state . round (\d+)", page.inner_text("#step-facts"))[1], stop - start


def test_next_goes_through_the_run_as_it_is_unrolled(visit, profile):
    run = [(step.name, start) for step, start in unrolled(profile)]
    page = visit(profile)
    for number in range(0, len(run), len(run) // 7):
        page.evaluate(f"location.hash = '#timeline?step={number}'")
        assert chosen(page) == run[number]
        page.press("#timeline-chart", "ArrowRight")
        assert chosen(page) == run[min(number + 1, len(run) - 1)]

    page.evaluate("location.hash = '#timeline?step=20'")
    for later in [each for each in run[21:] if each[0] == run[20][0]][:2]:
        page.click("#round-next")
        assert chosen(page) == later
    page.press("#timeline-chart", "End")
    page.click("#step-previous")
    assert chosen(page) == run[-2]


def test_the_steady_state_keeps_its_round_and_zoom(visit, profile):
    steady = next(block for block in profile.blocks if block.name == "steady state")
    fifth = profile.pipeline_cycles["fill"] + 4 * steady.duration // steady.events[0].repeats
    page = visit(profile, f"#timeline?zoom={fifth + 60_000}-{fifth + 90_000}&ops.group=nothing")
    kept = "5", 30_000

    page.click("#step-next")  # from the step that was chosen at first, which is in another round
    assert round_and_span(page) == kept
    page.click("#timeline-chart", position={"x": 690, "y": 150})  # the middle of IPU 1
    clicked = chosen(page)
    assert f"step {clicked[0]}" in page.inner_text("#tooltip")
    page.click("#step-next")
    assert chosen(page) != clicked and round_and_span(page) == kept
    page.click("#step-previous")
    assert chosen(page) == clicked

    page.fill("#ops-filter", "layer0 matmul")
    page.click("#ops-table tbody tr:not(:has-text('_grad'))")
    assert chosen(page)[0].startswith("layer0/fc") and round_and_span(page) == kept

    for branch in ("steady state", "stage 1", "MatMul layer4/fc_grad", "compute layer4/fc_grad"):
        page.click(f"#program-table tr:has-text('{branch}') >> nth=0")
    assert chosen(page)[0] == "layer4/fc_grad" and round_and_span(page) == kept
    assert column(page, "program", "cycles", "tr:has-text('steady state')") == [f"{steady.duration:,}"]


def test_a_steps_facts_and_tiles(visit, profile):
    run = [step for step, _ in unrolled(profile)]
    step = max((x for x in run if x.origin.name == "layer3/fc"), key=lambda x: x.cycles.total)
    page = visit(profile, f"#timeline?step={run.index(step)}")
    assert f"{step.cycles.total:,} (compute {step.cycles.compute:,}" in page.inner_text("#step-facts")
    assert set(column(page, "step-moves", "why data moves")) == {move.reason for move in step.moves}

    page.hover("#step-cycles", position={"x": 200, "y": 60})
    lines, tiles = page.inner_text("#tooltip").splitlines(), profile.step_tiles(step)
    tile = 1, int(lines[0].split()[1])
    counts = [each[tile] for each in (tiles.compute_cycles, tiles.received_bytes, tiles.sent_bytes)]
    assert numbers(line.split()[0] for line in lines[1:]) == counts

    whole = picture(page, "#timeline-chart")
    page.click("#zoom-in")
    assert picture(page, "#timeline-chart") != whole
    page.press("#timeline-chart", "-")
    page.press("#timeline-chart", "-")
    assert picture(page, "#timeline-chart") == whole
    page.press("#timeline-chart", "ArrowUp")
    assert "IPU 0, fill" in page.inner_text("#step-facts")

    travel(page, -1)
    page.click("#step-facts a")
    explained = page.inner_text("#ops-plans")
    assert all(word in explained for word in re.findall(r"[A-Za-z]+", step.plan))

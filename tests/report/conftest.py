"""Pages in headless Chromium, from files, with the network off."""

import shutil

import pytest

from tests.support import faults
from tests.support.pages import TRACK_TIMERS


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # With no graphics card, Chromium would spend much of its time in emulating one.
        flags = ["--disable-gpu", "--disable-software-rasterizer", "--disable-smooth-scrolling"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture(scope="session")
def profile():
    """Training on two pipelined IPUs, with two replicas."""
    return faults.pipelined(faults.mlp([256] * 7, 32), split=["layer2/fc"], replicas=2).profile()


@pytest.fixture(scope="session")
def report_of(tmp_path_factory):
    """The path of a profile's report, which is saved only once."""
    saved = {}

    def report_of(profile):
        if id(profile) not in saved:
            saved[id(profile)] = profile, tmp_path_factory.mktemp("report")
            profile.save(saved[id(profile)][1])
        return saved[id(profile)][1] / "report.html"

    return report_of


@pytest.fixture(scope="session")
def tab(browser):
    """One for all the tests, since a new one costs a process."""
    tab = browser.new_context(offline=True).new_page()
    tab.add_init_script(TRACK_TIMERS)
    return tab


@pytest.fixture
def visit(tab, report_of):
    """Opens a profile's report, or a file. The test fails if the page complains or uses the network."""
    troubles = []
    listeners = {
        "console": lambda message: troubles.append(message.text),
        "pageerror": lambda error: troubles.append(error.stack),
        "dialog": lambda dialog: (troubles.append("a dialog"), dialog.dismiss()),
        "request": lambda x: (
            x.url.startswith(("file:", "blob:", "data:", "about:")) or troubles.append(x.url)
        ),
    }

    def visit(what, address="", width=1400, scheme="light"):
        path = what if hasattr(what, "as_uri") else report_of(what)
        tab.goto("about:blank")
        tab.set_viewport_size({"width": width, "height": 900})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(path.as_uri() + address)
        tab.wait_for_selector("body[data-ready]", timeout=120_000)
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield visit
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not troubles

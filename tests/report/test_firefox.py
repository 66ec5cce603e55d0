"""The report in Firefox, which Marionette drives without a separate driver."""

import shutil

import pytest

pytestmark = pytest.mark.slow

COLOURS_OF_EACH_CHART = """
return [...document.querySelectorAll("canvas")].filter((x) => x.checkVisibility()).map((x) => {
  const { data } = x.getContext("2d").getImageData(0, 0, x.width, x.height);
  return new Set(new Uint32Array(data.buffer).filter((pixel) => pixel >>> 24 === 255)).size;
});
"""


def test_the_scripts_run_and_draw(report_of, profile, tmp_path):
    from marionette_driver import Wait
    from marionette_driver.keys import Keys
    from marionette_driver.marionette import Marionette

    log = tmp_path / "firefox.log"
    offline = {"network.dns.disabled": True, "network.proxy.type": 0}
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "Firefox is not installed"
    firefox = Marionette(bin=program, port=0, headless=True, prefs=offline, gecko_log=str(log))

    def find(selector):
        return firefox.find_element("css selector", selector)

    try:
        firefox.start_session()
        firefox.navigate(report_of(profile).as_uri() + "#ops?ops.filter=layer3+matmul")
        wait = Wait(firefox, timeout=120)
        wait.until(lambda _: find("body").get_attribute("data-ready"))
        wanted = [op for op in profile.ops if (op.layer, op.type) == ("layer3", "MatMul")]
        assert find("#ops-total").text.startswith(f"{len(wanted)} ops")
        colours = firefox.execute_script(COLOURS_OF_EACH_CHART)
        assert len(colours) >= 7 and min(colours) >= 3

        before = find("#step-title").text
        find("#ops-table tbody tr:not(.group)").send_keys(Keys.ENTER)
        wait.until(lambda _: find("#step-title").text.startswith("Step layer3/fc"))
        firefox.go_back()
        wait.until(lambda _: find("#step-title").text == before)
    finally:
        firefox.cleanup()
    assert not [line for line in log.read_text().splitlines() if "error: file:" in line.lower()]

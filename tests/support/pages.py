"""Reading a page that a test has open."""

import csv
import io

# The page notes the reader's place a little after a scroll. This lets a test wait for just that.
TRACK_TIMERS = """{
  const [set, clear] = [setTimeout, clearTimeout];
  window.timers = new Set();
  window.setTimeout = (act, delay) => {
    const id = set(() => (timers.delete(id), act()), delay);
    return timers.add(id), id;
  };
  window.clearTimeout = (id) => (timers.delete(id), clear(id));
}"""


def column(page, table, heading, rows="tr"):
    """The texts under a heading. `rows` may be "tr.group" or "tr:not(.group)"."""
    number = page.locator(f"#{table}-table th").all_text_contents().index(heading) + 1
    return page.locator(f"#{table}-table tbody {rows} td:nth-child({number})").all_inner_texts()


def numbers(texts):
    return [int(text.replace(",", "")) for text in texts]


def saved_csv(page, table):
    with page.expect_download() as download:
        page.click(f"#{table}-csv")
    return list(csv.DictReader(io.StringIO(download.value.path().read_bytes().decode(), newline="")))


def picture(page, canvas):
    return page.eval_on_selector(canvas, "canvas => canvas.toDataURL()")


def settle(page):
    """Waits until the page has answered every event so far, and has nothing left to write to the history."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    page.wait_for_function("!timers.size")


def address(page):
    settle(page)
    return page.evaluate("location.hash")


def travel(page, entries):
    """Back or Forward. Playwright's own would take any change of the address for the arrival."""
    settle(page)
    page.evaluate("window.hasArrived = false; onpopstate = () => (hasArrived = true); undefined")
    page.evaluate("entries => history.go(entries)", entries)
    page.wait_for_function("hasArrived")


def reload(page):
    settle(page)
    page.reload()
    page.wait_for_selector("body[data-ready]")

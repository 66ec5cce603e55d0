"""Reading a page that a test has open."""

import csv
import io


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


def reload(page):
    page.reload()
    page.wait_for_selector("body[data-ready]")

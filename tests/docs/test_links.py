"""Every link between pages, and every page that the source names, leads to a file and a heading."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
SOURCE_FOLDERS = ("bench", "csrc", "examples", "ipusim", "scripts")
SOURCE_SUFFIXES = {".py", ".toml", ".html", ".js", ".cpp", ".hpp", ".sh"}


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, start):
    """`start` is the page that has the link, or the folder from which its path is given."""
    path, _, anchor = link.partition("#")
    target = (start if start.is_dir() else start.parent) / path if path else start
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_links_to_what_exists(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_source_names_pages_that_exist():
    files = [
        x for folder in SOURCE_FOLDERS for x in (ROOT / folder).rglob("*") if x.suffix in SOURCE_SUFFIXES
    ]
    page = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")
    named = [(file, link) for file in files for link in page.findall(file.read_text("utf-8"))]
    assert named and [(file, link) for file, link in named if not leads_somewhere(link, ROOT)] == []


def test_the_architecture_names_modules_that_exist():
    modules = re.findall(r"`([\w/]+\.py)`", prose(ROOT / "docs/internals/architecture.md"))
    assert modules and [name for name in modules if not (ROOT / "ipusim" / name).exists()] == []

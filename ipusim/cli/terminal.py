"""Tables and progress. Names come from users' files, so nothing printed here is read as markup."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console
from rich.table import Table
from rich.text import Text


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160)


def plain(text: str) -> Text:
    """With control characters spelt out, so that a name cannot drive the terminal."""
    return Text("".join(each if each.isprintable() else ascii(each)[1:-1] for each in text))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], fold: bool = True) -> None:
    """A heading that starts with > aligns its column to the right. Without `fold`, each row is one line."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        numeric = heading.startswith(">")
        table.add_column(
            plain(heading.removeprefix(">")),
            justify="right" if numeric else "left",
            overflow="fold",
            no_wrap=numeric,
        )
    for row in rows:
        table.add_row(*map(plain, row))
    out = console()
    if not fold:  # so that what is to be pasted stays whole
        out.width = sys.maxsize
    out.print(table)


def working(activity: str) -> AbstractContextManager[object]:
    return Console(stderr=True).status(activity) if sys.stderr.isatty() else nullcontext()

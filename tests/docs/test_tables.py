"""The reference's tables are what the code says, and leave nothing out."""

import re
from functools import cached_property
from inspect import isclass
from typing import get_args, get_type_hints

import pytest

import ipusim
from ipusim.compiler.options import SCHEMA
from ipusim.profile import DecoderProfile, Diff
from scripts import tables

PAGES = {page.name: page.read_text("utf-8") for page in tables.PAGES}


def missing_from(page, names):
    return sorted(name for name in set(names) if f"`{name}`" not in PAGES[page])


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if tables.REQUEST.search(page)])
def test_a_page_is_current(name):
    def ours(page):
        """Without the rows that depend on the installed version of onnx."""
        return [line for line in page.splitlines() if not re.match(r"\|[^|]*`onnx` \d", line)]

    assert ours(PAGES[name]) == ours(tables.with_tables(PAGES[name])), "run python scripts/tables.py"


def test_every_option_has_a_row():
    assert missing_from("options.md", SCHEMA) == []


def test_every_optional_pass_has_a_description():
    assert "| |" not in tables.optional_passes()


def records_in(hint, found):
    """Add the classes of `ipusim.profile` that the fields of this type lead to."""
    for each in get_args(hint):
        records_in(each, found)
    if isclass(hint) and hint.__module__.startswith("ipusim.profile") and hint not in found:
        found.add(hint)
        for name in tables.members(hint):
            member = getattr(hint, name, None)
            if isinstance(member, property | cached_property):
                getter = member.fget if isinstance(member, property) else member.func
                records_in(get_type_hints(getter)["return"], found)
            else:
                records_in(get_type_hints(hint).get(name), found)
    return found


def test_every_field_of_a_profile_has_a_docstring_and_is_on_the_page():
    records = records_in(DecoderProfile | Diff, set())
    fields = [(cls, *each) for cls in records for each in tables.members(cls).items() if "(" not in each[0]]
    assert sorted(f"{cls.__name__}.{name}" for cls, name, docstring in fields if not docstring) == []
    assert missing_from("profile.md", (name for _, name, _ in fields)) == []


def test_every_key_of_a_saved_profile_is_on_the_page():
    saved = ipusim.compile("example:mlp", target=ipusim.Target.load(tiles=8)).profile().to_dict()
    parts = [saved[key] for key in ("cycles", "setup", "measured_error", "code_need", "worst_tile", "tiles")]
    keys = (
        key for each in (saved, *parts, *saved["ops"], *saved["findings"], *saved["traffic"]) for key in each
    )
    assert missing_from("profile.md", keys) == []

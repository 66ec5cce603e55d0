"""`diff -o`, and what `diff` says of profiles that are not alike."""

import json
import shutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).parents[1] / "released/profile_training.json"


@pytest.fixture
def saved(ipusim):
    ipusim("profile example:mlp --set tiles=4 --dim batch=3 -o a")
    shutil.copy(RELEASED, "old.json")


def test_the_page_goes_into_a_folder_or_under_its_own_name(ipusim, saved):
    for output, page in (
        ("new/place", "new/place/diff.html"),
        ("page.html", "page.html"),
        ("a", "a/diff.html"),
    ):
        status, out, _ = ipusim(f"diff old.json a -o {output}")
        assert status == 0 and page in out and "side by side" in Path(page).read_text("utf-8")
    assert "The samples in a run differ, 2 and 3" in out and "samples/s" in out
    changes = json.loads(ipusim("diff old.json a --json -o both")[1])
    assert changes["settings"]["ipus"] == ["2", "(default)"] and Path("both/diff.html").exists()


def test_the_page_replaces_no_file_of_either_profile(ipusim, saved):
    Path("link.html").symlink_to("old.json")
    files = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for output in ("a/report.html", "a/profile.json", "old.json", "link.html"):
        status, out, error = ipusim(f"diff old.json a/profile.json -o {output}")
        assert (status, out) == (2, "") and "an input of this command" in error
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == files


def test_a_report_in_place_of_its_profile_is_refused(ipusim):
    Path("report.html").write_text("<!doctype html>")
    status, _, error = ipusim("diff report.html report.html")
    assert status == 2 and "give the folder" in error

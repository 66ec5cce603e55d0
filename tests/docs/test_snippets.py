"""Every command and snippet of the README and the docs runs, a page at a time, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
QUICK = {"architecture.md", "kernels.md", "options.md", "state.md", "tiles.md"}
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# What installs or tests the project is run by .ci/run, round these tests.
INSTALL = re.compile(r"^pip install [^&\n]*(&& (pytest.*)?)?", re.MULTILINE)


def script_of(page):
    """One Python program, so that the page's snippets share their names."""
    lines = ["import subprocess as _subprocess"]
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        shell = f"_subprocess.run(['bash', '-ec', {INSTALL.sub('', code)!r}], check=True)"
        lines.append(code if language == "python" else shell)
    return "\n".join(lines)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in QUICK else pytest.mark.slow)
        for page in PAGES
        if BLOCK.search(page.read_text("utf-8"))
    ],
)
def test_page_runs(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "page.py").write_text(script_of(page), "utf-8")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]

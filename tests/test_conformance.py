"""The runner of scripts/conformance, on a checkout of our own making."""

import subprocess
import sys
from pathlib import Path

RUNNER = Path(__file__).parents[1] / "scripts" / "conformance" / "run.py"
CONFTEST = "def pytest_addoption(parser): parser.addoption('--device-type')"
TESTS = """
import popart, pytest

@pytest.mark.parametrize("skips", [True, False])
def test_partly_skipped(skips):
    if skips: pytest.skip()

@pytest.mark.parametrize("passes", [True, False, True])
def test_partly_failed(passes):
    if not passes: raise ValueError("wrong")

def test_skipped():
    pytest.skip()
"""


def test_a_function_passes_if_some_cases_run_and_none_fails(tmp_path):
    (folder := tmp_path / "tests" / "integration").mkdir(parents=True)
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "own_test.py").write_text(TESTS)
    command = [sys.executable, RUNNER, "popart", tmp_path, "own_test.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        "own_test.py: 1 of 3",
        "  test_partly_failed: ValueError: wrong",
        "  test_skipped: skipped",
        "1 of 3 functions pass; 2 unexpected",
    ]

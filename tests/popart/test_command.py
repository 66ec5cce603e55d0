import subprocess
import sys

import pytest

SCRIPT = """
import sys
import popart, helper
from popart.session import OutOfMemoryException
print(__name__, popart.__name__, OutOfMemoryException is popart.OutOfMemoryException, *sys.argv[1:])
sys.exit(3)
"""


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize(("folder", "program"), [(".", ["inner/train.py"]), ("inner", ["-m", "train"])])
def test_a_program_runs_unchanged(tmp_path, folder, program):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "train.py").write_text(SCRIPT)
    (tmp_path / "inner" / "helper.py").touch()
    result = python("-m", "ipusim.popart", *program, "--help", cwd=tmp_path / folder)
    assert (result.returncode, result.stdout) == (3, "__main__ ipusim.popart True --help\n"), result.stderr


def test_a_missing_script(tmp_path):
    result = python("-m", "ipusim.popart", "absent.py", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (2, "ipusim.popart: there is no script 'absent.py'\n")

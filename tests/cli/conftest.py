import shlex
import sys
import warnings

import onnx
import pytest

from ipusim.cli.app import run as main


@pytest.fixture
def ipusim(monkeypatch, capsys, tmp_path):
    """Runs a command in an empty folder, and gives its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(command, model=None):
        if model:
            onnx.save(model, "model.onnx")
        monkeypatch.setattr(sys, "argv", ["ipusim", *shlex.split(command)])
        with pytest.raises(SystemExit) as exit, warnings.catch_warnings():
            main()
        return exit.value.code, *capsys.readouterr()

    return run

import sys
import warnings

import numpy as np
import onnx
import pytest

from ipusim.cli.app import run as main
from tests.support.onnx_models import parse


@pytest.fixture
def model(tmp_path, monkeypatch):
    """model.onnx, in the working folder."""
    monkeypatch.chdir(tmp_path)
    text = "(float[batch, 96] x) => (y) { [a] h = MatMul(x, w)  [b] r = Relu(h)  [c] y = MatMul(r, v) }"
    onnx.save(parse(text, w=np.ones((96, 64), np.float32), v=np.ones((64, 8), np.float32)), "model.onnx")
    return "model.onnx"


@pytest.fixture
def command(model, monkeypatch, capsys):
    """Sweeps model.onnx into out.csv, and gives the status, standard output and standard error."""

    def run(flags):
        monkeypatch.setattr(sys, "argv", ["ipusim", "sweep", model, "-o", "out.csv", *flags.split()])
        with pytest.raises(SystemExit) as exit, warnings.catch_warnings():
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes longer than a small sweep."""
    monkeypatch.setattr("ipusim.explore.sweep.run.save_plot", lambda *arguments: None)

"""Whole models on several IPUs."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_digits_reach_95_percent(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_digits.py"), run_name="__main__")
    assert float(re.search(r"test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) >= 95


def test_bert_large_profiles_on_64_ipus_in_2_gb(monkeypatch):
    monkeypatch.delenv("IPUSIM_VERIFY")
    script = """if True:
        import ipusim, pathlib, re
        options = dict(ipus=8, replicas=8, pipeline=True, accumulation=1024, precision="half")
        profile = ipusim.compile("example:bert-large", optimizer=ipusim.optim.Adam(), **options).profile()
        assert profile.pipeline_cycles["fill"] and profile.pipeline_cycles["drain"]
        assert profile.stash_bytes.all() and profile.idle_cycles.all() and len(profile.idle_cycles) == 8
        print(re.search(r"VmHWM:\\s*(\\d+) kB", pathlib.Path("/proc/self/status").read_text())[1])
    """
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 2 * 10**6

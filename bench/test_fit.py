"""The time of a search for a set-up that fits, in profiles of the same job."""

import subprocess
import sys
import time

import pytest

JOB = "--precision half --ipus 4 --accumulation 64"


def seconds_of(arguments, statuses=(0,)):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "ipusim", *arguments.split()], capture_output=True, text=True
    )
    assert done.returncode in statuses, done.stdout + done.stderr
    return time.perf_counter() - start


@pytest.mark.parametrize(("name", "optimizer"), [("bert-large", "lamb"), ("gpt2", "adam")])
def test_fit(record, tmp_path, monkeypatch, name, optimizer):
    monkeypatch.chdir(tmp_path)
    job = f"example:{name} --optimizer {optimizer} {JOB}"
    first_try = seconds_of(f"profile {job} --pipeline --recompute", statuses=(0, 1))
    search = seconds_of(f"fit {job} -o plan.toml")
    planned = seconds_of(f"profile example:{name} --plan plan.toml")  # the status says that it fits
    record(f"ipusim fit, {name} training", search, "one profile", min(first_try, planned), at_most=30)

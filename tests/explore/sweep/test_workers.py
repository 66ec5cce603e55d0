"""Local processes and a real Dask cluster, and what happens when they die."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest

import ipusim
from ipusim.explore.sweep import point, sweep
from ipusim.optim import SGD

pytestmark = pytest.mark.usefixtures("no_plot")
SMALL = ipusim.Target.load(tiles=8)


def test_a_process_that_dies_is_retried_and_then_a_row(model, monkeypatch):
    expected = sweep(model, {"batch": [1, 2, 3, 4]}, target=SMALL)

    def compile(model, **options):
        batch = options["dims"]["batch"]
        if batch == 1 or (batch == 2 and not Path("died").exists()):
            Path("died" if batch == 2 else "always").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if batch == 3:
            raise ZeroDivisionError("a fault")
        return ipusim.compile(model, **options)

    with monkeypatch.context() as patch:
        patch.setattr(point, "compile", compile)
        rows = sweep(model, {"batch": [1, 2, 3, 4]}, target=SMALL, output="out.csv")
    assert "died twice (signal 9)" in rows[0]["error"]
    assert rows[2]["error"] == "internal error: ZeroDivisionError: a fault"
    assert rows[1::2] == expected[1::2]
    assert sweep(model, {"batch": [1, 2, 3, 4]}, target=SMALL, output="out.csv") == expected


def test_warnings_come_back_once(model, monkeypatch):
    def compile(model, **options):
        warnings.warn("mind this", ipusim.SimulationWarning, stacklevel=1)
        return ipusim.compile(model, **options)

    monkeypatch.setattr(point, "compile", compile)
    with pytest.warns(ipusim.SimulationWarning, match="mind this") as caught:
        sweep(model, {"batch": [1, 2]}, target=SMALL)
    assert sum(each.category is ipusim.SimulationWarning for each in caught) == 1


def test_a_sweep_runs_in_the_worker_of_a_pool(model):
    arguments = model, {"batch": [1, 2]}
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(sweep, arguments, {"target": SMALL}) == sweep(*arguments, target=SMALL)
        with pytest.raises(ipusim.Error, match=r"Pool.* leave out jobs"):
            pool.apply(sweep, arguments, {"jobs": 2})


def test_objects_as_values():
    optimizers = {"plain": SGD(), "momentum": SGD(momentum=0.9)}
    rows = sweep("example:mlp", {"optimizer": optimizers, "target": [SMALL]})
    for row, (label, optimizer) in zip(rows, optimizers.items(), strict=True):
        profile = ipusim.compile("example:mlp", optimizer=optimizer, target=SMALL).profile()
        assert (row["optimizer"], row["target"], row["cycles"]) == (label, "gc200", profile.cycles.total)
    with pytest.raises(ipusim.Error, match="a dict can label them"):
        sweep("example:mlp", {"optimizer": optimizers.values()})


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address, and the processes: it and two workers, each in an empty folder of its own."""
    from distributed import Client

    processes = []

    def start(*arguments):
        (folder := tmp_path / f"machine{len(processes)}").mkdir()
        dask = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        dask += ["--dashboard-address", "127.0.0.1:0"]
        processes.append(subprocess.Popen(dask, cwd=folder, stderr=subprocess.DEVNULL))

    try:
        start("scheduler", "--port", "0", "--scheduler-file", file := tmp_path / "scheduler.json")
        deadline = time.monotonic() + 120
        while not (file.exists() and file.read_text().rstrip().endswith("}")):
            assert time.monotonic() < deadline and processes[0].poll() is None
            time.sleep(0.1)
        address = json.loads(file.read_text())["address"]
        for _ in range(2):
            start("worker", address, "--nthreads", "1", "--no-nanny")
        with Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_a_cluster_gives_the_same_rows_though_a_worker_is_killed(model, cluster, monkeypatch):
    from distributed import Client

    address, (scheduler, victim, _) = cluster
    Path("mine.toml").write_text("tiles = 64")
    vary = {"batch": [-1, *range(1, 16)], "target": ["mine.toml", "bow"]}
    options = {"loss": ipusim.MeanSquaredError(), "optimizer": SGD(momentum=0.9), "scheduler": address}
    local = sweep(model, vary, output="local.csv", **options | {"scheduler": None})
    assert sum(bool(row["error"]) for row in local) == 2

    with Client(address, set_as_default=False) as client:
        [doomed] = [worker for worker, pid in client.run(os.getpid).items() if pid == victim.pid]

        def kill_when_busy(done, total):
            if done and victim.poll() is None and client.processing()[doomed]:
                victim.kill()
                victim.wait()

        assert sweep(model, vary, output="dask.csv", progress=kill_when_busy, **options) == local
    assert victim.poll() == -signal.SIGKILL
    assert Path("dask.csv").read_bytes() == Path("local.csv").read_bytes()

    unused = {"link_bytes_per_second": [1e9, 1e10]}
    [note] = sweep(model, unused, dims={"batch": 1}, target=SMALL, scheduler=address).notes
    assert "does not depend on it" in str(note)

    with monkeypatch.context() as patch, pytest.raises(ipusim.Error, match=r"ipusim 99 .* a worker has"):
        patch.setattr("ipusim.explore.sweep.cluster.compiler", lambda: "ipusim 99")
        sweep(model, vary, **options)

    with pytest.raises(ipusim.Error, match="lost the Dask scheduler"):
        sweep(model, vary, output="lost.csv", progress=lambda done, _: done and scheduler.kill(), **options)
    assert sweep(model, vary, output="lost.csv", **options | {"scheduler": None}) == local


@pytest.mark.slow
def test_an_unreachable_scheduler(command):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        status, _, error = command(f"--vary batch=1 --scheduler 127.0.0.1:{unanswered.getsockname()[1]}")
    assert status == 2 and "no Dask scheduler answers" in error and not Path("out.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("address", ["foo://127.0.0.1:1", "tcp://127.0.0.1:port", "127.0.0.1"])
def test_a_malformed_address(command, address):
    status, _, error = command(f"--vary batch=1 --scheduler {address}")
    assert status == 2 and "such as tcp://HOST:8786" in error


@pytest.mark.slow
def test_a_cluster_is_sent_the_files_of_load_and_keeps_none(model, cluster):
    script = (
        "from ipusim import ops\nfrom ipusim.extend import converts\n"
        "@converts('Relu', since=14)\ndef relu(b, x): return b(ops.{}(), x)"
    )

    def table(*flags):
        command = [
            sys.executable,
            "-m",
            "ipusim",
            "sweep",
            model,
            "--vary",
            "batch=64,65",
            "--set",
            "tiles=4",
        ]
        return subprocess.check_output([*command, *flags], text=True)

    tables = []
    for op in ("Exp", "Erf", None):
        Path("mine.py").write_text(script.format(op))
        flags = ["--load", "mine.py"] if op else []
        tables.append(table(*flags))
        assert table(*flags, "--scheduler", cluster[0]) == tables[-1]
    assert len(set(tables)) == 3

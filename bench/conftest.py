"""Times our code beside its peers in one run, and prints the table of ratios.

A benchmark asks for `race` and `threads`:

    def test_model(race, threads):
        race("BERT-base, float", ours, {"onnxruntime": peer}, at_most=1.5)

To compare with the last release, it gives one snippet to `current.measure` and `release.measure`.
"""

import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from threadpoolctl import threadpool_info

from ipusim.kernels import _native
from ipusim.kernels.threads import configure

# Idle threads of a peer spin for a while. They must stop before the next contestant is timed.
SETTLE_SECONDS = 0.03

ROOT = Path(__file__).parents[1]
RELEASE = "296003e"


class Row(NamedTuple):
    work: str
    threads: str
    peer: str
    ours: float
    theirs: float
    unit: str
    at_least: float | None  # times the peer's speed
    at_most: float | None  # times the peer's cost

    def cells(self):
        if self.at_least is not None:
            ratio = self.theirs / self.ours
            verdict = f"{ratio:.2f}x its speed", f"at least {self.at_least}x", ratio >= self.at_least
        else:
            ratio = self.ours / self.theirs
            verdict = f"{ratio:.2f}x", f"at most {self.at_most}x", ratio <= self.at_most
        scale, unit = (1e3, "ms") if self.unit == "s" else (1, self.unit)
        costs = (f"{scale * cost:.4g} {unit}" for cost in (self.ours, self.theirs))
        return self.work, self.threads, self.peer, *costs, *verdict[:2], "met" if verdict[2] else "MISSED"


HEADINGS = "Work", "Threads", "Peer", "Ours", "Theirs", "Ratio", "Goal", "Result"
ROWS = pytest.StashKey[list[Row]]()


@pytest.fixture(params=[1, 2], ids="{}-thread".format)
def threads(request):
    """Our thread count, which the benchmark gives to its peers too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPUSIM_THREADS", str(request.param))
        configure()
        yield request.param
    configure()


@pytest.fixture
def record(request):
    """Adds a row that the benchmark measured itself. The goal is `at_least` a speed or `at_most` a cost."""

    def add(work, ours, peer, theirs, *, at_least=None, at_most=None, unit="s"):
        assert (at_least is None) != (at_most is None), "a row has one goal"
        row = Row(work, os.environ.get("IPUSIM_THREADS", "all"), peer, ours, theirs, unit, at_least, at_most)
        request.config.stash.setdefault(ROWS, []).append(row)

    return add


@pytest.fixture
def race(benchmark, record):
    """Compares our best time with the fastest peer's. All take turns, so that noise hits them alike."""

    def run(work, ours, peers, *, rounds=3, calls=3, **goal):
        best = dict.fromkeys([ours, *peers.values()], float("inf"))

        def turn(function):
            time.sleep(SETTLE_SECONDS)
            for _ in range(calls):
                start = time.perf_counter()
                function()
                best[function] = min(best[function], time.perf_counter() - start)

        for _ in range(rounds):
            for function in best:
                turn(function)
        time.sleep(SETTLE_SECONDS)
        benchmark.pedantic(
            ours, rounds=calls, warmup_rounds=1
        )  # for --benchmark-save and --benchmark-compare
        fastest = min(peers, key=lambda name: best[peers[name]])
        benchmark.extra_info.update(peer=fastest, peer_seconds=best[peers[fastest]])
        record(work, best[ours], fastest, best[peers[fastest]], **goal)

    return run


@pytest.fixture(scope="session", autouse=True)
def bytecode(tmp_path_factory):
    """New processes keep their bytecode, as installed packages do, even where the environment forbids it."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):
            patch.delenv("PYTHONDONTWRITEBYTECODE")
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


class Checkout(NamedTuple):
    """A built copy of the project."""

    name: str
    folder: Path

    def measure(self, snippet, *arguments):
        """Runs Python source against this copy in a new process. Returns the numbers that it prints."""
        command = [sys.executable, "-c", snippet, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(self.folder)}
        output = subprocess.check_output(command, cwd=self.folder, env=environment)
        return [float(word) for word in output.split()]


@pytest.fixture(scope="session")
def current():
    return Checkout("this checkout", ROOT)


@pytest.fixture(scope="session")
def release():
    """The last release, built once in the user's cache. IPUSIM_RELEASE may name a built copy instead."""
    if named := os.environ.get("IPUSIM_RELEASE"):
        folder = Path(named).resolve()
        if not any(folder.glob("ipusim/kernels/_native*.so")):
            pytest.fail(f"IPUSIM_RELEASE is {named}, which holds no built copy of ipusim")
    else:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = cache / "ipusim-bench" / f"{RELEASE}-{sys.implementation.cache_tag}"
        if not folder.exists():
            build_release(folder)
    return Checkout(f"release {RELEASE}", folder)


def build_release(folder):
    """The folder appears only when the build has succeeded."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        archive = subprocess.check_output(["git", "archive", "--prefix=copy/", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=scratch, check=True)
        build = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "built", "./copy"]
        subprocess.run(build, cwd=scratch, env=os.environ | {"IPUSIM_QUICK_BUILD": ""}, check=True)
        Path(scratch, "built").rename(folder)


def pytest_terminal_summary(terminalreporter, config):
    if not (rows := config.stash.get(ROWS, [])):
        return
    table = [HEADINGS, *(row.cells() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    terminalreporter.section("ratios to peers")
    for cells in table:
        terminalreporter.line(f"| {' | '.join(map(str.ljust, cells, widths))} |")
    isa = os.environ.get("IPUSIM_ISA") or _native.isa_names()[-1]
    blas = [
        f"{library['internal_api']} {library['version']} ({library.get('architecture', 'generic')})"
        for library in threadpool_info()
        if library["user_api"] == "blas"
    ]
    terminalreporter.line(f"\n{platform.machine()}, {os.cpu_count()} cores, {isa} kernels, {', '.join(blas)}")

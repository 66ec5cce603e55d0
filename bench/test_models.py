"""Published models beside onnxruntime: the time of a run, of a whole profile, and the memory of a run."""

import os
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import pytest

import ipusim
from tests.support.published import exported, minilm, tokens

pytestmark = pytest.mark.filterwarnings("ignore::ipusim.SimulationWarning")

ONNXRUNTIME_ONCE = """
import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))
"""


@pytest.fixture
def load(request):
    """Gives a model's path, inputs and dims. Exports are kept in pytest's cache."""

    def published(name):
        if name != "MiniLM":
            return *exported(name, request.config.cache.mkdir("models")), {}
        inputs = tokens() | {"token_type_ids": 0 * tokens()["input_ids"]}
        return minilm(), inputs, {"batch_size": 1, "sequence_length": 128}

    return published


@pytest.mark.parametrize("name", ["MiniLM", "BERT-base", "distilgpt2", "ViT-base", "ResNet-50"])
def test_inference(race, threads, load, name):
    path, inputs, dims = load(name)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    model = ipusim.compile(path, dims=dims)
    peers = {"onnxruntime": lambda: session.run(None, inputs)}
    race(f"{name}, float", lambda: model.run(inputs), peers, at_most=1.3)


@pytest.mark.parametrize("name", ["MiniLM", "BERT-base", "distilgpt2", "ViT-base", "ResNet-50"])
def test_inference_in_half(race, threads, load, name):
    path, inputs, dims = load(name)
    full, half = (ipusim.compile(path, dims=dims, precision=each) for each in ("float", "half"))
    race(f"{name}, half", lambda: half.run(inputs), {"our float run": lambda: full.run(inputs)}, at_most=1.5)


@pytest.fixture
def processes(load, tmp_path):
    """The best seconds and peak megabytes of one of our commands, and of a run in onnxruntime."""

    def measure(name, command):
        path, inputs, dims = load(name)
        np.savez(tmp_path / "inputs.npz", **inputs)
        ours = ["-m", "ipusim", command, path, *(f"--dim={dim}={n}" for dim, n in dims.items())]
        peer = ["-c", ONNXRUNTIME_ONCE, path, tmp_path / "inputs.npz"]
        return np.min([[cost_of(ours), cost_of(peer)] for _ in range(7)], axis=0).T

    return measure


def cost_of(arguments):
    # A small process in between, since a child of this large process would start with its peak memory.
    report = "import resource as r; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    launcher = f"import subprocess, sys; assert subprocess.run(sys.argv[1:]).returncode < 2; {report}"
    start = time.perf_counter()
    command = [sys.executable, "-S", "-c", launcher, sys.executable, *map(os.fspath, arguments)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - start, int(output.split()[-1]) / 1024


@pytest.mark.parametrize("name", ["BERT-base", "ResNet-50"])
def test_profile_process(record, processes, name):
    (ours, peer), _ = processes(name, "profile")
    record(
        f"ipusim profile, {name}",
        ours,
        "onnxruntime process",
        peer,
        at_most=2.5 if name == "ResNet-50" else 5,
    )


@pytest.mark.parametrize("name", ["MiniLM", "BERT-base", "distilgpt2", "ViT-base", "ResNet-50"])
def test_run_memory(record, processes, name):
    _, (ours, peer) = processes(name, "run")
    record(f"Peak memory, {name}", ours, "onnxruntime process", peer, at_most=1.5, unit="MB")

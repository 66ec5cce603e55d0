"""Bad input ends a command with status 2 and one message. Ctrl-C ends it at once, and leaves nothing."""

import io
import os
import pickle
import shlex
import signal
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

from ipusim.cli.app import run as main
from tests.support.onnx_models import parse
from tests.support.processes import foreground

W = np.ones((64, 128), np.float32)
MATMUL = "(float[batch, 64] x) => (y) { y = MatMul(x, w) }"
REFUSALS = {
    "run empty.onnx": "empty.onnx: the file is empty",
    "run cut.onnx": "cut short",
    "run pointer.onnx": "Git LFS pointer",
    "run checkpoint.pt": "PyTorch checkpoint",
    "run vast.onnx": "not an ONNX model",
    "run missing.onnx --dim batch=1": "tensor 'w' from {folder}/missing.bin",
    "run short.onnx --dim batch=1": "short.bin is cut short: it has 100 bytes, and tensor 'w'",
    "profile outside.onnx --dim batch=1": "outside the model's folder",
    "run cycle.onnx": "has a cycle",
    "run escape.onnx": r"\x1b[2J",
    "run terabyte.onnx": "beyond the limit of 16 GiB",
    "run gather.onnx --inputs index.npz": "the index 64 is out of range",
    "run model.onnx --dim bacth=1": "did you mean 'batch'",
    "run model.onnx --dim batch=1 --set tils=4": "did you mean 'tiles'",
    "run model.onnx --dim batch=1 --set tiles=0": "tiles must be",
    "run model.onnx --dim batch=1 --set tiles=1000000000": "tiles must be",
    "run model.onnx --dim batch=1 --inputs misspelt.npz": "on misspelt.npz: unknown input 'xx'; did you",
    "run model.onnx --dim batch=1 --inputs pickled.npz": "unpickled",
    "run model.onnx --dim batch=2 --inputs label.npz --loss cross-entropy": "must have the shape [2, 64]",
    "run model.onnx --dim batch=1 --inputs label.npz --loss cross-entropy": "the label 128 is out of range",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals")
    models = {
        "model": parse(MATMUL, w=W),
        "cycle": parse("(float[2] x) => (y) { a = Add(x, y)  y = Relu(a) }"),
        "escape": parse("(float[2] x) => (y) { y = Relu(x) }"),
        "gather": parse("(int64[2] x) => (y) { y = Gather(w, x) }", w=W),
        "terabyte": parse("() => (y) { y = ConstantOfShape(shape) }", shape=[500_000, 500_000]),
    }
    models["escape"].graph.node[0].op_type = "\x1b[2J"
    for name in ("missing", "short", "outside"):
        models[name] = parse(MATMUL, w=W)
        onnx.save(models[name], folder / f"{name}.onnx", save_as_external_data=True, location=f"{name}.bin")
    models["outside"].graph.initializer[0].external_data[0].value = "../outside.bin"
    (folder / "missing.bin").unlink()
    os.truncate(folder / "short.bin", 100)
    files = {f"{name}.onnx": model.SerializeToString() for name, model in models.items()} | {
        "empty.onnx": b"",
        "cut.onnx": models["model"].SerializeToString()[:9000],
        "pointer.onnx": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n",
        "checkpoint.pt": pickle.dumps({"w": W}),
        "vast.onnx": b"\x12\x80\x80\x80\x80\x0b",  # announces a producer's name of 3 GB
    }
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    os.truncate(folder / "vast.onnx", 3 << 30)
    np.savez(folder / "index.npz", x=[1, 64])
    np.savez(folder / "misspelt.npz", xx=np.ones((1, 64)))
    np.savez(folder / "pickled.npz", x=np.array([{}]))
    np.savez(folder / "label.npz", x=np.ones((1, 64)), labels=[128])
    return folder


@pytest.mark.parametrize(("command", "message"), REFUSALS.items())
def test_a_refusal(folder, monkeypatch, capsys, command, message):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["ipusim", *command.split()])
    with pytest.raises(SystemExit) as exit, warnings.catch_warnings():
        main()
    out, err = capsys.readouterr()
    assert (exit.value.code, out, err.count("error: ")) == (2, "", 1)
    assert message.format(folder=folder) in err


def start(folder, preamble, command):
    script = f"import resource, sys, time; from ipusim.cli import main; {preamble}; main()"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    arguments = [sys.executable, "-c", script, *command.split()]
    return foreground(arguments, cwd=folder, env=environment)


@pytest.mark.parametrize(
    "command",
    ["profile example:mlp --json", "profile example:mlp", "ir example:mlp", "targets gc2", "--help"],
)
@pytest.mark.parametrize("sink", ["full disk", "closed pipe"])
def test_a_failed_write_to_standard_output(monkeypatch, capsys, command, sink):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:  # closing fails if output is left over
        monkeypatch.setattr(sys, "stdout", pipe if sink == "closed pipe" else full)
        monkeypatch.setattr(sys, "argv", ["ipusim", *command.split()])
        with pytest.raises(SystemExit) as exit, warnings.catch_warnings():
            main()
    message = "error: cannot write to standard output: No space left on device\n"
    assert (exit.value.code, capsys.readouterr().err) == (2, message if sink == "full disk" else "")


@pytest.mark.parametrize("redirection", ["> /dev/full", "> /dev/full 2>&1", ">&-"])
def test_the_status_of_a_process_that_cannot_write(redirection):
    command = f"{shlex.quote(sys.executable)} -m ipusim targets {redirection}"
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.returncode == 2 and len(done.stderr.splitlines()) <= 1


def test_an_ascii_terminal_gets_escapes(folder, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    monkeypatch.setattr(sys, "argv", ["ipusim", "profile", f"{folder}/model.onnx", "--dim", "batch=1"])
    with pytest.raises(SystemExit, match="0"), warnings.catch_warnings():
        main()
    assert rb"\xb5s" in sys.stdout.buffer.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["run vast.onnx", "run terabyte.onnx", *(x for x in REFUSALS if "000" in x)]
)
def test_a_huge_request_is_refused_in_little_memory(folder, command):
    with start(folder, "resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))", command) as process:
        assert REFUSALS[command] in process.communicate(timeout=60)[1]
    assert process.returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "moment", ["ipusim.compiler.compile.lower", "ipusim.engine.engine._next", "numpy.lib.format.write_array"]
)
def test_ctrl_c_while_compiling_running_or_writing(folder, tmp_path, moment):
    module, name = moment.rsplit(".", 1)
    wait = "lambda *_: (print('now', file=sys.stderr, flush=True), time.sleep(600))"
    (tmp_path / "out.npz").write_bytes(b"earlier")
    command = f"run {folder}/model.onnx --dim batch=1 -o out.npz"
    patch = f"import {module}; sys.modules[{module!r}].{name} = {wait}"
    with start(tmp_path, patch, command) as process:
        assert process.stderr.readline() == "now\n"
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]

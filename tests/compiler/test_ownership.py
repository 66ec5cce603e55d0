"""A run uses the weights that were compiled, or refuses. A save needs nothing from outside."""

import os
import shutil
import time
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import ipusim
from ipusim import popart
from ipusim.compiler import executable
from ipusim.onnx_io import checkpoint
from ipusim.optim import SGD
from tests.support.onnx_models import SMALL, assert_same, parse, run_onnxruntime

X = {"x": np.random.default_rng(0).standard_normal((2, 80), np.float32)}
TRAINING = {"target": SMALL, "loss": "loss", "optimizer": SGD(lr=0.1, momentum=0.9)}
FILES = ("m.onnx", "m.onnx.data")


def network(seed=1, activation="Tanh"):
    """Its weights are too large for the compiler to read."""
    random = np.random.default_rng(seed)
    return parse(
        f"""(float[2, 80] x) => (y, loss) {{
            h = MatMul(x, v)  a = {activation}(h)  y = MatMul(a, w)  loss = ReduceMean<keepdims = 0>(y)
        }}""",
        **{name: random.standard_normal((80, 80), np.float32) / 9 for name in ("v", "w", "unused")},
    )


def write(model, external):
    """In place, as exporters do."""
    if external:
        Path("m.onnx.data").write_bytes(b"")  # onnx would append
        onnx.external_data_helper.convert_model_to_external_data(model, location="absent")
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = "m.onnx.data"
    onnx.save(model, "m.onnx")


def overwrite(external):
    write(network(2, "Relu"), external)


def overwrite_unseen(external):
    """With the size and the modification time as they were."""
    before = {name: os.stat(name) for name in FILES[: 1 + external]}
    time.sleep(0.02)  # a file system's clock ticks
    overwrite(external)
    for name, status in before.items():
        assert os.path.getsize(name) == status.st_size
        os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(external):
    os.truncate(FILES[external], 0)


def delete(external):
    for name in FILES[: 1 + external]:
        os.remove(name)


def replace(external):
    delete(external)
    overwrite(external)


def rename(external):
    os.rename(FILES[external], "elsewhere")


def protect(external):
    os.chmod(FILES[external], 0o400)


def leave(external):
    os.chdir("..")


def delete_the_folder(external):
    shutil.rmtree(os.getcwd())


IN_PLACE = [overwrite, overwrite_unseen, truncate]
HARMLESS = [delete, replace, rename, protect, leave, delete_the_folder]
stored_both_ways = pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def large(monkeypatch):
    """Have a model count as too large to be read as it is compiled."""
    monkeypatch.setattr(executable, "_CHEAP_BYTES", 0)


@stored_both_ways
@pytest.mark.parametrize("event", IN_PLACE + HARMLESS)
def test_a_run_uses_the_compiled_weights_or_refuses(external, event):
    write(network(), external)
    fresh, started = (ipusim.compile("m.onnx", target=SMALL) for _ in range(2))
    expected = run_onnxruntime(network(), X)
    started.run(X)
    event(external)
    assert_same(started.run(X), expected)
    if event in HARMLESS:
        assert_same(fresh.run(X), expected)
    else:
        with pytest.raises(ipusim.Error, match="overwritten since it was compiled"):
            fresh.run(X)


def test_a_weight_file_that_appears_later_is_not_used():
    write(network(), external=True)
    os.remove("m.onnx.data")
    model = ipusim.compile("m.onnx", target=SMALL)
    overwrite(external=True)
    with pytest.raises(ipusim.Error, match="No such file"):
        model.run(X)


def saved_undisturbed(path, steps, **options):
    trainer = ipusim.compile(network(), **TRAINING, **options)
    for _ in range(steps):
        trainer.run(X)
    trainer.save(path)
    return onnx.load(path)


@stored_both_ways
@pytest.mark.parametrize("event", IN_PLACE + HARMLESS)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_save_needs_neither_the_source_nor_the_folder(tmp_path, request, external, event, steps):
    if steps or event in HARMLESS:
        request.getfixturevalue("large")
    options = {"frozen": "v", "precision": "half"}
    write(network(), external)
    trainer = ipusim.compile("m.onnx", **TRAINING, **options)
    for _ in range(steps):
        trainer.run(X)
    event(external)
    trainer.save(tmp_path / "saved.onnx")
    saved = onnx.load(tmp_path / "saved.onnx")
    assert saved.graph.node == network().graph.node
    assert saved.graph.initializer[0] == network().graph.initializer[0]
    assert saved == saved_undisturbed(tmp_path / "expected.onnx", steps, **options)


def test_a_large_model_that_was_overwritten_before_it_was_read_is_not_saved(large):
    write(network(), external=False)
    trainer = ipusim.compile("m.onnx", **TRAINING)
    overwrite(external=False)
    with pytest.raises(ipusim.Error, match="overwritten"):
        trainer.save("saved.onnx")
    assert not os.path.exists("saved.onnx")


@stored_both_ways
def test_saving_over_the_source_and_going_on(large, monkeypatch, external):
    expected = saved_undisturbed("expected.onnx", 2, frozen="v")
    write(network(), external)
    if external:
        monkeypatch.setattr(checkpoint, "MOST_INLINE_BYTES", 0)
    trainer = ipusim.compile("m.onnx", **TRAINING, frozen="v")
    for _ in range(2):
        trainer.save("m.onnx")
        trainer.run(X)
    trainer.save("m.onnx")
    assert_same(run_onnxruntime("m.onnx", X), run_onnxruntime(expected, X), 0)


def test_a_proto_may_be_changed_once_it_is_compiled():
    proto = network()
    model, trainer = ipusim.compile(proto, target=SMALL), ipusim.compile(proto, **TRAINING)
    backend = ipusim.onnx_backend.prepare(proto, target=SMALL)
    proto.graph.node[1].op_type = "Relu"
    for tensor in proto.graph.initializer:
        tensor.raw_data = bytes(len(tensor.raw_data))
    expected = run_onnxruntime(network(), X)
    assert_same(model.run(X), expected)
    assert_same(backend.run(X)._asdict(), expected)
    trainer.save("saved.onnx")
    assert_same(run_onnxruntime("saved.onnx", X), expected)


def test_an_example_is_saved_after_its_checkpoint_and_folder_are_deleted(large, tmp_path):
    options = {"optimizer": SGD(lr=0.1), "dims": {"batch": 2}}
    first = ipusim.compile("example:mlp", **options)
    first.run(first.sample_inputs())
    first.save("first.onnx")
    resumed = ipusim.compile("first.onnx", **options)
    delete_the_folder(external=False)
    for each, name in ((first, "a.onnx"), (resumed, "b.onnx")):
        each.save(tmp_path / name)
    assert onnx.load(tmp_path / "a.onnx") == onnx.load(tmp_path / "b.onnx")


@pytest.mark.parametrize("form", ["path", "bytes"])
def test_a_popart_session_owns_its_model(tmp_path, form):
    write(network(), external=True)
    source = "m.onnx" if form == "path" else Path("m.onnx").read_bytes()
    device = popart.DeviceManager().createCpuDevice()
    session = popart.TrainingSession(source, popart.DataFlow(1, {}), "loss", popart.ConstSGD(0.1), device)
    overwrite(external=True)
    delete_the_folder(external=True)
    session.prepareDevice()
    session.weightsFromHost()
    session.modelToHost(tmp_path / "saved.onnx")
    assert_same(run_onnxruntime(tmp_path / "saved.onnx", X), run_onnxruntime(network(), X), 0)


@pytest.mark.parametrize("optimizer", [None, SGD()], ids=["inference", "training"])
def test_a_profile_reads_no_large_weights(optimizer):
    model = parse("(float[1, 8192] x) => (loss) { y = MatMul(x, w)  loss = ReduceSum<keepdims = 0>(y) }")
    weight = model.graph.initializer.add(name="w", dims=[8192, 8192], data_type=onnx.TensorProto.FLOAT)
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="zeros")
    onnx.save(model, "m.onnx")
    with open("zeros", "wb") as file:
        file.truncate(size := 4 * 8192**2)
    tracemalloc.start()
    ipusim.compile("m.onnx", target=SMALL, loss="loss", optimizer=optimizer).profile()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < size // 4


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn", "int2", "uint2"])
def test_an_external_checkpoint_keeps_narrow_weights_packed(monkeypatch, dtype):
    codes = np.random.default_rng(0).integers(2, size=(257, 259)).astype(getattr(ml_dtypes, dtype))
    model = parse(
        """(float[1, 257] x) => (loss) {
            v = DequantizeLinear(codes, scale)  h = MatMul(x, v)  y = Mul(h, w)
            loss = ReduceSum<keepdims = 0>(y)
        }""",
        opset=25, codes=codes, scale=np.float32(1), w=np.ones(259, np.float32),
    )  # fmt: skip
    monkeypatch.setattr(checkpoint, "MOST_INLINE_BYTES", 0)
    ipusim.compile(model, **TRAINING).save("saved.onnx")
    assert os.path.getsize("saved.onnx.data") < codes.size
    assert onnx.load("saved.onnx").graph.initializer[0].raw_data == model.graph.initializer[0].raw_data
    loss = ipusim.compile("saved.onnx", target=SMALL).run({"x": np.ones((1, 257))})["loss"]
    assert loss == codes.astype(np.float32).sum()


def test_a_checkpoint_saved_to_a_link_replaces_its_target():
    write(network(2), external=False)
    os.symlink("m.onnx", "latest.onnx")
    ipusim.compile(network(), **TRAINING).save("latest.onnx")
    assert os.path.islink("latest.onnx")
    assert_same(run_onnxruntime("m.onnx", X), run_onnxruntime(network(), X), 0)

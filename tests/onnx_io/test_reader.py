"""Model files, and weights that stay on disk."""

import os

import numpy as np
import onnx
import pytest

from ipusim import Error
from ipusim.onnx_io.checkpoint import save_checkpoint, whole_model
from ipusim.passes.fuse import fuse_elementwise
from ipusim.passes.precision import clamp_constants, set_precision
from ipusim.passes.schedule import schedule
from tests.support.interpreter import interpret
from tests.support.onnx_models import assert_same, cleaned, load, parse, random_inputs, run_onnxruntime


def small_model():
    random = np.random.default_rng(0)
    return parse(
        "(float[2,99] x) => (float[2,3] y) "
        "{ h = Gemm<transB=1>(x, w, b) g = Gather<axis=1>(h, i) y = Mul(g, s) }",
        i=[0, 1, 2],
        w=random.standard_normal((70, 99), np.float32),
        b=random.standard_normal(70, np.float32),
        s=np.float32(1),
    )


@pytest.fixture
def inline(tmp_path):
    onnx.save(small_model(), path := tmp_path / "modèle.onnx")
    return path


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(small_model(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def assert_right(graph):
    inputs = random_inputs(graph)
    assert_same(interpret(graph, inputs), run_onnxruntime(small_model(), inputs))


def test_only_large_inline_weights_are_deferred_and_they_outlive_the_file(inline):
    graph = load(inline)
    inline.unlink()
    assert [name for name in "iwbs" if graph.value(name).data.deferred] == ["w"]
    assert_right(graph)


def test_a_file_overwritten_after_loading_is_noticed(inline):
    graph = load(inline)
    inline.write_bytes(b"other")
    with pytest.raises(Error, match="overwritten"):
        graph.value("w").data.load()


def test_external_data_is_found_from_another_folder(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    graph = load(external.name)
    monkeypatch.chdir(external.parent.parent)
    assert_right(cleaned(graph))


def test_loaded_tensors_share_one_file_descriptor(external):
    graph, before = load(external), len(os.listdir("/dev/fd"))
    arrays = [graph.value("i").data.load() for _ in range(50)]
    assert len(os.listdir("/dev/fd")) <= before + 1
    assert arrays[-1].tolist() == [0, 1, 2]


def test_the_passes_give_the_same_graph_without_the_weight_file(external):
    def compiled():
        graph = cleaned(load(external))
        set_precision(graph, "half")
        for step in (clamp_constants, fuse_elementwise, schedule):
            step(graph)
        return str(graph)

    present = compiled()
    external.with_name("weights").unlink()
    assert compiled() == present


def test_a_short_or_missing_weight_file_is_named_with_the_tensor(external):
    weights, data = external.with_name("weights"), load(external).value("w").data
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(Error, match=r"weights is cut short.*'w'"):
        data.load()
    weights.unlink()
    with pytest.raises(Error, match=r"'w' from .*weights: No such file"):
        data.load()


@pytest.mark.parametrize("absolute", [False, True])
def test_data_outside_the_folder_is_refused(external, absolute):
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(external.with_name("weights")) if absolute else "../weights"
    (path := external.parent / "inner" / "model.onnx").parent.mkdir()
    path.write_bytes(model.SerializeToString())
    with pytest.raises(Error, match="outside the model's folder"):
        load(path).value("w").data.load()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch checkpoint"),
        (b"hello, world", "not an ONNX model"),
        (small_model().SerializeToString()[:5000], "cut short"),
        (small_model().SerializeToString().replace(b"transB", b"trans\xff"), "not UTF-8"),
    ],
    ids=["empty", "pointer", "checkpoint", "text", "truncated", "garbled"],
)
def test_what_is_not_a_model_is_named(tmp_path, contents, message):
    (path := tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(Error, match=rf"bad\.onnx: .*{message}"):
        load(path)


@pytest.mark.parametrize("name", ["absent.onnx", "."])
def test_a_path_that_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(Error, match="cannot read the model"):
        load(tmp_path / name)


@pytest.mark.parametrize("copy", ["checkpoint", "whole"])
def test_a_copy_of_a_model_needs_none_of_its_external_data(tmp_path, copy):
    model = parse("""(bool c) => (y) {
        k = Constant<value = float[2] {0, 0}>()
        y = If(c) <then_branch = a () => (p) { p = Add(k, w) }, else_branch = b () => (q) { q = Neg(k) }>
    }""")
    constant, choice = model.graph.node
    constant.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([1, 2]), "k"))
    choice.attribute[0].g.initializer.append(onnx.numpy_helper.from_array(np.float32([10, 20]), "w"))
    path, options = tmp_path / "model.onnx", {"size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, location="weights", **options)
    if copy == "whole":
        copied = whole_model(path)
    else:
        save_checkpoint(path, copied := tmp_path / "copy.onnx", {}, lambda name: False)
    (tmp_path / "weights").unlink()
    assert interpret(load(copied), {"c": True})["y"].tolist() == [11, 22]

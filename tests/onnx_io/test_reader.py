"""Model files, and weights that stay on disk."""

import os

import numpy as np
import onnx
import pytest

import ipusim
from ipusim import Error, SimulationWarning
from ipusim.onnx_io.checkpoint import save_checkpoint, whole_model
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


def test_a_model_may_have_more_weight_files_than_a_process_can_open(tmp_path):
    names = [f"w{index}" for index in range(300)]
    model = parse(
        f"() => (y) {{ y = Sum({', '.join(names)}) }}", **{x: np.ones(5000, np.float32) for x in names}
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = len(os.listdir("/dev/fd"))
    graph = load(tmp_path / "m.onnx")
    assert len(os.listdir("/dev/fd")) < before + 200
    assert set(interpret(graph, {})["y"]) == {300}


@pytest.mark.parametrize("precision", ["float", "half"])
@pytest.mark.parametrize("attributes", [False, True])
def test_small_tensors_are_seen_wherever_they_are_stored(tmp_path, precision, attributes):
    model = parse(
        """(float[4, 64] x) => (y) {
            two = Constant<value = float {2}>()
            mean = ReduceMean(x, last)  centred = Sub(x, mean)  squares = Pow(centred, two)
            variance = ReduceMean(squares, last)  padded = Add(variance, epsilon)  root = Sqrt(padded)
            normal = Div(centred, root)  y = Mul(normal, scale)
        }""",
        last=[-1], epsilon=np.float32(1e-5), scale=np.linspace(1, 2, 64, dtype=np.float32),
    )  # fmt: skip
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32(2), "two"))
    inputs = {"x": 300 * np.random.default_rng(0).standard_normal((4, 64), np.float32)}
    expected, inside = run_onnxruntime(model, inputs), ipusim.compile(model, precision=precision)
    options = {"size_threshold": 0, "convert_attribute": attributes}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    outside = ipusim.compile(tmp_path / "m.onnx", precision=precision)
    assert (str(outside.graph), outside.profile().cycles) == (str(inside.graph), inside.profile().cycles)
    assert_same(outside.run(inputs), expected, 5e-3)


@pytest.mark.parametrize(
    ("length", "message"), [(1000, r"weights is cut short.*'w'"), (None, r"'w' from .*weights: No such file")]
)
def test_a_short_or_missing_weight_file_is_named_with_the_tensor(external, length, message):
    weights = external.with_name("weights")
    os.truncate(weights, length) if length else weights.unlink()
    with pytest.warns(SimulationWarning, match="scalar constants cannot be read"):
        graph = load(external)
    with pytest.raises(Error, match=message):
        graph.value("w").data.load()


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

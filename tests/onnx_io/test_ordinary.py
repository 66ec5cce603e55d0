"""What ordinary files and callers do, from `compile` to the results."""

import types
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import ipusim
from ipusim import Error, SimulationWarning
from tests.support.onnx_models import SMALL, assert_same, one_node, parse

X = np.arange(6, dtype=np.float32).reshape(2, 3)
DOUBLING = parse("(float[2, 3] x) => (y) { y = Add(x, x) }")


def run(model, mode="buffers", **inputs):
    return ipusim.compile(model, target=SMALL).run(inputs, mode=mode)


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
def test_outputs_that_are_inputs_constants_scalars_or_empty(mode):
    text = """(float[2, 3] x, float s, float[0, 3] none, float[9] unused, float[2, 3] w)
    => (x, w, c, t, e, p) {
        c = Constant <value_ints = [7, 8]> ()
        t = Neg(s)
        e = Exp(none)
        f = Transpose(none)
        p = MatMul(f, e)
    }"""
    none, s = np.zeros((0, 3), np.float32), np.float32(2)
    expected = {"x": X, "w": -X, "c": np.array([7, 8]), "t": np.array(-s), "e": none, "p": none.T @ none}
    assert_same(run(parse(text, w=-X), mode, x=X, s=s, none=none), expected)


def test_an_initialiser_that_is_listed_as_an_input_is_not_fed():
    with pytest.raises(Error, match="'w' has an initialiser"):
        run(parse("(float[2, 3] x, float[2, 3] w) => (y) { y = Add(x, w) }", w=X), x=X, w=X)


@pytest.mark.parametrize("x", [X.astype("f8"), X.astype("i4"), X.astype(">f4"), X.T.copy().T, X.tolist()])
def test_inputs_that_convert_safely(x):
    assert_same(run(DOUBLING, x=x), {"y": 2 * X})


@pytest.mark.parametrize(("dtype", "x"), [("int32", 0.5), ("int32", 2**31), ("float", 1e39), ("float", 1j)])
def test_inputs_that_do_not(dtype, x):
    with pytest.raises(Error, match="cannot hold these values"):
        run(parse(f"({dtype} x) => (y) {{ y = Neg(x) }}"), x=x)


@pytest.mark.parametrize(
    "wrap", [onnx.ModelProto.SerializeToString, lambda model: types.SimpleNamespace(model_proto=model)]
)
def test_a_model_may_be_bytes_or_an_exported_program(wrap):
    assert_same(run(wrap(DOUBLING), x=X), {"y": 2 * X})


def test_names_and_paths_outside_ascii_with_every_tensor_external(tmp_path, monkeypatch):
    model = parse("(float[2, 3] x) => (y) { h = Add(x, w)  y = Reshape(h, shape) }", w=X, shape=[3, -1])
    model.graph.input[0].name = model.graph.node[0].input[0] = "入力"
    model.graph.node[0].name = "сложение"
    path = tmp_path / "modèle.onnx"
    onnx.save(model, path, save_as_external_data=True, location="poids à part", size_threshold=0)
    monkeypatch.chdir(tmp_path.parent)
    assert_same(run(path, 入力=X), {"y": 2 * X.reshape(3, 2)})


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_narrow_initialisers_as_popart_writes_them(dtype):
    weights = np.array([1, -2, 3, -4, 5], dtype)
    model = parse("() => (w) { }", w=weights)
    model.graph.initializer[0].ClearField("raw_data")
    padded = weights.tobytes() + bytes(-weights.nbytes % 4)
    model.graph.initializer[0].int32_data.extend(np.frombuffer(padded, np.int32))
    assert_same(run(model), {"w": weights})


@pytest.mark.parametrize(
    ("x", "w", "what"),
    [(2**40, 0, "input 'x0'"), (0, 2**40, "constant 'x1'"), (2**20, 2**20, "output 'y0'")],
)
def test_a_value_beyond_32_bits_is_exact_and_warned_of(x, w, what):
    model, inputs = one_node("Mul", [np.array([x + 1]), [w + 1]])
    with pytest.warns(SimulationWarning) as caught:
        assert run(model, **inputs)["y0"].tolist() == [(x + 1) * (w + 1)]
    assert what in str(caught[0].message)


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
@pytest.mark.parametrize(
    ("kind", "body", "x", "y"),
    [
        ("int64", "s = Mul(x, x)  y = Div(s, x)", 2**20, 2**20),
        ("int64", "s = ReduceProd(x)  y = Div(s, x)", 2**20, 2**20),
        ("double", "s = Exp(x)  y = Log(s)", 100, 100),
    ],
)
def test_an_intermediate_value_beyond_32_bits_is_warned_of(kind, body, x, y, mode):
    model = ipusim.compile(parse(f"({kind}[2] x) => (y) {{ {body} }}"), target=SMALL)
    with pytest.warns(SimulationWarning, match="intermediate value"):
        assert model.run({"x": [x, x]}, mode=mode)["y"].tolist() == pytest.approx([y, y])
    with warnings.catch_warnings(action="error"):
        model.run({"x": [3, 3]}, mode=mode)


def test_a_double_beyond_float_is_warned_of():
    with pytest.warns(SimulationWarning) as caught:
        assert run(parse("(double x) => (y) { y = Sqrt(x) }"), x=1e60)["y"] == 1e30
    assert "does not fit the float32" in str(caught[0].message)


def test_a_slice_to_the_largest_integer_is_right_and_quiet():
    with warnings.catch_warnings(action="error"):
        assert_same(run(one_node("Slice", [X, [1], [2**63 - 1], [1]])[0], x0=X), {"y0": X[:, 1:]})


def test_too_little_host_memory_is_a_refusal():
    model = ipusim.compile(parse("(float[1000000, 1000000] x) => (y) { y = Neg(x) }"), target=SMALL)
    with pytest.raises(Error, match="too little memory"):
        model.sample_inputs()


@pytest.mark.slow
def test_a_chain_of_20_000_nodes(monkeypatch):
    monkeypatch.delenv("IPUSIM_VERIFY")
    kinds = ["Neg", "Transpose", "Abs", "Transpose", "Relu"]
    steps = " ".join(f"x{n + 1} = {kinds[n % 5]}(x{n})" for n in range(20_000))
    assert_same(run(parse(f"(float[2, 3] x0) => (x20000) {{ {steps} }}"), x0=X), {"x20000": X})


@pytest.mark.slow
def test_a_model_over_2_gb(tmp_path):
    rows, width = 2**19 + 8, 2**10
    with (tmp_path / "table").open("wb") as file:  # sparse, but for its last row
        file.seek((rows - 1) * width * 4)
        file.write(np.arange(width, dtype=np.float32).tobytes())
    model = parse("(int64[2] x) => (y) { y = Gather(table, x) }")
    table = model.graph.initializer.add(name="table", data_type=TensorProto.FLOAT, dims=[rows, width])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.warns(SimulationWarning, match="would not fit"):
        y = ipusim.compile(tmp_path / "model.onnx").run({"x": [0, -1]})["y"]
    assert y.tolist() == [[0] * width, list(range(width))]


@pytest.mark.parametrize("product", ["MatMul(x, w)", "Gemm<transB = 1>(x, w)"])
def test_weights_given_as_a_fill_take_the_memory_of_stored_ones(product):
    filled = parse(f"""(float[4, 128] x) => (y) <int64[2] shape = {{128, 128}}> {{
        w = ConstantOfShape<value = float[1] {{0.5}}>(shape)
        y = {product}
    }}""")
    stored = parse(f"(float[4, 128] x) => (y) {{ y = {product} }}")
    stored.graph.initializer.append(onnx.numpy_helper.from_array(np.full((128, 128), 0.5, "f4"), "w"))
    first, second = (ipusim.compile(each, target=SMALL) for each in (filled, stored))
    assert first.profile().to_dict()["tiles"] == second.profile().to_dict()["tiles"]
    assert np.all(first.run({"x": np.ones((4, 128))}, mode="tiles")["y"] == 64)

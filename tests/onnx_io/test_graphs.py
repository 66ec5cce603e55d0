"""Subgraphs, functions, sequences, random numbers, narrow dtypes and PopART's operators."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import ipusim
from ipusim import Error, ops
from tests.support.graph_cases import ALL, CALLEE, loop
from tests.support.onnx_models import SMALL, assert_same, load, one_node, op_counts, parse, run_onnxruntime
from tests.support.operator_cases import f


@pytest.mark.parametrize("name", ALL)
def test_values(name):
    model, formula = ALL[name]
    compiled = ipusim.compile(model, target=SMALL)
    for seed, mode in enumerate(["buffers", "tiles"] * 2):
        inputs = compiled.sample_inputs(seed)
        expected = {"y": formula(*inputs.values())} if formula else run_onnxruntime(model, inputs)
        assert_same(compiled.run(inputs, mode=mode), expected)


def test_a_branch_waits_for_what_it_reads_from_outside():
    model = onnx.ModelProto()
    model.CopyFrom(ALL["if on data"][0])
    model.graph.node.append(model.graph.node.pop(2))
    x = np.ones(3, np.float32)
    assert ipusim.compile(model, target=SMALL).run({"x": x})["y"] == pytest.approx(1 + np.exp(x))


def test_the_trips_of_a_loop_share_its_constants():
    graph = load(loop('n, ""', "again = Identity(go) w = Constant <value = float[3] {1, 2, 3}> ()", n=5))
    assert sum(x.shape == (3,) and x.data is not None for x in graph.values.values()) == 1


def test_equal_callees_become_one_subgraph():
    call = f"ai.graphcore.Call {CALLEE % 'a'}"
    graph = load(parse(f"(float[2, 4] x) => (float y) {{ t = {call} (x)  y = {call} (t) }}"))
    assert [type(node.op) for node in graph] == [ops.Call] * 2
    assert len(graph.subgraphs()) == 1


def doubling_functions(depth, last):
    header = '<domain: "ai.graphcore", opset_import: ["" : 20, "ai.graphcore" : 1]>'
    calls = [f"ai.graphcore.F{level + 1}" for level in range(depth - 1)] + [last]
    functions = (f"{header} F{n} (a) => (c) {{ b = {x}(a)  c = {x}(b) }}" for n, x in enumerate(calls))
    return parse(f"(float[2] x) => (float[2] y) {{ y = ai.graphcore.F0(x) }} {' '.join(functions)}")


BY_COUNTER = "at = Reshape(i, one) part = Slice(x, at, at)"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (doubling_functions(40, "Neg"), "beyond the limit of 500,000"),
        (doubling_functions(2, "ai.graphcore.F0"), "calls itself"),
        (doubling_functions(2, "Foo"), "not supported.*\n  Foo"),
        (
            loop('n, ""', f"again = Identity(go) {BY_COUNTER}", n=10**9, one=[1]),
            "beyond the limit of 500,000",
        ),
        (loop("n, yes", f"again = Not(go) {BY_COUNTER}", n=[1, 2], yes=True, one=[1]), "expected one number"),
        (loop('"", yes', "again = Identity(go)", yes=True), "it never ends"),
        (loop('"", yes', "again = IsNaN(t)", yes=True), r"\(Loop\): expected one condition, not .*\[3\]"),
        (
            loop("n, yes", "sum = ReduceSum(t) again = IsNaN(sum)", scanned=True, n=5, yes=True),
            r"\(Loop\): it has scan outputs, so .*depends on the values of input 'x'",
        ),
        (loop('n, ""', "again = Add(go, x)", n=1), r"\(Loop\): node 'Add_0' \(Add\)"),
        (parse("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }"), "'y' is not a tensor"),
        (parse('(float[2] x) => (float y) { y = ai.graphcore.Scale <scale = "2"> (x) }'), "wrong type"),
        (
            parse("(bool[2] x) => (a) { a = NonZero(x)  b = Compress(x, x)  s = Shape(x)  c = NonZero(s) }"),
            "NonZero, whose shape .*: 'NonZero_0'\n  Compress, whose",
        ),
    ],
)
def test_refusals(model, message):
    with pytest.raises(Error, match=message):
        load(model)


def test_a_function_takes_the_placement_of_its_call():
    model = doubling_functions(2, "Neg")
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("__ipu_number", 1))
    assert [node.settings.ipu for node in load(model)] == [1] * 4


def draw(operator, *operands, **attributes):
    model, inputs = one_node(operator, operands, **attributes)
    compiled = ipusim.compile(model, target=SMALL)
    first, second = (compiled.run(inputs)["y0"] for _ in range(2))
    assert not np.array_equal(first, second)
    assert np.array_equal(first, ipusim.compile(model, target=SMALL).run(inputs, mode="tiles")["y0"])
    return first


def test_random_numbers_follow_their_distributions():
    uniform = draw("RandomUniform", shape=[20_000], low=2.0, high=4.0)
    assert np.quantile(uniform, [0, 0.25, 1]) == pytest.approx([2, 2.5, 4], abs=0.03)
    normal = draw("RandomNormalLike", f(20_000), mean=1.0, scale=2.0, seed=5.0)
    assert np.quantile(normal, [0.1587, 0.5, 0.9772]) == pytest.approx([-1, 1, 5], abs=0.15)
    assert draw("Bernoulli", np.full(20_000, 0.2, np.float32)).mean() == pytest.approx(0.2, abs=0.01)
    classes = draw("Multinomial", np.log(np.float32([[1, 2, 7]])), sample_size=20_000)
    assert np.bincount(classes[0]) / 20_000 == pytest.approx([0.1, 0.2, 0.7], abs=0.015)


def test_dropout_follows_its_own_training_mode():
    kept = draw("Dropout", np.ones(20_000, np.float32), 0.25, True, seed=3)
    assert np.unique(kept) == pytest.approx([0, 4 / 3])
    assert kept.mean() == pytest.approx(1, abs=0.02)
    assert op_counts(load(one_node("Dropout", [f(9), 0.5, False])[0], training=True)) == {}


NARROW = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"]


@pytest.mark.parametrize("name", NARROW)
def test_narrow_dtypes_convert_as_ml_dtypes_does(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    if "float" in name:
        numbers = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
        numbers = numbers[~np.isnan(numbers)]
    else:
        numbers = np.arange(-20, 20)
    expected = numbers.astype(dtype)
    assert ipusim.kernels.cast(numbers, dtype).tobytes() == expected.tobytes()
    np.testing.assert_array_equal(ipusim.kernels.cast(expected, np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("name", ["int8", *NARROW])
@pytest.mark.parametrize("columns", [256, 255])
def test_quantised_weights_are_charged_as_they_are_stored(tmp_path, name, columns):
    weights = np.random.default_rng(0).integers(-2, 2, (511, columns)).astype(name)
    text = f"(float[2, 511] x) => (float[2, {columns}] y) {{ v = DequantizeLinear(w, s)  y = MatMul(x, v) }}"
    onnx.save(model := parse(text, 25, w=weights, s=np.float32(0.5)), tmp_path / "model.onnx")
    compiled, x = ipusim.compile(tmp_path / "model.onnx", target=SMALL), f(2, 511)
    stored = sum(x.type.size * x.dtype.itemsize for x in compiled.graph.values.values() if x.data)
    scales_and_padding = 6 * 4 * columns  # each column is four groups of 128
    assert 0 <= stored - len(model.graph.initializer[0].raw_data) <= scales_and_padding
    assert_same(compiled.run({"x": x}), {"y": x @ weights.astype(np.float32) / 2}, 1e-4)


@pytest.mark.parametrize("options", [{}, {"precision": "half", "partials": "half"}, {"precision": "fp8"}])
def test_an_integer_product_stays_exact_at_any_precision(options):
    text = """(uint8[2, 600] x, float s) => (int32[2, 3] sums, float[2, 3] y) {
        sums = MatMulInteger(x, w)
        wide = Cast <to = 1> (sums)
        scale = Mul(s, s)
        y = Mul(wide, scale)
    }"""
    x, w = np.full((2, 600), 255, np.uint8), np.full((600, 3), 253, np.uint8)
    results = ipusim.compile(parse(text, w=w), target="c600", **options).run({"x": x, "s": 1e-4})
    assert np.all(results["sums"] == 600 * 255 * 253)
    assert results["y"] == pytest.approx(600 * 255 * 253e-8, 2e-3)

"""Half may round, and activations may overflow, but the conversion keeps the model's meaning."""

import numpy as np
import onnx
import pytest

import ipusim
from ipusim import tilelib
from ipusim.extend import Op, converts, op, opx
from tests.support.half_graphs import RandomGraph
from tests.support.onnx_models import SMALL, parse, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("error")

LOWEST = np.finfo(np.float32).min
SOFTMAX_OF_SUM = "(float[2, 3] x, float[2, 3] m) => (y) { s = Add(x, m)  y = Softmax(s) }"


def f32(x):
    return np.array(x, np.float32)


def f16(x):
    return np.array(x, np.float16)


def in_half(model, **options):
    return ipusim.compile(model, **{"target": SMALL, "precision": "half"} | options)


def assert_as_in_float(model, tolerance=2e-3, **inputs):
    """Returns why nodes were kept in float."""
    compiled = in_half(model)
    for name, expected in run_onnxruntime(model, inputs).items():
        np.testing.assert_allclose(compiled.run(inputs)[name], expected, tolerance, tolerance / 1000)
    return compiled.profile().setup.kept_in_float


def product_dtypes(compiled):
    return {node.output.dtype.name for node in compiled.graph if node.op.type == "MatMul"}


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_graphs(first):
    compared = 0
    for seed in range(first, first + 100):
        graph = RandomGraph(seed)
        last = graph.activations[-1]
        activations = run_onnxruntime(graph.model(graph.activations), graph.inputs)
        if not all(2**-7 < np.abs(x).max() < 2**11 for x in activations.values()):
            continue
        expected = activations[last]
        rounded = run_onnxruntime(graph.model([last], rounded=True), graph.inputs)[last]
        actual = in_half(graph.model([last])).run(graph.inputs)[last]
        assert np.isfinite(actual).all(), f"seed {seed}"
        if np.abs(rounded - expected).max() < 1e-3 * np.abs(expected).max():  # else it is ill-conditioned
            np.testing.assert_allclose(
                actual, expected, 0, 3e-2 * np.abs(expected).max(), err_msg=f"seed {seed}"
            )
            compared += 1
    assert compared > 50


def test_a_constant_beyond_the_range():
    model = parse("(float[1] x) => (y) { [scale] y = Div(x, c) }", c=f32(65535))
    assert assert_as_in_float(model, x=f32([60000])) == {"scale": "a constant outside half's range"}


def test_the_layers_after_such_a_constant_are_half():
    text = "(float[2, 4] x) => (y) { a = Div(x, c)  b = MatMul(a, w)  d = Relu(b)  y = MatMul(d, w) }"
    model = parse(text, c=f32(65535), w=np.eye(4, dtype=np.float32))
    assert_as_in_float(model, x=np.full((2, 4), 65535, np.float32))
    assert product_dtypes(in_half(model)) == {"float16"}


@pytest.mark.parametrize("precision", [None, "half"])
@pytest.mark.parametrize(
    ("c", "x", "y"), [(65504, 60000, 5504), (-65504, -60000, -5504), (2**-24, 0, 2**-24)]
)
def test_a_constant_that_half_holds_is_exact(precision, c, x, y):
    compiled = in_half(parse("(float16[1] x) => (y) { y = Sub(c, x) }", c=f16(c)), precision=precision)
    assert compiled.run({"x": f16([x])})["y"] == [y] and not compiled.profile().setup.kept_in_float


@pytest.mark.parametrize(
    "body",
    [
        "c = Sub(x, means)  a = Div(c, deviations)",
        "big = IsInf(x)  a = Where(big, largest, x)",
        "a = Mul(x, almost)",
    ],
)
def test_what_prepares_an_input_leaves_the_layers_half(body):
    model = parse(
        f"(float[1, 2] x) => (y) {{ {body}  b = MatMul(a, w)  d = LeakyRelu(b)  y = MatMul(d, w) }}",
        means=f32([1, 3e5]),
        deviations=f32([2, 1e5]),
        largest=-LOWEST,
        almost=f32(0.9999),
        w=f32([[1, 0], [0, 1]]),
    )
    assert_as_in_float(model, x=f32([[3, 5]]))
    assert product_dtypes(in_half(model)) == {"float16"}


@pytest.mark.parametrize("factor", [2e-4, 1000])
def test_factors_that_leave_the_range_together(factor):
    text = "(float[2] x) => (y) { a = Mul(x, s)  b = Mul(a, s)  c = Div(b, s)  y = Div(c, s) }"
    assert_as_in_float(parse(text, s=f32(factor)), x=f32([1, 3]))


def test_a_large_table_is_inspected_if_it_is_applied_element_by_element():
    text = "(float[1] x) => (y) { a = Mul(x, table)  y = Div(a, c) }"
    assert_as_in_float(
        parse(text, table=np.linspace(1e8, 1e9, 10_000, dtype=np.float32), c=f32(1e9)), x=f32([3])
    )


def test_large_weights_that_half_cannot_hold():
    text, x = (
        "(float[1, 128] x) => (y) { [dense] a = MatMul(x, w)  y = Mul(a, c) }",
        np.ones((1, 128), np.float32),
    )
    assert_as_in_float(parse(text, w=np.full((128, 64), 1e-9, np.float32), c=f32(1e9)), x=x)
    model = parse(text, w=np.full((128, 64), 1e9, np.float32), c=f32(1e-9))
    with pytest.raises(ipusim.Error, match=r"'w' holds 1e\+09.*keep_float='dense'"):
        in_half(model).run({"x": x})
    np.testing.assert_allclose(in_half(model, keep_float="dense").run({"x": x})["y"], 128, 1e-3)


@pytest.mark.parametrize("low", [-np.inf, -1e9, LOWEST])
@pytest.mark.parametrize("x", [[1, 2, 3], [-20_000, -20_000, 20_000]])
def test_a_fed_mask(low, x):
    inputs = {"x": f32([x, x]), "m": f32([[0, 0, low], [low, 0, low]])}
    assert assert_as_in_float(parse(SOFTMAX_OF_SUM), **inputs) == {}
    assert not ipusim.check_numerics(parse(SOFTMAX_OF_SUM), inputs, target=SMALL).overflows


@pytest.mark.parametrize("low", [-np.inf, -1e9])
@pytest.mark.parametrize(
    "body",
    [
        "k = Mul(m, two)  s = Add(x, k)",
        "k = Neg(m)  s = Sub(x, k)",
        "k = Max(m, floor)  s = Add(x, k)",
        "s = Min(x, m)",
        "k = Log(flags)  s = Add(x, k)",
    ],
)
def test_a_fed_mask_that_is_worked_on(body, low):
    text = f"(float[3] x, float[3] m, float[3] flags) => (y) {{ {body}  y = Softmax(s) }}"
    model = parse(text, two=f32(2), floor=f32(-1e4))
    assert_as_in_float(model, x=f32([1, 2, 3]), m=f32([0, 0, low]), flags=f32([1, 1, 0]))


def test_a_row_that_is_wholly_masked():
    assert_as_in_float(parse(SOFTMAX_OF_SUM), x=f32([[1, 20, 300]] * 2), m=f32([[LOWEST] * 3, [0] * 3]))


@pytest.mark.parametrize("low", [-np.inf, LOWEST])
def test_exported_attention_zeroes_only_a_row_of_infinities(low):
    text = """(float[2, 3] x, bool[2, 3] visible) => (y) {
        m = Where(visible, zero, low)  s = Add(x, m)  p = Softmax(s)
        empty = IsNaN(p)  y = Where(empty, zero, p)
    }"""
    inputs = {"x": f32([[1, 2, 3]] * 2), "visible": np.array([[False] * 3, [True, True, False]])}
    assert assert_as_in_float(parse(text, zero=f32(0), low=f32(low)), **inputs) == {}


@pytest.mark.parametrize("c", [[1e5, 1e5, 1e5], [-1e5, -2e5, -3e5]])
def test_a_large_constant_before_a_softmax_need_not_be_a_mask(c):
    assert_as_in_float(
        parse("(float[3] x) => (y) { s = Add(x, c)  y = Softmax(s) }", c=f32(c)), x=f32([1, 2, 3])
    )


@pytest.mark.parametrize("low", [-np.inf, -65504])
@pytest.mark.parametrize(
    "body",
    [
        "s = Add(x, stored)  y = Softmax(s)",
        "s = Add(x, m)  y = Softmax(s)",
        "a = Add(x, stored)  s = Add(a, m)  y = Softmax(s)",
        "a = Add(x, m)  s = Cast<to = 1>(a)  y = Softmax(s)",
        "s = Add(x, stored)  y = ReduceMax(s)",
        "s = Add(x, m)  y = ReduceLogSumExp(s)",
    ],
)
def test_the_masks_of_a_model_that_is_half_already(body, low):
    mask = f16([0, 0, low])
    model = parse(f"(float16[3] x, float16[3] m) => (y) {{ {body} }}", stored=mask)
    inputs = {"x": f16([-100, -101, -50]), "m": mask}
    actual = in_half(model, precision=None).run(inputs)["y"]
    np.testing.assert_allclose(actual, run_onnxruntime(model, inputs)["y"], 2e-3, strict=True)


def test_a_mask_that_is_returned():
    model = parse("(float[2] x, bool[2] b) => (y) { y = Where(b, x, low) }", low=f32(-np.inf))
    assert_as_in_float(model, x=f32([1, 2]), b=np.array([True, False]))


def test_an_infinite_input_stays_infinite():
    assert_as_in_float(parse("(float[2] x) => (y) { y = Exp(x) }"), x=f32([1, -np.inf]))


@pytest.mark.parametrize(("file", "precision"), [("float", "half"), ("float16", None)])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = ReduceL2(x)", [500]),
        ("y = LpNormalization(x)", [0.6, 0.8]),
        ("s = Mul(x, x)  t = ReduceSum(s)  r = Sqrt(t)  y = Div(x, r)", [0.6, 0.8]),
        ('t = Einsum<equation = "i,i->">(x, x)  y = Sqrt(t)', 500),
    ],
)
def test_a_sum_of_squares(file, precision, body, expected):
    compiled = in_half(parse(f"({file}[2] x) => (y) {{ {body} }}"), precision=precision)
    np.testing.assert_allclose(compiled.run({"x": [300, 400]})["y"], expected, 1e-3)
    assert "a sum of squares" in compiled.profile().setup.kept_in_float.values()


def test_an_epsilon():
    text = "(float[2] x) => (y) { a = Abs(x)  [clip] c = Clip(a, e)  [divide] y = Div(x, c) }"
    reasons = assert_as_in_float(parse(text, e=f32(1e-12)), x=f32([0, 2]))
    assert reasons == dict.fromkeys(["clip", "divide"], "an epsilon that half would lose")


@pytest.mark.parametrize("epsilon", [1e-4, 1e-6])
@pytest.mark.parametrize(
    "body",
    [
        "c = Clip(p, e, below)  d = Sub(one, c)  y = Log(d)",
        "c = Clip(p, e, below)  d = Sub(one, c)  r = Div(c, d)  y = Log(r)",
        "d = Sub(above, p)  y = Log(d)",
        "c = Mul(p, below)  y = Atanh(c)",
        "c = Min(p, below)  s = Mul(c, c)  d = Sub(one, s)  r = Sqrt(d)  y = Reciprocal(r)",
    ],
)
def test_an_epsilon_beside_one(body, epsilon):
    numbers = {"e": f32(epsilon), "below": f32(1 - epsilon), "one": f32(1), "above": f32(1 + epsilon)}
    assert_as_in_float(parse(f"(float[3] p) => (y) {{ {body} }}", **numbers), p=f32([0, 0.5, 1]))


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, e)  t = MatMul(a, ones)  y = Div(x, t)",
        "a = Add(x, e)  t = Mul(a, a)  y = Div(x, t)",
        "t = Add(x, fed)  y = Div(x, t)",
        "a = Add(x, e)  y = Sign(a)",
    ],
)
def test_an_epsilon_further_from_what_it_guards(body):
    model = parse(f"(float[2, 2] x, float fed) => (y) {{ {body} }}", e=f32(1e-12), ones=f32([[1], [1]]))
    assert_as_in_float(model, x=f32([[0, 0], [1, 2]]), fed=f32(1e-12))


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(x, x)  t = MatMul(s, ones)  y = Sqrt(t)",
        "a = Mul(x, three)  s = Mul(a, x)  t = ReduceSum(s)  y = Sqrt(t)",
        "a = Transpose(x)  t = MatMul(x, a)  y = Sqrt(t)",
        "s = Mul(x, z)  d = ReduceSum(s)  n = ReduceL2(x)  m = ReduceL2(z)  k = Mul(n, m)  y = Div(d, k)",
        "d = MatMul(x, z)  n = ReduceL2(x)  m = ReduceL2(z)  k = Mul(n, m)  y = Div(d, k)",
    ],
)
def test_other_spellings_of_squares(body):
    model = parse(f"(float[2, 2] x, float[2, 2] z) => (y) {{ {body} }}", three=f32(3), ones=f32([[1], [1]]))
    assert_as_in_float(model, x=f32([[300, 400], [500, 100]]), z=f32([[200, 400], [300, 600]]))


def test_the_logarithm_of_a_small_probability():
    assert_as_in_float(parse("(float[3] x) => (y) { p = Softmax(x)  y = Log(p) }"), x=f32([1, 0, -30]))


@pytest.mark.parametrize("kind", ["int64", "uint8"])
def test_an_angle_of_a_position_and_a_fed_frequency(kind):
    text = f"({kind}[2] p, float[1] f) => (y) {{ a = Cast<to = 1>(p)  b = Mul(a, f)  y = Cos(b) }}"
    assert_as_in_float(parse(text), p=np.array([201, 255], kind), f=f32([0.7499]))


@pytest.mark.parametrize(
    "body",
    [
        "g = Reshape(fed, row)  b = Mul(a, g)",
        "g = Reshape(fed, row)  b = MatMul(a, g)",
        "g = Gather(stored, order)  b = Mul(a, g)",
        "g = Sqrt(fed)  b = Mul(a, g)",
        "b = Mul(time, stored)",
        "b = Gather(table, p)",
    ],
)
def test_all_that_an_angle_is_made_of(body):
    frequencies, p = f32(0.9371 ** np.arange(8)), np.array([[1000], [4001]])
    model = parse(
        f"(int64[2, 1] p, float[2, 1] time, float[8] fed, int64[8] order) => (y) "
        f"{{ a = Cast<to = 1>(p)  {body}  y = Cos(b) }}",
        row=[1, 8],
        stored=frequencies,
        table=f32(np.arange(4096)[:, None] * frequencies),
    )
    assert_as_in_float(model, p=p, time=f32(p + 0.3), fed=frequencies, order=np.arange(8))


@pytest.mark.parametrize(
    ("kind", "n", "body"),
    [
        ("int64[1]", np.array([100_001]), "y = Mul(a, x)"),
        ("bool[70000]", np.ones(70_000, bool), "s = ReduceSum(a)  y = Div(x, s)"),
        ("uint8[1000]", np.full(1000, 200, np.uint8), "s = ReduceSum(a)  y = Mul(s, x)"),
    ],
)
def test_a_count_beyond_the_range(kind, n, body):
    model = parse(f"({kind} n, float[1] x) => (y) {{ a = Cast<to = 1>(n)  {body} }}")
    assert_as_in_float(model, n=n, x=f32([0.25]))


def test_indices_that_are_fed_as_floats():
    model = parse("(float[2] x) => (y) { y = Cast<to = 7>(x) }")
    assert in_half(model).run({"x": [2049, 100_001]})["y"].tolist() == [2049, 100_001]


@op
class Wave(Op):
    def infer(self, x):
        return x

    def reference(self, x):
        return np.cos(0.7499 * x)


@op
class ExactWave(Wave):
    needs_float = True


@opx(Wave, ExactWave)
def wave(g, node, op, x):
    return tilelib.map(g, lambda x: np.cos(0.7499 * x), x, name=node.name)


converts("Wave", domain="test.half")(lambda b, x: b(Wave(), x))
converts("ExactWave", domain="test.half")(lambda b, x: b(ExactWave(), x))


@pytest.mark.parametrize(
    ("kind", "name", "reason"), [("int64", "Wave", "integers"), ("float", "ExactWave", "needs float")]
)
def test_a_users_own_op(kind, name, reason):
    model = parse(f"({kind}[16] p) => (y) {{ a = Cast<to = 1>(p)  [wave] y = test.half.{name}(a) }}")
    model.opset_import.append(onnx.helper.make_opsetid("test.half", 1))
    compiled, p = in_half(model), np.arange(1000, 1016)
    np.testing.assert_allclose(compiled.run({"p": p})["y"], np.cos(0.7499 * p), 0, 1e-4)
    assert reason in compiled.profile().setup.kept_in_float["wave"]


def test_a_sum_anchor_goes_on_counting():
    compiled = in_half(parse("(float[1] x) => (y) { y = Relu(x) }"), iterations=5000, anchors={"y": "sum"})
    assert compiled.run({"x": np.ones((5000, 1))})["y"] == [5000]


def test_an_activation_still_overflows():
    compiled = in_half(parse("(float[1] x) => (y) { y = Mul(x, c) }", c=f32(300)))
    assert np.isnan(compiled.run({"x": [300]})["y"]).all()


def test_the_reasons_are_saved_and_shown(tmp_path):
    model = parse("(float[2] x) => (y) { [norm] a = ReduceL2(x)  [last] y = Tanh(a) }")
    in_half(model, keep_float="last").profile().save(tmp_path)
    reasons = {"norm": "a sum of squares", "last": "keep_float names it"}
    assert ipusim.Profile.load(tmp_path).setup.kept_in_float == reasons
    assert "2 nodes kept in float" in (tmp_path / "report.html").read_text()

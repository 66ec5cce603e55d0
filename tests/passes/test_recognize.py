import numpy as np
import pytest

from tests.support.interpreter import interpret
from tests.support.onnx_models import (
    assert_same,
    cleaned,
    load,
    op_counts,
    parse,
    random_inputs,
    run_onnxruntime,
)

NUMBERS = {
    "one": 1,
    "two": 2,
    "three": 3,
    "half": 0.5,
    "minus_half": -0.5,
    "eps": 0.01,
    "root2": 1.4142135,
    "over_root2": 0.70710677,
}
NUMBERS |= {"k": 0.044715, "c": 0.7978845608, "scale": [1, 2, 3, 4], "bias": [4, 3, 2, 1]}

CENTRE = "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m)"
ROOT = "v = ReduceMean<axes=[-1]>(s) e = Add(v, eps) r = Sqrt(e)"
AFFINE = "a = Mul(scale, n) y = Add(a, bias)"
LAYER_NORM = f"{CENTRE} s = Pow(d, two) {ROOT} n = Div(d, r) {AFFINE}"
ERF = "u = Div(x, root2) f = Erf(u) g = Add(f, one)"
TANH = "t = Tanh(u) g = Add(one, t) h = Mul(x, half) y = Mul(h, g)"
GELU_TANH = f"p = Pow(x, three) q = Mul(p, k) r = Add(x, q) u = Mul(r, c) {TANH}"
SOFTMAX = "m = ReduceMax<axes=[1]>(x) d = Sub(x, m) e = Exp(d) s = ReduceSum<axes=[1]>(e) y = Div(e, s)"


def recognised(body, outputs="float[2,3,4] y"):
    numbers = {name: np.float32(number) for name, number in NUMBERS.items()}
    model = parse(f"(float[2,3,4] x) => ({outputs}) {{ {body} }}", opset=11, **numbers)
    graph = cleaned(load(model))
    assert_same(interpret(graph, inputs := random_inputs(graph)), run_onnxruntime(model, inputs))
    return graph


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (LAYER_NORM, "LayerNormalization"),
        (f"{CENTRE} again = Sub(x, m) s = Mul(again, again) {ROOT} y = Div(d, r)", "LayerNormalization"),
        (f"s = Pow(x, two) {ROOT} i = Div(one, r) n = Mul(x, i) y = Mul(scale, n)", "RMSNormalization"),
        (f"s = Mul(x, x) {ROOT} i = Reciprocal(r) y = Mul(i, x)", "RMSNormalization"),
        (
            "s = Mul(x, x) v = ReduceMean(s) e = Add(eps, v) i = Pow(e, minus_half) y = Mul(x, i)",
            "RMSNormalization",
        ),
        (f"{ERF} h = Mul(x, g) y = Mul(h, half)", "Gelu"),
        (f"{ERF} h = Mul(x, half) y = Mul(h, g)", "Gelu"),
        ("u = Mul(over_root2, x) f = Erf(u) g = Add(one, f) h = Div(g, two) y = Mul(x, h)", "Gelu"),
        (GELU_TANH, "GeluTanh"),
        (f"a = Mul(x, c) p = Mul(k, x) q = Mul(p, x) r = Add(one, q) u = Mul(a, r) {TANH}", "GeluTanh"),
        (SOFTMAX, "Softmax"),
        ("e = Exp(x) s = ReduceSum<axes=[2]>(e) y = Div(e, s)", "Softmax"),
    ],
)
def test_a_spelt_out_op_becomes_one_with_all_its_sources(body, op):
    [node] = recognised(body)
    assert node.op.type == op
    assert len(node.origin.sources) == body.count(" = ")


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (LAYER_NORM.replace("axes=[-1]>(x)", "axes=[1]>(x)"), "LayerNormalization"),
        (LAYER_NORM.replace("Div(d, r)", "Div(x, r)"), "LayerNormalization"),
        (f"{ERF.replace('root2', 'two')} h = Mul(x, g) y = Mul(h, half)", "Gelu"),
        (f"{ERF} y = Mul(x, g)", "Gelu"),
        (GELU_TANH.replace("three", "two"), "GeluTanh"),
        (SOFTMAX.replace("Div(e, s)", "Div(d, s)"), "Softmax"),
    ],
)
def test_a_near_miss_is_left_alone(body, op):
    assert op not in op_counts(recognised(body))


def test_a_residual_is_not_taken_for_a_bias():
    graph = recognised(LAYER_NORM.replace("Add(a, bias)", "Add(a, x)"))
    assert op_counts(graph) == {"LayerNormalization": 1, "Add": 1}


def test_an_intermediate_that_is_returned_stays_right():
    graph = recognised(LAYER_NORM, outputs="float[2,3,4] y, float[2,3,4] n")
    assert op_counts(graph) == {"LayerNormalization": 1, "Mul": 1, "Add": 1}

"""State that stays on the device: its values, whatever the data flow."""

import numpy as np
import pytest

import ipusim
from tests.support.onnx_models import parse
from tests.support.state import STATE, assert_follows, compile

W = np.random.default_rng(0).standard_normal((4, 4)).astype(np.float32) / 2
TWO = {"a": "a2", "b": "b2"}


def one(body, outputs="y", inputs="float[4, 4] x", type="float[4, 4]", opset=20, **stored):
    return parse(f"({type} past, {inputs}) => (present, {outputs}) {{ {body} }}", opset, **stored), STATE


def two(body, state=TWO, **stored):
    outputs = ", ".join(dict.fromkeys(state.values()))
    inputs = "float[4, 4] a, float[4, 4] b, float[4, 4] x"
    return parse(f"({inputs}) => ({outputs}, y) {{ {body} }}", **stored), state


FLOWS = {
    "sum": one("present = Add(past, x)  y = MatMul(present, x)"),
    "doubled": one("present = Add(past, past)  y = Add(present, x)"),
    "average": one("p = Mul(past, k)  q = Mul(x, k)  present = Add(p, q)  y = Neg(x)", k=np.float32(0.5)),
    "old read first": one("present = Add(past, x)  y = MatMul(past, x)"),
    "old read last": one("present = Add(past, x)  y = MatMul(present, past)"),
    "old returned": one("present = Add(past, x)  y = Identity(past)"),
    "view of old returned": one("present = Add(past, x)  y = Transpose(past)"),
    "new returned": one("present = Add(past, x)  y = Identity(present)"),
    "new overwritten": one("present = Add(past, x)  y = Relu(present)"),
    "step returned": one("y = Add(past, x)  present = Tanh(y)"),
    "step read last": one("s = Add(past, x)  present = Tanh(s)  y = MatMul(present, s)"),
    "recurrent": one("p = MatMul(past, w)  s = Add(p, x)  present = Tanh(s)  y = Neg(present)", w=W),
    "transposed": one("present = Transpose(past)  y = Add(present, x)"),
    "sum transposed": one("s = Add(past, x)  present = Transpose(s)  y = MatMul(s, x)"),
    "symmetric": one("t = Transpose(past)  present = Add(past, t)  y = Add(present, x)"),
    "unchanged": one("present = Identity(past)  y = Add(past, x)"),
    "input": one("present = Identity(x)  y = Sub(x, past)"),
    "constant": one("present = Identity(w)  y = Add(past, x)", w=W),
    "fill": one("present = ConstantOfShape(shape)  y = Add(past, x)", shape=[4, 4]),
    "never read": one("present = Neg(x)  y = Relu(x)"),
    "shift": one(
        "rest = Slice(past, one, four)  present = Concat<axis = 0>(rest, x)  y = MatMul(present, past)",
        inputs="float[1, 4] x", one=[1], four=[4],
    ),
    "shift returned": one(
        "rest = Slice(past, one, four)  present = Concat<axis = 0>(rest, x)  y = Identity(present)",
        inputs="float[1, 4] x", one=[1], four=[4],
    ),
    "slice": one(
        "top, _, rest = Split(past, sizes)  present = Concat<axis = 0>(top, x, rest)  y = Neg(present)",
        inputs="float[1, 4] x", sizes=[1, 1, 2],
    ),
    "rows": one(
        "present = ScatterND(past, i, x)  y = MatMul(present, w)", inputs="float[1, 4] x, int64[1, 1] i", w=W
    ),
    "rows added": one(
        'present = ScatterND<reduction = "add">(past, i, x)  y = MatMul(past, w)',
        inputs="float[2, 4] x, int64[2, 1] i", w=W,
    ),
    "rows from itself": one(
        "row = Slice(past, one, two)  present = ScatterND(past, i, row)  y = Neg(present)",
        inputs="int64[1, 1] i", one=[1], two=[2],
    ),
    "rows permuted": one(
        "p = Add(past, x)  present = ScatterND(p, order, p)  y = Neg(present)", order=[[2], [0], [3], [1]]
    ),
    "row of a slice": one(
        """top, rest = Split(past, sizes)  y = ScatterND(rest, i, x)  present = Concat<axis = 0>(top, y)""",
        inputs="float[1, 4] x, int64[1, 1] i", sizes=[1, 3],
    ),
    "slice put back elsewhere": one(
        """rest, _ = Split(past, sizes)  y = ScatterND(rest, i, x)  present = ScatterND(past, rows, y)""",
        inputs="float[1, 4] x, int64[1, 1] i", sizes=[3, 1], rows=[[1], [2], [3]],
    ),
    "slice with old read last": one(
        "_, rest = Split(past, sizes)  present = Concat<axis = 0>(x, rest)  y = MatMul(present, past)",
        inputs="float[1, 4] x", sizes=[1, 3],
    ),
    "elements": one(
        "present = ScatterElements(past, i, x)  y = Neg(present)", inputs="float[1, 4] x, int64[1, 4] i"
    ),
    "count": one("present = Add(past, k)  y = Mul(past, x)", inputs="int64 x", type="int64", k=2**20 + 1),
    "flags": one("present = Xor(past, x)  y = Not(past)", inputs="bool[4] x", type="bool[4]"),
    "empty": one("present = Neg(past)  y = Concat<axis = 0>(past, x)", type="float[0, 4]"),
    "loop": one(
        """present, y = Scan(past, x) <num_scan_inputs = 1, body = step (float[4] h, float[4] r) => (n, o) {
            s = Add(h, r)  n = Tanh(s)  o = Mul(n, past)
        }>""",
        type="float[4]",
    ),
    "branch": one(
        """s = ReduceSum<keepdims = 0>(x)  c = Greater(s, k)  y = Neg(past)
        present = If(c) <then_branch = a () => (p) { p = Add(past, x) },
                         else_branch = b () => (q) { q = Identity(past) }>""",
        k=np.float32(0),
    ),
    "swap": two("a2 = Identity(b)  b2 = Identity(a)  y = Sub(a, b)"),
    "delay": two("a2 = Identity(b)  b2 = Add(b, x)  y = Neg(a)"),
    "crossed": two("a2 = Add(a, b)  b2 = Sub(b, a)  y = Add(a2, x)"),
    "one after the other": two("a2 = Add(a, x)  b2 = Add(b, a2)  y = Neg(b2)"),
    "one output": two("s = Add(a, b)  y = Mul(s, x)  n = Tanh(y)", {"a": "n", "b": "n"}),
    "halves": two(
        """p, q = Split(a, sizes)  r, s = Split(b, sizes)  y = Add(a, x)
        a2 = Concat<axis = 0>(p, r)  b2 = Concat<axis = 0>(q, s)""",
        sizes=[2, 2],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FLOWS)
def test_data_flows(name):
    model, state = FLOWS[name]
    compiled = compile(model, state, iterations=2)
    assert set(compiled.run(compiled.sample_inputs())) == {"y"} and set(state).isdisjoint(compiled.inputs)
    for mode in ("buffers", "tiles"):
        compiled.reset_state()
        assert_follows(compiled, model, state, mode, iterations=2)


@pytest.mark.parametrize("name", ["old returned", "view of old returned", "new returned", "shift returned"])
def test_the_last_value_of_an_output(name):
    every, last = (compile(*FLOWS[name], iterations=3, anchors={"y": kind}) for kind in ("all", "final"))
    inputs = every.sample_inputs()
    np.testing.assert_array_equal(last.run(inputs)["y"], every.run(inputs)["y"][-1])


def test_anchors_show_the_old_value_and_the_new():
    x = np.ones((2, 4, 4), np.float32)
    got = compile(*FLOWS["sum"], iterations=2, anchors=["past", "present"]).run({"x": x})
    assert got["past"][:, 0, 0].tolist() == [0, 1] and got["present"][:, 0, 0].tolist() == [1, 2]


def test_each_replica_has_its_own():
    compiled = compile(*FLOWS["sum"], replicas=2)
    x = compiled.sample_inputs()["x"]
    compiled.write("past", W, replica=1)
    for _ in range(2):
        compiled.run({"x": x})
    np.testing.assert_allclose(compiled.read("past"), 2 * x[0], 1e-6)
    np.testing.assert_allclose(compiled.read("past", replica=1), W + 2 * x[1], 1e-5)
    compiled.reset_state()
    assert not compiled.read("past", replica=1).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"pest": "present"}}, "input for state 'pest'.*past"),
        ({"state": {"past": "presnt"}}, "output for the state 'past'.*present"),
        ({"state": {"w": "present"}}, "has an initialiser"),
        ({"state": {"x": "present"}}, r"'x' is f32\[1,4\], but the output 'present' is f32\[4,4\]"),
        ({"state": {"i": "present"}}, "keeps its shape and dtype"),
        ({"state": ["past"]}, "a dict of output names"),
        ({"state": {"past": 0}}, "a dict of output names"),
        ({"fixed": {"past": 0}}, "both state and fixed"),
        ({"uint8_inputs": ["past"]}, "both state and uint8_inputs"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ipusim.Error, match=message):
        compile(FLOWS["rows"][0], **options)


def test_state_is_not_fed():
    with pytest.raises(ipusim.Error, match=r"is state.*write"):
        compile(*FLOWS["sum"]).run({"x": W, "past": W})

"""Dimensions that are formulas of other dimensions."""

import numpy as np
import onnx
import pytest

import ipusim
from tests.support.onnx_models import SMALL, load, parse


def with_dims(*names):
    model = parse("(float[1] x) => (y) { y = Neg(x) }")
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, names))
    return model


def shape(names, **options):
    return load(with_dims(*names), **options).inputs[0].shape


@pytest.mark.parametrize(
    ("formula", "dims", "extent"),
    [
        ("past + 1", {"past": 7}, 8),
        ("2*batch", {"batch": 3}, 6),
        ("past_sequence_length + sequence_length", {"past_sequence_length": 0, "sequence_length": 5}, 5),
        ("n-1", {"n": 7}, 6),
        ("-n + 10", {"n": 7}, 3),
        ("h/2", {"h": 8}, 4),
        ("floor(h/2)", {"h": 7}, 3),
        ("floor(floor(h/2 - 1/2)/2) + 1", {"h": 224}, 56),
        ("ceiling(h/3)", {"h": 7}, 3),
        ("(s0//2) - 1", {"s0": 9}, 3),
        ("(((s0 - 1)//2)) + 1", {"s0": 9}, 5),
        ("Min(512, s0) + Max(1, s0, 2*s0)", {"s0": 600}, 1712),
        ("Mod(s0, 4) + s0 % 3 + s0**2", {"s0": 5}, 28),
        ("CeilToInt(IntTrueDiv(s0, 2))", {"s0": 5}, 3),
        ("TruncToInt(0.1*ToFloat(s0))", {"s0": 30}, 3),
        ("input.1_dim0*in + max", {"input.1_dim0": 2, "in": 3, "max": 1}, 7),
    ],
)
def test_a_formula_is_worked_out(formula, dims, extent):
    assert shape([formula], dims=dims) == (extent,)


def test_a_variable_may_come_from_the_shape_of_another_input():
    model = parse('(float["past + 1"] mask, float[past] x) => (y) { y = Concat<axis = 0>(x, mask) }')
    compiled = ipusim.compile(model, target=SMALL, shapes={"x": [2]})
    assert compiled.run({"x": np.ones(2), "mask": np.zeros(3)})["y"].tolist() == [1, 1, 0, 0, 0]


def test_a_number_that_is_given_wins():
    """Decoders say `past + 1` of a mask that is longer for a prompt."""
    assert shape(["past", "past + 1"], dims={"past": 0, "past + 1": 9}) == (0, 9)
    assert shape(["past", "past + 1"], shapes={"x": [0, 9]}) == (0, 9)


def test_a_sweep_varies_a_variable():
    rows = ipusim.sweep(with_dims("64*n"), {"n": [1, 99]}, target=SMALL)
    whole = ipusim.compile(with_dims(64 * 99), target=SMALL).profile()
    assert rows[0]["cycles"] < rows[1]["cycles"] == whole.cycles.total


@pytest.mark.parametrize(
    ("name", "dims", "message"),
    [
        ("past + 1", {}, "give --dim past=N with"),
        ("a + b", {"a": 1}, "give --dim b=N with"),
        ("batch-size", {}, "give --dim batch-size=N with"),
        ("batch size", {}, "give --dim 'batch size=N' with"),
        ("past + 1", {"psat": 1}, "did you mean 'past'"),
        ("n - 3", {"n": 1}, "'n - 3' with n=1 is -2, but"),
        ("n/2", {"n": 3}, "is 1.5, but"),
        ("4//n", {"n": 0}, "has no value"),
        ("floor(n, n)", {"n": 1}, "has no value"),
        ("n**n**n**n", {"n": 99}, "has no value"),
        ("exit(3)", {}, r"--dim 'exit\(3\)=N'"),
        ("-" * 1900 + "n", {}, "--dim"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_what_cannot_be_worked_out_is_named(name, dims, message):
    with pytest.raises(ipusim.Error, match=message):
        shape([name], dims=dims)

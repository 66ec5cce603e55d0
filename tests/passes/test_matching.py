import numpy as np
import pytest

from ipusim import Error, ops
from ipusim.dtypes import BOOL, FLOAT, HALF, INT32
from ipusim.extend import mapped, operands_of
from ipusim.ir import Builder, Type
from ipusim.kernels import sigmoid


def swish(x):
    return x * sigmoid(1.702 * x)


SPELLINGS = {
    "primitives": lambda b, x: b(ops.Mul(), x, b(ops.Sigmoid(), b(ops.Mul(), 1.702, x))),
    "commuted": lambda b, x: b(ops.Mul(), b(ops.Sigmoid(), b(ops.Mul(), x, 1.702)), x),
    "one map": lambda b, x: mapped(b, swish, x),
    "both": lambda b, x: b(ops.Mul(), mapped(b, lambda x: sigmoid(x * 1.702), x), x),
}


def start(dtype=FLOAT):
    b = Builder()
    return b, b.input("x", Type(dtype, (2, 3))), b.input("y", Type(dtype, (3,)))


@pytest.mark.parametrize("dtype", [FLOAT, HALF])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_function_is_found_however_it_is_spelt(spelling, dtype):
    b, x, _ = start(dtype)
    y = SPELLINGS[spelling](b, x)
    assert operands_of(swish, y) == [x]
    assert operands_of(lambda x: x * sigmoid(1.71 * x), y) is None
    assert operands_of(lambda x: x + sigmoid(1.702 * x), y) is None


def test_an_argument_stands_for_one_value_and_the_order_of_a_difference_counts():
    b, x, y = start()
    assert operands_of(swish, b(ops.Mul(), y, b(ops.Sigmoid(), b(ops.Mul(), 1.702, x)))) is None
    assert operands_of(lambda p, q: q - p, b(ops.Sub(), x, y)) == [y, x]
    assert operands_of(lambda p: 1 - p, b(ops.Sub(), x, 1)) is None
    assert operands_of(np.exp, x) is None and operands_of(np.exp, b(ops.Softmax(1), x)) is None


def test_a_first_choice_that_fails_later_is_taken_back():
    b, x, y = start()
    assert operands_of(lambda p, q: (p + q) / p, b(ops.Div(), b(ops.Add(), x, y), y)) == [y, x]


@pytest.mark.parametrize(
    ("op", "function"),
    [
        (ops.Square(), lambda x: x * x),
        (ops.Square(), lambda x: x**2),
        (ops.Relu(), lambda x: np.maximum(0, x)),
        (ops.Reciprocal(), lambda x: 1 / x),
    ],
)
def test_a_primitive_matches_its_definition(op, function):
    b, x, _ = start()
    assert operands_of(function, b(op, x)) == [x]


def test_arguments_may_have_other_dtypes_than_the_result():
    b, x, y = start()
    count, flag = b.input("count", Type(INT32, (3,))), b.input("flag", Type(BOOL, ()))
    chosen = b(ops.Where(), b(ops.Less(), count, 3), x, y)
    assert operands_of(lambda n, p, q: np.where(n < 3, p, q), chosen) == [count, x, y]
    assert operands_of(lambda c, p: np.where(c, p, 0), b(ops.Where(), flag, x, 0)) == [flag, x]


def test_a_cast_matches_by_its_dtype():
    b, x, _ = start()
    assert operands_of(lambda p: p.astype(HALF), b(ops.Cast(HALF), x)) == [x]
    assert operands_of(lambda p: p.astype(INT32), b(ops.Cast(HALF), x)) is None
    assert operands_of(lambda p: (p > 0).astype(p.dtype), b(ops.Cast(FLOAT), b(ops.Greater(), x, 0))) == [x]


def test_nothing_is_found_across_ipus_or_where_a_number_adds_axes():
    b, x, y = start()
    assert operands_of(lambda p: np.exp(-p), b.with_settings(ipu=1)(ops.Exp(), b(ops.Neg(), x))) is None
    assert operands_of(lambda p: p + 1, b(ops.Add(), y, b.constant([[1]], FLOAT))) is None


def test_a_function_that_cannot_be_matched_is_an_error():
    b, x, _ = start()
    with pytest.raises(Error, match="each of its arguments"):
        operands_of(lambda p, q: -p, b(ops.Neg(), x))
    with pytest.raises(Error, match="cannot branch"):
        operands_of(lambda p: p if p > 0 else -p, b(ops.Neg(), x))

"""Every primitive on every dtype that it admits, against NumPy and the C library in double."""

import math

import numpy as np
import pytest

from ipusim.dtypes import BFLOAT16, BOOL, DOUBLE, FLOAT, HALF
from ipusim.kernels import expr
from ipusim.kernels.elementwise import bind_map
from ipusim.kernels.numerics import Numerics
from tests.kernels.arrays import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
BEYOND_NUMPY = {
    "relu": lambda x: np.where(x < 0, 0, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: x * erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
}
ON_INTEGERS = {
    "divide": lambda x, y: (x - np.fmod(x, y)) // y,
    "power": lambda x, y: np.where(
        y >= 0, x ** np.maximum(y, 0), np.where((x == 1) | (x + 1 == 0), x ** (y & 1), 0)
    ),
}
EXACT = {"add", "subtract", "multiply", "divide", "fmod", "remainder", "negative", "absolute", "square"}
EXACT |= {"sign", "relu", "reciprocal", "sqrt", "floor", "ceil", "rint", "trunc"}


def reference(name):
    return BEYOND_NUMPY.get(name) or getattr(np, name)


def evaluate(name, *operands):
    node = expr.apply(name, *(expr.placeholder(i, x.dtype) for i, x in enumerate(operands)))
    out = np.empty(operands[0].shape, node.dtype)
    bind_map(node, out, operands, Numerics())(0)
    return out


def combinations(name, values):
    return [x.ravel() for x in np.meshgrid(*[values] * expr.PRIMITIVES[name].arity)]


def admitting(kind):
    return [name for name, primitive in expr.PRIMITIVES.items() if kind in primitive.kinds]


@pytest.mark.parametrize("dtype", [HALF, BFLOAT16, FLOAT, DOUBLE], ids=str)
def test_floats(isa, dtype):
    some = np.concatenate(
        [[0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 200, np.inf, np.nan], np.random.default_rng(0).random(20) * 4]
    )
    values = np.concatenate([some, -some]).astype(dtype)
    tolerance = {HALF: 1e-3, BFLOAT16: 8e-3, FLOAT: 2e-6, DOUBLE: 1e-14}[dtype]
    for name in admitting("f"):
        operands = combinations(name, values)
        actual = evaluate(name, *operands)
        expected = reference(name)(*(x.astype(DOUBLE) for x in operands)).astype(actual.dtype)
        if name in EXACT or actual.dtype == BOOL:
            assert_same(actual, expected)
        else:
            np.testing.assert_allclose(
                actual.astype(DOUBLE), expected.astype(DOUBLE), tolerance, err_msg=name
            )


@pytest.mark.parametrize("dtype", [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)])
def test_integers(isa, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    small = [n for n in (-64, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100) if n >= low]
    values = np.array([low, low + 1, high - 1, high, *small], dtype)
    for name in admitting("i"):
        operands = combinations(name, values)
        expected = (ON_INTEGERS.get(name) or reference(name))(*operands)
        np.testing.assert_array_equal(evaluate(name, *operands), expected, name, strict=True)


def test_bools(isa):
    for name in admitting("b"):
        operands = combinations(name, np.arange(9) % 2 == 0)
        assert_same(evaluate(name, *operands), reference(name)(*operands))


def floats_everywhere():
    """Evenly spread over the bit patterns, and dense where the functions bend."""
    spread = np.arange(0, 2**32, 42_953, dtype=np.uint64).astype(np.uint32).view(FLOAT)
    return np.concatenate(
        [spread, np.linspace(-16, 16, 60_001, dtype=FLOAT), np.linspace(-105, 90, 20_001, dtype=FLOAT)]
    )


# The bounds of csrc/isa/transcendental.hpp, in units in the last place of the true result.
BOUNDS = {"exp": 1.5, "log": 1.5, "tanh": 2, "erf": 2, "sigmoid": 3, "rsqrt": 1.5, "gelu": 8, "gelu_tanh": 4}


@pytest.mark.parametrize("name", BOUNDS)
def test_error_bounds(name):
    x = floats_everywhere()
    wide = x.astype(DOUBLE)
    actual, exact = evaluate(name, x), reference(name)(wide)
    finite = np.isfinite(exact.astype(FLOAT))
    assert_same(actual[~finite], exact[~finite].astype(FLOAT))
    # In GELU's negative tail, the rounding of the exponent is magnified by the exponent's size.
    tail = np.clip(-wide, 0, 16)
    allowed = BOUNDS[name] + {"gelu": tail**2, "gelu_tanh": 4 * tail + tail**3 / 4}.get(name, 0)
    error = np.abs(actual - exact) / np.spacing(np.abs(exact).astype(FLOAT))
    assert (error / allowed)[finite].max() <= 1


@pytest.mark.parametrize("name", BOUNDS)
def test_every_instruction_set_gives_the_portable_bits(isa, settings, name):
    x = floats_everywhere()
    actual = evaluate(name, x)
    settings(isa="portable", threads=1)
    assert_same(actual, evaluate(name, x))

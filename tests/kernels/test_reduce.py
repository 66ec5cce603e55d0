import numpy as np
import pytest

from ipusim.dtypes import BOOL, DOUBLE, FLOAT, HALF
from ipusim.errors import Error
from ipusim.kernels.numerics import Numerics
from ipusim.kernels.reduce import bind_reduce
from tests.kernels.arrays import assert_same, sample, scattered

SHAPES = [(), (1,), (37,), (5000,), (3, 2100), (300, 200), (70, 3), (2, 5, 7, 33), (4, 1, 9)]
REFERENCES = {
    "add": np.sum,
    "square_add": lambda x, **options: np.sum(x * x, **options),
    "maximum": np.max,
    "minimum": np.min,
    "multiply": np.prod,
}


def reduce(op, x, axes, dtype=None, numerics=Numerics(), **options):  # noqa: B008
    out = np.ones([1 if axis in axes else n for axis, n in enumerate(x.shape)], dtype or x.dtype)
    bind_reduce(op, out, x, numerics, **options)(0)
    return out


@pytest.mark.parametrize("op", REFERENCES)
def test_any_axes_and_strides(isa, op):
    rng = np.random.default_rng(0)
    for dtype in ["f2", "f4", "f8", "i4", "u1", "i8", "?"]:
        for shape in SHAPES:
            x = sample(rng, shape, dtype)
            x = scattered(rng, np.where(x == 0, 1, np.sign(x * 1)).astype(dtype) if op == "multiply" else x)
            axes = tuple(axis for axis in range(x.ndim) if rng.random() < 0.6)
            expected = np.asarray(REFERENCES[op](x.astype(DOUBLE), axis=axes, keepdims=True))
            out = scattered(rng, np.ones(expected.shape, FLOAT))
            bind_reduce(op, out, x, Numerics(), scale=0.5)(0)
            np.testing.assert_array_equal(out, expected / 2)


def test_sums_have_the_same_bits_everywhere(isa, settings):
    x = np.random.default_rng(0).standard_normal((70, 3001)).astype(FLOAT)
    settings(threads=3)
    actual = [reduce("add", x, axes) for axes in ([0], [1], [0, 1])]
    settings(isa="portable", threads=1)
    for total, axes in zip(actual, ([0], [1], [0, 1]), strict=True):
        assert_same(total, reduce("add", x, axes))
        np.testing.assert_allclose(total, x.sum(tuple(axes), DOUBLE, keepdims=True), atol=1e-3)


def test_half_accumulates_in_float_and_rounds_once():
    x = np.full(100_000, 3, HALF)
    assert reduce("add", x, [0], scale=1e-5) == 3
    assert reduce("add", x, [0], numerics=Numerics("saturate")) == 65504


@pytest.mark.parametrize("op", ["maximum", "minimum"])
def test_nan_propagates_from_any_place(isa, op):
    x = np.where(np.eye(101), np.nan, 1).astype(FLOAT)
    assert np.isnan(reduce(op, x, [0])).all() and np.isnan(reduce(op, x, [1])).all()


@pytest.mark.parametrize("dtype", [HALF, FLOAT, DOUBLE, BOOL, np.dtype("i1")], ids=str)
def test_bitwise_or_acts_on_raw_bits(isa, dtype):
    rng = np.random.default_rng(0)
    x = np.where(rng.random((40, 50)) < 0.05, sample(rng, (40, 50), dtype), np.zeros((), dtype))
    for axis in (0, 1):
        expected = np.bitwise_or.reduce(x.view(f"u{x.itemsize}"), axis, keepdims=True)
        assert_same(reduce("bitwise_or", x, [axis]).view(expected.dtype), expected)


@pytest.mark.parametrize(
    ("op", "dtype", "identity"),
    [
        ("add", "f4", 0),
        ("multiply", "i4", 1),
        ("maximum", "f2", -np.inf),
        ("minimum", "i1", 127),
        ("maximum", "?", 0),
    ],
)
def test_nothing_reduces_to_the_identity(op, dtype, identity):
    x = np.empty((3, 0), dtype)
    assert_same(reduce(op, x, [1], numerics=Numerics("nan")), np.full((3, 1), identity, dtype))
    assert reduce(op, x, [0]).shape == (1, 0)


def test_the_output_may_lie_in_the_input():
    x = np.ones((4, 50), FLOAT)
    bind_reduce("add", x[1:2], x, Numerics())(0)
    assert x[:, 0].tolist() == [1, 4, 1, 1]


@pytest.mark.parametrize(
    ("op", "out", "message"),
    [
        ("mean", np.zeros(1), "unknown"),
        ("add", np.zeros(2), "does not reduce"),
        ("bitwise_or", np.zeros(1), "raw bits"),
    ],
)
def test_refusals(op, out, message):
    with pytest.raises(Error, match=message):
        bind_reduce(op, out, np.zeros(4, FLOAT), Numerics())

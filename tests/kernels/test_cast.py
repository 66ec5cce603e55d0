import itertools

import ml_dtypes
import numpy as np
import pytest

from ipusim.dtypes import BFLOAT16, BOOL, DOUBLE, F143, F152, FLOAT, HALF
from ipusim.errors import Error
from ipusim.kernels import cast
from tests.kernels.arrays import assert_same, sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NARROW = [HALF, BFLOAT16, F143, F152]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def every_value(dtype):
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def grid(dtype):
    """The finite values from zero up, as doubles."""
    values = every_value(dtype).astype(DOUBLE)
    return np.unique(np.abs(values[np.isfinite(values)]))


def boundaries(dtype):
    """Every value of `dtype`, every tie between two, and the floats next to those."""
    values = grid(dtype)
    values = np.append(values, 2 * values[-1] - values[-2])
    x = np.concatenate([values, (values[:-1] + values[1:]) / 2, [np.inf, np.nan, 3e38]]).astype(FLOAT)
    x = np.concatenate([x, np.nextafter(x, np.float32(0)), np.nextafter(x, np.float32(np.inf))])
    return np.concatenate([x, -x, np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(FLOAT)])


@pytest.mark.parametrize("source", NARROW, ids=str)
def test_every_narrow_value_converts_to_every_float(isa, source):
    x = every_value(source)
    for target in [FLOAT, DOUBLE, BOOL, *NARROW]:
        assert_same(cast(x, target), x.astype(FLOAT).astype(target))


@pytest.mark.parametrize("target", NARROW, ids=str)
def test_rounding_boundaries(isa, target):
    x = boundaries(target)
    assert_same(cast(x, target), x.astype(target))


@pytest.mark.parametrize("target", NARROW, ids=str)
def test_a_double_rounds_only_once(isa, target):
    values = grid(target)
    ties = (values[:-1] + values[1:]) / 2
    assert_same(cast(np.nextafter(ties, 0), target), values[:-1].astype(target))
    assert_same(cast(np.nextafter(ties, np.inf), target), values[1:].astype(target))
    assert_same(
        cast(np.array([1e300, -1e-300, np.nan]), target), np.float32([np.inf, -0.0, np.nan]).astype(target)
    )


@pytest.mark.parametrize("target", [HALF, F143, F152], ids=str)
def test_overflow_modes(isa, target):
    x = boundaries(target)
    plain = x.astype(target).astype(FLOAT)
    overflows = ~np.isfinite(plain) & ~np.isnan(x)
    assert_same(cast(x, target, overflow="nan"), np.where(overflows, np.nan, plain).astype(target))
    saturates = overflows & (np.isfinite(x) | (target == HALF))
    largest = np.copysign(float(ml_dtypes.finfo(target).max), x)
    assert_same(cast(x, target, overflow="saturate"), np.where(saturates, largest, plain).astype(target))


@pytest.mark.parametrize(
    ("value", "dtype", "overflow", "byte"),
    [
        (250, F143, "saturate", 0x7F),
        (250, F143, "nan", 0x80),
        (70000, F152, "saturate", 0x7F),
        (0.25, F152, "nan", 0x38),
    ],
)
def test_fp8_bytes(value, dtype, overflow, byte):
    assert cast(np.float32([value]), dtype, overflow=overflow).view(np.uint8) == [byte]


@pytest.mark.parametrize("dtype", [F143, F152], ids=str)
@pytest.mark.parametrize("scale", [-32, -3, 5, 31])
def test_fp8_scale(dtype, scale):
    encoded = every_value(dtype)
    decoded = cast(encoded, FLOAT, scale=scale)
    assert_same(decoded, encoded.astype(FLOAT) * np.float32(2.0**scale))
    assert_same(cast(decoded, dtype, scale=scale), encoded)
    extremes = cast(np.float32([3e38, -3e38, np.inf]), dtype, scale=scale, overflow="saturate")
    assert extremes.view(np.uint8).tolist() == [0x7F, 0xFF, 0x80]


def test_every_pair_of_dtypes(isa):
    rng = np.random.default_rng(0)
    for source, target in itertools.product([BOOL, FLOAT, DOUBLE, *NARROW, *INTEGERS], repeat=2):
        x = np.abs(sample(rng, 67, source)) if target.kind == "u" else sample(rng, 67, source)
        assert_same(cast(x, target), x.astype(DOUBLE).astype(target))


def test_integers_wrap_and_round_as_in_numpy(isa):
    bits = np.random.default_rng(0).integers(0, 256, 8 * 101).astype(np.uint8)
    for source, target in itertools.product(INTEGERS, [*INTEGERS, BOOL, HALF, FLOAT, DOUBLE]):
        assert_same(cast(bits.view(source), target), bits.view(source).astype(target))


@pytest.mark.parametrize("source", [FLOAT, DOUBLE], ids=str)
def test_floats_truncate_to_integers(isa, source):
    x = np.array([2.9, -2.9, np.nan, np.inf, -np.inf, 2.0**63], source)
    assert cast(x, np.int64).tolist() == [2, -2, 0, 2**63 - 1, -(2**63), 2**63 - 1]
    assert cast(x, np.uint64)[[0, 2, 3, 5]].tolist() == [2, 0, 2**64 - 1, 2**63]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_stochastic_rounding_keeps_exact_values(isa, dtype):
    x = every_value(dtype)
    assert_same(cast(x.astype(FLOAT), dtype, rounding="stochastic", seed=3), x)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_stochastic_rounding_is_unbiased(isa, dtype):
    values, n = grid(dtype), 40_000
    for place, share, sign in itertools.product([0, 3, 63, len(values) - 2], [0.0625, 0.5, 0.875], [1, -1]):
        low, high = sign * values[place : place + 2]
        y = cast(
            np.full(n, low + share * (high - low), FLOAT), dtype, rounding="stochastic", seed=place
        ).astype(DOUBLE)
        assert ((y == low) | (y == high)).all()
        assert abs((y == high).mean() - share) < 5 * np.sqrt(share * (1 - share) / n)


def test_stochastic_choices_are_independent_across_elements_and_seeds():
    x = np.full(1 << 16, 1 + 2.0**-11, FLOAT)
    signs = np.array(
        [np.where(cast(x, HALF, rounding="stochastic", seed=seed) > 1, 1.0, -1.0) for seed in range(8)]
    )
    noise = 5.5 / np.sqrt(x.size)
    assert np.abs(np.corrcoef(signs) - np.eye(8)).max() < noise
    every_lag = np.fft.irfft(np.abs(np.fft.rfft(signs[0], 2 * x.size)) ** 2) / x.size
    assert np.abs(every_lag[1 : x.size]).max() < noise


def test_small_updates_survive_only_stochastic_rounding():
    nearest, stochastic = np.ones(16, HALF), np.ones(16, HALF)
    for step in range(10_000):
        cast(nearest.astype(FLOAT) + 1e-4, HALF, nearest)
        cast(stochastic.astype(FLOAT) + 1e-4, HALF, stochastic, rounding="stochastic", seed=step)
    assert (nearest == 1).all()
    assert stochastic.astype(FLOAT).mean() == pytest.approx(2, abs=0.04)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (HALF, {"overflow": "wrap"}, "overflow mode"),
        (HALF, {"rounding": "up"}, "unknown rounding"),
        (np.int32, {"rounding": "stochastic"}, "stochastic rounding is for"),
        (HALF, {"seed": 0.5}, "seed"),
        (HALF, {"scale": 1}, "between FP8"),
        (F143, {"scale": 32}, "-32 to 31"),
        (HALF, {"out": np.zeros(3, FLOAT)}, "out is f32"),
        (HALF, {"out": np.zeros((2, 3), HALF)}, "out is f16"),
        (np.complex64, {}, "complex64"),
        (">f2", {}, ">f2"),
        ("quarter", {}, "not a dtype"),
    ],
)
def test_refusals(dtype, options, message):
    with pytest.raises(Error, match=message):
        cast(np.zeros(3, FLOAT), dtype, **options)

"""Arrays in awkward places, and exact comparison."""

import numpy as np

from ipusim.dtypes import BOOL, is_float


def sample(rng, shape, dtype):
    """Small whole numbers, on which sums and products are exact."""
    dtype = np.dtype(dtype)
    low, high = (0, 2) if dtype == BOOL else (0, 4) if dtype.kind == "u" else (-3, 4)
    return np.asarray(rng.integers(low, high, shape)).astype(dtype)


def scattered(rng, x):
    """A copy of `x` whose axes are permuted, stepped and reversed in memory, and which may be unaligned."""
    order = rng.permutation(x.ndim) if rng.random() < 0.5 else np.arange(x.ndim)
    steps = rng.choice([1, 1, 1, 1, 2, -1, -3], x.ndim)
    shape = [x.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    offset = int(rng.random() < 0.2)
    memory = (
        np.zeros(int(np.prod(shape)) * x.itemsize + offset, np.uint8)[offset:].view(x.dtype).reshape(shape)
    )
    view = memory[(..., *[slice(None, None, step) for step in steps])].transpose(np.argsort(order))
    view[...] = x
    return view


def assert_same(actual, expected):
    """Equal dtypes and bits, except that any NaN matches any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    wrong = actual.view(bits) != expected.view(bits)
    if is_float(actual.dtype):
        with np.errstate(invalid="ignore"):
            wrong &= ~(np.isnan(actual) & np.isnan(expected))
    assert not wrong.any(), (
        f"at {np.argwhere(wrong)[:5].tolist()}: {actual[wrong][:5]} != {expected[wrong][:5]}"
    )

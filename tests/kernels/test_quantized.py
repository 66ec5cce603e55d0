"""Products with quantised weights, against the same product of the widened weights."""

import numpy as np
import pytest

from ipusim.dtypes import BFLOAT16
from ipusim.kernels.numerics import Numerics, Position
from ipusim.kernels.quantized import bind_quantized_matmul


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize(("group", "backward"), [(4, False), (20, True), (32, False)])
def test_several_panels_and_a_short_one(isa, bits, dtype, group, backward):
    random, shape = np.random.default_rng(0), (301, 1000 // group)
    codes, zeros = (random.integers(0, 2**bits, each, np.uint8) for each in ((*shape, group), shape))
    scales = random.uniform(0.01, 0.02, shape).astype(dtype)
    bit_planes = np.unpackbits(codes[..., None], -1, bits, "little").reshape(*shape, -1)
    packed = np.asfortranarray(np.packbits(bit_planes, -1, "little"))
    w = (np.float32(codes) - zeros[..., None]) * np.float32(scales)[..., None]
    w = np.float64(w.astype(dtype)).reshape(len(w), -1)
    w = w if backward else w.T
    x, out = random.normal(size=(2, len(w))).astype(dtype), np.empty((2, w.shape[1]), np.float32)
    bind_quantized_matmul(out, x, [packed, scales, zeros], bits, backward, Numerics(), Position(0, (0, 0)))(0)
    np.testing.assert_allclose(out, np.float64(x) @ w, 1e-4, 1e-4)

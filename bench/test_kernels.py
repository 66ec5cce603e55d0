"""The element-wise kernels beside torch, NumPy and numexpr, through the public functions."""

import numexpr
import numpy as np
import pytest
import torch

from ipusim import kernels
from ipusim.dtypes import F143, FLOAT, HALF

SIZES = {"1M": 1 << 20, "16M": 1 << 24}


@pytest.fixture(params=SIZES)
def size(request):
    return request.param


@pytest.fixture
def array(size):
    """Makes an array and a tensor on the same memory, so that neither side is favoured by its placement."""
    rng = np.random.default_rng(0)

    def make(dtype):
        x = (rng.random(SIZES[size], FLOAT) + 0.5).astype(dtype)
        return x, torch.from_numpy(x.view(np.uint8)).view(getattr(torch, dtype.name))

    return make


@pytest.fixture
def compare(race, size, threads):
    torch.set_num_threads(threads)
    numexpr.set_num_threads(threads)
    calls = 30 if size == "1M" else 3
    return lambda work, ours, peers, **goal: race(f"{work}, {size}", ours, peers, calls=calls, **goal)


def test_scaled_add(compare, array):
    (x, tx), (y, ty) = array(FLOAT), array(FLOAT)
    peers = {"torch add_": lambda: tx.add_(ty, alpha=0.1)}
    compare("x += b*y, float", lambda: kernels.scaled_add_to(x, y, 0.1), peers, at_least=0.9)


@pytest.mark.parametrize(("name", "dtype", "goal"), [("float", FLOAT, 1.3), ("half", HALF, 1.8)])
def test_ax_plus_by(compare, array, name, dtype, goal):
    (x, tx), (y, ty) = array(dtype), array(dtype)
    peers = {"torch mul_, add_": lambda: tx.mul_(0.9).add_(ty, alpha=0.1)}
    compare(f"aX+bY, {name}", lambda: kernels.scaled_add_to(x, y, 0.1, a=0.9), peers, at_least=goal)


def test_fused_update(compare, array):
    (w, tw), (m, tm), (v, tv), (spare, tspare) = (array(FLOAT) for _ in range(4))

    def with_numpy():
        np.add(np.sqrt(v, out=spare), 1e-8, out=spare)
        np.multiply(np.divide(m, spare, out=spare), 0.001, out=spare)
        np.subtract(np.multiply(w, 0.999, out=w), spare, out=w)

    names = {"w": w, "m": m, "v": v, "a": np.float32(0.999), "b": np.float32(0.001), "c": np.float32(1e-8)}
    peers = {
        "torch": lambda: tw.mul_(0.999).addcdiv_(tm, torch.sqrt(tv, out=tspare).add_(1e-8), value=-0.001),
        "NumPy": with_numpy,
        "numexpr": lambda: numexpr.evaluate("w*a - b*m/(sqrt(v)+c)", names, out=w),
    }

    def ours():
        kernels.map_in_place(lambda w, m, v: w * 0.999 - 0.001 * m / (np.sqrt(v) + 1e-8), w, m, v)

    compare("w*0.999 - 0.001*m/(sqrt(v)+1e-8)", ours, peers, at_least=2)


@pytest.mark.parametrize(
    ("work", "source", "target"), [("float to half", FLOAT, HALF), ("half to float", HALF, FLOAT)]
)
def test_half_casts(compare, array, work, source, target):
    (x, tx), (out, tout) = array(source), array(target)
    compare(work, lambda: kernels.cast(x, target, out), {"torch copy_": lambda: tout.copy_(tx)}, at_least=0.9)


def test_fp8_cast(compare, array):
    x, tx = array(FLOAT)
    peers = {"torch to": lambda: tx.to(torch.float8_e4m3fnuz)}
    compare("float to FP8", lambda: kernels.cast(x, F143), peers, at_least=1)


def test_stochastic_cast(compare, array):
    (x, _), (out, _) = array(FLOAT), array(HALF)
    peers = {"our nearest-even": lambda: kernels.cast(x, HALF, out)}
    compare(
        "float to half, stochastic",
        lambda: kernels.cast(x, HALF, out, rounding="stochastic"),
        peers,
        at_most=2,
    )

"""The lowered ops against their references, which finite differences vouch for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF, UINT32
from ipusim.ir import Builder, Type
from ipusim.ops.projected_loss import ProjectedNll, ProjectedNllGrad
from tests.support.interpreter import interpret
from tests.support.training import Lowered

RANDOM = np.random.default_rng(0)


def check(op, *arrays, tiles=8, tolerance=1e-5):
    b = Builder()
    feed = {f"x{i}": np.asarray(x) for i, x in enumerate(arrays)}
    graph = b.finish(
        *b.node(op, *(b.input(name, Type(x.dtype, x.shape)) for name, x in feed.items())).outputs
    )
    program = Lowered(graph, tiles)
    for mode in ("buffers", "tiles"):
        results = program.run(feed, mode)
        for name, expected in interpret(graph, feed).items():
            np.testing.assert_allclose(
                results[name], expected, rtol=tolerance, atol=tolerance / 10, err_msg=mode
            )


@pytest.mark.parametrize(
    ("dtype", "tolerance", "ignored"),
    [(FLOAT, 1e-5, None), (FLOAT, 1e-5, 2), (HALF, 2e-3, 2), (HALF, 2e-3, -100)],
)
@pytest.mark.parametrize("reduction", ops.Reduction)
def test_losses(reduction, ignored, dtype, tolerance):
    p = RANDOM.dirichlet(np.ones(50), (2, 3)).astype(dtype)
    labels = np.array([[0, 49, 2], [2, 7, 60]], UINT32)
    p[0, 0, 0] = 0
    dloss = RANDOM.uniform(size=labels.shape if reduction is ops.Reduction.NONE else ()).astype(dtype)
    for logarithms in (False, True):
        check(ops.Nll(reduction, ignored, logarithms), p, labels, tolerance=tolerance)
        check(ops.NllGrad(reduction, ignored, logarithms), p, labels, dloss, tolerance=tolerance)
    for fused in (ops.SoftmaxGradDirect, ops.NlllWithSoftmaxGradDirect):
        check(fused(reduction, ignored), p, labels, dloss, tolerance=tolerance)


def test_one_row_without_a_batch():
    check(ops.NlllWithSoftmaxGradDirect(), np.float32([0.25, 0.75]), np.int32(1), np.float32(2))


def test_rows_are_counted_exactly_in_half():
    p, labels = np.full((70_000, 2), 0.5, HALF), np.zeros(70_000, np.int32)
    check(ops.NlllWithSoftmaxGradDirect(ignore_index=1), p, labels, np.float16(1024), tolerance=1e-3)


def test_softmax_grad_and_squared_norm():
    x, y = RANDOM.uniform(size=(2, 3, 40, 5)).astype(FLOAT)
    check(ops.SoftmaxGrad(1), x, y, tolerance=1e-4)
    check(ops.SquaredNorm(), (x * 1000).astype(HALF))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("reduction", ops.Reduction)
def test_a_loss_in_pieces(reduction, transposed):
    w, x, bias = (RANDOM.normal(size=shape).astype(FLOAT) for shape in [(4, 50), (2, 3, 4), 50])
    inputs = w.T if transposed else w, x, bias, np.int32([[0, 49, 2], [16, 15, 32]])
    op = ProjectedNll(reduction, 2, transposed, pieces=3)
    check(op, *inputs, tolerance=1e-4)
    loss, *sums = op.reference(*inputs)
    for wanted in [(True, True, True), (False, True, False), (True, False, False), (False, False, True)]:
        check(ProjectedNllGrad(**vars(op), wanted=wanted), *inputs, loss, *sums, tolerance=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_the_gradients_of_any_norm(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 12, 3)
    axes = tuple(sorted(random.choice(3, random.integers(1, 4), replace=False).tolist()))
    affine = tuple(np.where(random.random(3) < 0.5, shape, 1).tolist())
    dtype, tolerance = [(FLOAT, 1e-3), (HALF, 5e-2)][seed % 2]
    dy, x, scale = (random.normal(size=each).astype(dtype) for each in (shape, shape, affine))
    norm = [ops.LayerNormalization, ops.RMSNormalization][seed % 3 == 0](axes, 0.1)
    _, *statistics = norm.reference(x, scale, scale)
    wanted = tuple(bool((seed % 7 + 1) >> bit & 1) for bit in range(3))
    gradient = ops.NormalizationGrad(axes, norm.centred, affine, wanted)
    check(gradient, dy, x, scale, *statistics, tiles=int(random.integers(1, 40)), tolerance=tolerance)


axis_geometry = st.tuples(*[st.integers(1, 3)] * 3, st.integers(-1, 2), st.integers(-1, 2), st.integers(0, 6))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(axis_geometry, min_size=1, max_size=2), st.sampled_from([1, 5, 32]))
def test_any_pool(axes, tiles):
    """Small whole numbers, so that maxima tie."""
    kernel, strides, dilations, lows, highs, extra = zip(*axes, strict=True)
    field = [(k - 1) * d + 3 + more for k, d, more in zip(kernel, dilations, extra, strict=True)]
    geometry = kernel, strides, dilations, tuple(zip(lows, highs, strict=True))
    random = np.random.default_rng(0)
    x = random.integers(-2, 2, (1, 3, *field)).astype(FLOAT)
    dy = random.integers(1, 9, ops.MaxPool(*geometry).infer(Type(FLOAT, x.shape)).shape).astype(FLOAT)
    check(ops.MaxPoolGrad(ops.MaxPool(*geometry)), x, dy, tiles=tiles)
    check(ops.AveragePoolGrad(ops.AveragePool(*geometry), x.shape), dy, tiles=tiles)

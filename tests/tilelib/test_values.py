"""Every routine against NumPy, from scattered operands, in both engines."""

import numpy as np
import pytest

import ipusim
from ipusim import ops, tile, tilelib
from tests.support.tiles import random_view, results_of, small_graph, small_integers, stored

pytestmark = pytest.mark.parametrize("tiles", [1, 7, 64])


def cases(tiles, count):
    """A graph, a generator, and a function that stores an array, scattered half the time."""
    for seed in range(count):
        g, random = small_graph(tiles), np.random.default_rng([tiles, seed])
        yield g, random, lambda array, g=g, r=random: stored(g, array, r if r.random() < 0.5 else None)


def extents(random, count, most):
    return tuple(random.integers(1, most + 1, count).tolist())


def test_copy_between_views(tiles):
    for g, random, _ in cases(tiles, 12):
        array = random.integers(2**40, size=(4, 6, 5))
        source, expected = random_view(random, stored(g, array, random), array)
        target = stored(g, np.zeros((2, *expected.shape[::-1]), np.int64), random)
        g.append(tile.Copy(source, target[1].transpose()))
        np.testing.assert_array_equal(results_of(g, target)[0], [0 * expected.T, expected.T])


def test_map_with_broadcasting_views_and_fills(tiles):
    for g, random, store in cases(tiles, 8):
        array = random.standard_normal((4, 6, 10), np.float32)
        x, a = random_view(random, store(array), array)
        b = random.standard_normal([n if random.random() < 0.5 else 1 for n in a.shape], np.float32)
        padded = tile.concat([x[1:], tile.full(x[:1].shape, 2, np.float32)])
        y = tilelib.map(
            g, lambda x, b, c, padded: x * b + c - padded, x, store(b), tile.full((), 3, np.float32), padded
        )
        np.testing.assert_array_equal(results_of(g, y)[0], a * b + 3 - np.concatenate([a[1:], 0 * a[:1] + 2]))


def test_writing_through_a_view_leaves_the_rest(tiles):
    for g, random, store in cases(tiles, 8):
        array = small_integers(random, (4, 6, 10))
        x = store(array)
        view, indices = random_view(random, x, np.arange(x.size).reshape(x.shape), repeats=False)
        y = small_integers(random, view.shape, np.float16)
        tilelib.map_in_place(g, lambda x: x + 1, view)
        tilelib.scaled_add_to(g, view, store(y), store(np.float32([3])), a=2)
        array.ravel()[indices] = 2 * (array.ravel()[indices] + 1) + 3 * y
        np.testing.assert_array_equal(results_of(g, x)[0], array)


def test_stochastic_rounding_does_not_depend_on_the_tiles(tiles):
    [(g, random, _)] = cases(tiles, 1)
    array = np.full((40, 50), 1 + 2**-12, np.float32)
    [rounded] = results_of(g, tilelib.cast(g, stored(g, array, random), np.float16), stochastic_rounding=True)
    assert (rounded > 1).mean() == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize(
    ("op", "oracle"),
    [("add", np.sum), ("maximum", np.max), ("square_add", lambda x, **how: np.sum(x * x, **how))],
)
def test_reduce(tiles, op, oracle):
    for g, random, store in cases(tiles, 6):
        array = small_integers(random, (6, 8, 30))
        x, array = random_view(random, store(array), array)
        axes = tuple(np.flatnonzero(random.random(x.rank) < 0.6).tolist())
        [result] = results_of(g, tilelib.reduce(g, x, axes, op, scale=0.5))
        np.testing.assert_array_equal(result, oracle(array, axis=axes, keepdims=True) / 2)


def test_softmax_and_normalisation(tiles):
    for g, random, store in cases(tiles, 3):
        x, scale, bias = (random.standard_normal(s, np.float32) for s in [(3, 10, 24), (24,), (10, 1)])
        axis, tensor = int(random.integers(3)), store(x + 100)
        outputs = tilelib.softmax(g, tensor, axis), tilelib.log_softmax(g, tensor, axis)
        outputs += tilelib.normalize(g, tensor, store(scale), store(bias), (0, 2))
        softmax = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
        mean, std = x.mean((0, 2), keepdims=True), x.std((0, 2), keepdims=True)
        expected = softmax, np.log(softmax), (x - mean) / std * scale + bias, mean + 100, 1 / std
        for result, wanted in zip(results_of(g, *outputs, tolerance=1e-4), expected, strict=True):
            np.testing.assert_allclose(result, wanted, atol=2e-4)


@pytest.mark.parametrize(("dtype", "partials"), [("f4", "f4"), ("f2", "f4"), ("f2", "f2"), ("i8", "f4")])
def test_matmul(tiles, dtype, partials):
    for g, random, store in cases(tiles, 4):
        (m, k, n), stack = extents(random, 3, 60), extents(random, random.integers(3), 3)
        a, b = (
            small_integers(random, [*(random.choice([1, i]) for i in stack), *s], dtype)
            for s in [(m, k), (k, n)]
        )
        y = tilelib.matmul(
            g, store(a), store(b), partials=partials, memory_proportion=random.choice([0.6, 0.005])
        )
        np.testing.assert_array_equal(results_of(g, y)[0], a @ b, strict=True)


def random_window(random, rank):
    pads = tuple(map(tuple, random.integers(0, 3, (rank, 2)).tolist()))
    return extents(random, rank, 3), extents(random, rank, 3), extents(random, rank, 2), pads


@pytest.mark.parametrize(("dtype", "partials"), [("f4", "f4"), ("f2", "f2")])
def test_conv(tiles, dtype, partials):
    for g, random, store in cases(tiles, 5):
        rank, (batch, groups), (inputs, outputs) = (
            random.integers(1, 3),
            extents(random, 2, 2),
            extents(random, 2, 36),
        )
        kernel, *steps = random_window(random, rank)
        op = ops.Conv(*steps, groups, extents(random, rank, 2))
        x = small_integers(random, (batch, groups * inputs, *random.integers(5, 9, rank)), dtype)
        w = small_integers(random, (groups * outputs, inputs, *kernel), dtype)
        expected = op.reference(x, w)
        y = tilelib.conv(
            g,
            store(x),
            store(w),
            stride=op.strides,
            padding=op.pads,
            dilation=op.dilations,
            input_dilation=op.input_dilations,
            groups=groups,
            partials=partials,
            memory_proportion=random.choice([0.6, 0.005]),
        )
        np.testing.assert_array_equal(results_of(g, y)[0], expected, strict=True)


@pytest.mark.parametrize(("kind", "op"), [("max", ops.MaxPool), ("average", ops.AveragePool)])
def test_pool(tiles, kind, op):
    for g, random, store in cases(tiles, 5):
        x, pool = small_integers(random, (2, 5, 7, 9)), op(*random_window(random, 2))
        y = tilelib.pool(
            g, store(x), kind, pool.kernel, stride=pool.strides, padding=pool.pads, dilation=pool.dilations
        )
        np.testing.assert_allclose(results_of(g, y)[0], pool.reference(x), atol=1e-6)


@pytest.mark.parametrize("op", ["add", "square_add"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.bool_])
def test_narrow_integers_do_not_wrap_on_the_way_to_a_wide_sum(tiles, op, dtype):
    for g, random, store in cases(tiles, 1):
        x = random.integers(100, size=(3000, 2)).astype(dtype)
        [y] = results_of(g, tilelib.reduce(g, store(x), [0], op, dtype=np.int32))
        np.testing.assert_array_equal(y[0], (x.astype(int) ** (1 + (op != "add"))).sum(0))


def test_gather_and_scatter_add(tiles):
    for g, random, store in cases(tiles, 5):
        shape = random.permutation([3, 400, 6])
        array, axis = small_integers(random, shape), int(random.integers(-3, 3))
        indices = random.integers(-shape[axis], shape[axis], (2, 5))
        table, index = store(array), store(indices)
        rows = tilelib.gather(g, table, index, axis)
        tilelib.scatter_add(g, table, index, rows, axis)
        gathered, scattered = results_of(g, rows, table)
        np.testing.assert_array_equal(gathered, array.take(indices, axis))
        hits = np.bincount(indices.ravel() % shape[axis], minlength=shape[axis])
        np.testing.assert_array_equal(
            scattered, np.moveaxis(np.moveaxis(array, axis, -1) * (1 + hits), -1, axis)
        )


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
def test_an_index_out_of_range_is_refused(tiles, mode):
    g = small_graph(tiles)
    tilelib.gather(g, stored(g, np.ones((5, 4), np.float32)), stored(g, np.array([1, 5])))
    with pytest.raises(ipusim.Error, match="index 5 is out of range for an axis of 5"):
        ipusim.Engine(g).run(mode=mode)


def test_empty_operands(tiles):
    g = small_graph(tiles)
    wide, tall = stored(g, np.ones((3, 0), np.float32)), stored(g, np.ones((0, 2), np.float32))
    outputs = (
        tilelib.matmul(g, wide, tall),
        tilelib.reduce(g, wide, [1], "multiply"),
        tilelib.softmax(g, tall),
    )
    assert [each.tolist() for each in results_of(g, *outputs)] == [[[0, 0]] * 3, [[1]] * 3, []]

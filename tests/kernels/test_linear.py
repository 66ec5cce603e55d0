import numpy as np
import pytest

from ipusim.dtypes import BFLOAT16, DOUBLE, F143, FLOAT, HALF, INT32, INT64
from ipusim.errors import Error
from ipusim.kernels.linear import Runs, bind_conv, bind_matmul, bind_pool, bind_scatter_add
from ipusim.kernels.numerics import Numerics, Position
from ipusim.kernels.threads import cores
from ipusim.kernels.window import Window
from tests.kernels.arrays import assert_same, sample, scattered

PLAIN = Numerics()
DTYPES = [
    (FLOAT, FLOAT),
    (HALF, HALF),
    (HALF, FLOAT),
    (BFLOAT16, FLOAT),
    (F143, HALF),
    (DOUBLE, DOUBLE),
    (INT32, INT32),
]


@pytest.fixture(autouse=True)
def as_in_a_run():
    with cores():
        yield


@pytest.mark.parametrize(("source", "target"), DTYPES, ids=str)
def test_matmul_of_any_strides(source, target):
    rng = np.random.default_rng(0)
    for _ in range(75):
        m, k, n = rng.choice([0, 1, 2, 9, 40], 3, p=[0.04, 0.24, 0.24, 0.24, 0.24])
        batch = rng.integers(1, 4, rng.integers(3))
        a = scattered(rng, sample(rng, [*np.where(rng.random(len(batch)) < 0.3, 1, batch), m, k], source))
        b = scattered(rng, sample(rng, [*np.where(rng.random(len(batch)) < 0.3, 1, batch), k, n], source))
        if rng.random() < 0.1:
            a = np.broadcast_to(a[..., :1], a.shape)
        out = scattered(rng, np.full([*batch, m, n], 99, target))
        bind_matmul(out, a, b, PLAIN)(0)
        np.testing.assert_array_equal(out, np.broadcast_to(a.astype(DOUBLE) @ b.astype(DOUBLE), out.shape))


@pytest.mark.parametrize("dtype", [FLOAT, HALF], ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(130, 1500, 401), (1, 700, 2001), (900, 30, 770), (3, 200_000, 2)])
def test_matmuls_of_several_blocks(dtype, m, k, n):
    rng = np.random.default_rng(0)
    a, b, out = sample(rng, (m, k), dtype), sample(rng, (n, k), dtype).T, np.ones((m, n), dtype)
    bind_matmul(out, a, b, PLAIN)(0)
    np.testing.assert_array_equal(out, (a.astype(FLOAT) @ b.astype(FLOAT)).astype(dtype))


@pytest.mark.parametrize("rows", [1, 500])
def test_matmul_does_not_depend_on_the_thread_count(settings, rows):
    a = np.random.default_rng(0).standard_normal((500, 500)).astype(FLOAT)
    results = np.empty((2, rows, 500), FLOAT)
    for threads, out in zip((1, 3), results, strict=True):
        settings(threads=threads)
        bind_matmul(out, a[:rows], a, PLAIN)(0)
    assert_same(*results)


def test_integer_matmul_is_exact_and_may_write_an_operand():
    a = np.array([[2**30 + 1, 1], [0, 1]], INT64)
    expected = a @ a
    bind_matmul(a, a, a, PLAIN)(0)
    assert_same(a, expected)


def test_a_block_of_a_matmul_rounds_as_the_whole():
    rng, numerics = np.random.default_rng(0), Numerics(stochastic=True)
    a, b = (rng.integers(0, 20, shape).astype(HALF) for shape in [(200, 60), (60, 300)])
    whole, block = np.empty((200, 300), HALF), np.empty((10, 100), HALF)
    bind_matmul(whole, a, b, numerics)(4)
    bind_matmul(block, a[150:160], b[:, 200:], numerics, Position(150 * 300 + 200, (300, 1)))(4)
    assert_same(block, whole[150:160, 200:])
    assert (whole != (a.astype(FLOAT) @ b.astype(FLOAT)).astype(HALF)).any()


def taps(x, field, window, fill):
    """Indexed [tap, ..., *field], straight from the definition of a window."""
    lead = x.ndim - len(field)
    x = np.pad(x.astype(DOUBLE), [(0, 0)] * lead + [(0, 1)] * len(field), constant_values=fill)
    found = []
    for tap in np.ndindex(window.kernel):
        values = x
        for d, k in enumerate(tap):
            place = np.arange(field[d]) * window.strides[d] + k * window.dilations[d] - window.pads[d]
            i, gap = np.divmod(place, window.input_dilations[d])
            values = values.take(np.where((gap == 0) & (i >= 0) & (i < x.shape[lead + d]), i, -1), lead + d)
        found.append(values)
    return np.stack(found)


def convolve(x, w, field, window):
    weights = w.astype(DOUBLE).reshape(*w.shape[:3], np.prod(window.kernel))
    return np.einsum("tngi...,goit->ngo...", taps(x, field, window, 0), weights, optimize=True)


def random_geometry(rng):
    """A window and the shapes of its input and output. A third of them read no padding."""
    rank = rng.integers(1, 4)

    def draw(*choices):
        return tuple(rng.choice(choices, rank).tolist())

    if rng.random() < 1 / 3:
        return Window(draw(1, 2), draw(1, 2), draw(1, 2), draw(0, -1), draw(1)), draw(8, 9), draw(1, 3)
    window = Window(draw(1, 2, 3), draw(1, 2, 3), draw(1, 2), draw(-3, -1, 0, 1, 2, 5), draw(1, 1, 2, 3))
    return window, draw(0, 1, 4, 5, 9, 9), draw(0, 1, 1, 2, 2, 5, 5, 9, 9)


@pytest.mark.parametrize(("source", "target"), DTYPES, ids=str)
def test_convolution_of_any_geometry(source, target):
    rng = np.random.default_rng(0)
    for _ in range(50):
        window, size, field = random_geometry(rng)
        n, groups, inputs, outputs = rng.integers(1, 4, 4)
        x = scattered(rng, sample(rng, (n, groups, inputs, *size), source))
        w = scattered(rng, sample(rng, (groups, outputs, inputs, *window.kernel), source))
        out = scattered(rng, np.full((n, groups, outputs, *field), 99, target))
        bind_conv(out, x, w, window, PLAIN)(0)
        np.testing.assert_array_equal(out, convolve(x, w, field, window))


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "side"), [(96, 3, 1, 30), (40, 3, 2, 29), (64, 1, 1, 30), (5, 28, 1, 3)]
)
def test_convolutions_of_several_blocks(isa, channels, kernel, stride, side):
    rng, field = np.random.default_rng(0), (side, side)
    window = Window((kernel,) * 2, (stride,) * 2, (1, 1), (int(kernel > 1),) * 2, (1, 1))
    x, w = sample(rng, (2, 1, channels, 30, 30), FLOAT), sample(rng, (1, 33, channels, kernel, kernel), FLOAT)
    out = np.ones((2, 1, 33, *field), FLOAT)
    bind_conv(out, x, w, window, PLAIN)(0)
    np.testing.assert_array_equal(out, convolve(x, w, field, window))


@pytest.mark.parametrize("dtype", [FLOAT, HALF, DOUBLE, INT32], ids=str)
@pytest.mark.parametrize("kind", ["max", "sum"])
def test_pool_of_any_geometry(dtype, kind):
    rng = np.random.default_rng(0)
    for _ in range(50):
        window, size, field = random_geometry(rng)
        x, out = (
            scattered(rng, sample(rng, (2, 3, *size), dtype)),
            scattered(rng, np.ones((2, 3, *field), dtype)),
        )
        bind_pool(kind, out, x, window, PLAIN, scale=1 if kind == "max" else 2)(0)
        if kind == "max":
            expected = taps(x, field, window, -(2**31) if dtype == INT32 else -np.inf).max(0)
        else:
            expected = 2 * taps(x, field, window, 0).sum(0)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [FLOAT, HALF, INT32], ids=str)
@pytest.mark.parametrize("index_dtype", [INT32, INT64], ids=str)
def test_scatter_add_repeats_rows_and_skips_those_outside(dtype, index_dtype):
    rng = np.random.default_rng(0)
    for layers, height, width, n in [
        (1, 5, 700, 30),
        (3, 4, 1, 30),
        (2, 6, 9, 0),
        (2, 0, 3, 4),
        (2, 1, 0, 4),
        (2, 1, 5, 9),
    ]:
        table = scattered(rng, sample(rng, (layers, height, width), dtype))
        updates = scattered(rng, sample(rng, (layers, n, width), dtype))
        rows = scattered(rng, rng.integers(-2, height + 2, n).astype(index_dtype))
        expected, inside = table.copy(), (rows >= 0) & (rows < height)
        np.add.at(expected, (slice(None), rows[inside]), updates[:, inside])
        bind_scatter_add(table, rows, updates, PLAIN)(0)
        assert_same(table, expected)


def test_mismatched_shapes_are_refused():
    z, window = np.zeros, Window((3,), (1,), (1,), (0,), (1,))
    for bind in [
        lambda: bind_matmul(z((2, 4)), z((2, 3)), z((2, 4)), PLAIN),
        lambda: bind_matmul(z((3, 2, 2)), z((2, 2, 2)), z((3, 2, 2)), PLAIN),
        lambda: bind_conv(z((1, 1, 2, 4)), z((1, 1, 3, 6)), z((1, 2, 3, 2)), window, PLAIN),
        lambda: bind_pool("max", z((1, 2, 4)), z((1, 3, 6)), window, PLAIN),
        lambda: bind_scatter_add(z((1, 4, 2)), z(3, INT32), z((1, 2, 2)), PLAIN),
    ]:
        with pytest.raises(Error, match="does not give"):
            bind()


def test_matmul_alone_takes_subnormals_as_zero():
    tiny, out = np.full((4, 4), 1e-40, FLOAT), np.empty((4, 4), FLOAT)
    bind_matmul(out, tiny, np.eye(4, dtype=FLOAT), PLAIN)(0)
    assert not out.view(INT32).any()
    assert (tiny + tiny).view(INT32).all()


@pytest.mark.parametrize("seed", range(8))
def test_half_sums_round_after_each_run_with_every_instruction_set(isa, seed):
    random = np.random.default_rng(seed)
    m, k, n = (int(random.integers(1, most)) for most in (20, 90, 150))
    runs = Runs(int(random.integers(1, 20)), int(random.integers(1, 50)))
    a, b = (random.standard_normal(shape).astype(np.float16, "CF"[seed % 2]) for shape in ((m, k), (k, n)))
    total, run = np.zeros((m, n), np.float16), np.zeros((m, n), np.float32)
    for term in range(k):
        run += np.outer(a[:, term].astype(np.float32), b[term])
        done = term % runs.period + 1
        if done % runs.length == 0 or done == runs.period or term == k - 1:
            total, run = (total + run).astype(np.float16), np.zeros_like(run)
    out = np.empty((m, n), np.float16)
    bind_matmul(out, a, b, Numerics(), runs=runs)(0)
    np.testing.assert_array_equal(out, total)

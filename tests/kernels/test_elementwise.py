import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from ipusim import kernels
from ipusim.dtypes import BFLOAT16, DOUBLE, FLOAT, HALF, UINT32
from ipusim.errors import Error
from ipusim.kernels import expr, map_in_place, scaled_add_to
from ipusim.kernels.elementwise import bind_map, bind_scaled_add
from ipusim.kernels.numerics import Numerics, Position
from ipusim.kernels.trace import trace
from tests.kernels.arrays import assert_same, sample, scattered

SHAPES = [
    (),
    (0,),
    (3, 0, 2),
    (1,),
    (15,),
    (17,),
    (5000,),
    (3, 700),
    (70, 3),
    (45, 67),
    (2, 3, 9, 49),
    (2,) * 9,
]


def normal(shape, dtype, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
def test_any_strides_and_broadcasts(isa, dtype):
    def function(x, y, z):
        return np.where(x > y, x * y - z, z + 2) * x

    rng = np.random.default_rng(0)
    for shape in SHAPES * 3:
        narrower = [n if rng.random() < 0.5 else 1 for n in shape][rng.integers(2) :]
        x, y, z = (scattered(rng, sample(rng, s, dtype)) for s in (shape, shape, narrower))
        expected = np.asarray(function(x, y, z))
        map_in_place(function, x, y, z)
        assert_same(x, expected)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_copies_and_fills(isa, dtype):
    rng = np.random.default_rng(1)
    for shape in [*SHAPES, (130, 259), (3, 40, 50)] * 4:
        x = scattered(rng, np.asarray(rng.integers(0, np.iinfo(dtype).max, shape, dtype)))
        out = scattered(rng, np.zeros(shape, dtype))
        bind_map(expr.placeholder(1, x.dtype), out, [out, x], Numerics())(0)
        assert_same(out, x)
        bind_map(expr.literal(7, x.dtype), out, [], Numerics())(0)
        assert (out == 7).all()
    x = rng.integers(0, 256, (131, 77)).astype(dtype)
    assert_same(kernels.cast(x.T, dtype, np.empty((77, 131), dtype)), x.T)


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_every_node_rounds_as_numpy_does(isa, settings, dtype, threads):
    def update(w, m, v):
        return w * 0.999 - 0.001 * m / (np.sqrt(v) + 1e-3)

    settings(threads=threads)
    w, m, v = (np.abs(normal(100_003, dtype, seed)) for seed in range(3))
    expected = update(w, m, v)
    map_in_place(update, w, m, v)
    assert_same(w, expected)


def test_values_shared_between_nodes_and_scalars_outlive_their_first_use():
    def function(x, s):
        shared, scalar = x * x + 1, np.sqrt(s * s + 1)
        for _ in range(40):
            x = (x + scalar) / (shared + x * x) - shared * 0.125
        return x + shared

    x, s = normal(3000, FLOAT), np.float32([0.7])
    expected = function(x, s)
    map_in_place(function, x, s)
    assert_same(x, expected)


@pytest.mark.parametrize("overflow", ["inf", "saturate"])
def test_random_arithmetic_in_half_and_float(isa, overflow):
    """These programs run as chains, with steps for the elements left over."""
    unary = {"negative": np.negative, "absolute": np.abs, "square": np.square, "sqrt": np.sqrt}
    unary["relu"] = lambda x: np.where(x < 0, 0, x)
    binary = {name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide")}
    binary["maximum"] = lambda x, y: np.where(np.isnan(x) | (x > y), x, y)
    binary["minimum"] = lambda x, y: np.where(np.isnan(x) | (x < y), x, y)

    def rounded(x, dtype):
        return np.asarray(np.clip(x, -65504, 65504) if (dtype, overflow) == (HALF, "saturate") else x).astype(
            dtype
        )

    rng = np.random.default_rng(0)
    for trial in range(75):
        shape = rng.integers(1, 4), rng.choice([100, 256, 700, 2500])
        shapes = [shape, shape, shape[1:], (shape[0], 1), ()]
        inputs = [
            np.asarray(100 * normal(s, FLOAT, trial + i)).astype(rng.choice([HALF, FLOAT]))
            for i, s in enumerate(shapes)
        ]
        known = [(expr.placeholder(i, x.dtype), x) for i, x in enumerate(inputs)]
        with np.errstate(all="ignore"):
            for _ in range(rng.integers(1, 12)):
                name, dtype = rng.choice([*unary, *binary, *binary]), rng.choice([HALF, FLOAT])
                picked = [
                    known[-rng.integers(1, len(known) + 1) if i else -1]
                    for i in rng.permutation(1 + (name in binary))
                ]
                nodes = [expr.cast(node, dtype) for node, _ in picked]
                values = [rounded(x.astype(FLOAT), dtype).astype(FLOAT) for _, x in picked]
                known.append((expr.apply(str(name), *nodes), rounded((unary | binary)[name](*values), dtype)))
        node, expected = known[-1]
        out = inputs[0] if inputs[0].dtype == node.dtype else np.empty(shape, node.dtype)
        bind_map(node, out, inputs, Numerics(overflow))(0)
        assert_same(out, np.broadcast_to(expected, shape))


def test_small_whole_powers():
    x = normal(100, FLOAT)
    for exponent in (2, 3, 4):
        y = x.copy()
        map_in_place(lambda y: y**exponent, y)  # noqa: B023
        np.testing.assert_allclose(y, x.astype(DOUBLE) ** exponent, rtol=2e-7)


def test_a_changed_closure_is_seen():
    x = np.zeros(4, FLOAT)
    for step in (1.0, 2.0):
        map_in_place(lambda x: x + step, x)  # noqa: B023
    assert (x == 3).all()
    for zero in (0.0, -0.0):
        map_in_place(lambda x: x * zero, x)  # noqa: B023
    assert np.signbit(x).all()


def test_functions_that_numpy_lacks():
    x = np.ones(1, FLOAT)
    map_in_place(
        lambda x: kernels.erf(x) + 2 * kernels.sigmoid(x) + 4 * kernels.rsqrt(4 * x) + 8 * kernels.gelu(x), x
    )
    assert x[0] == pytest.approx(0.8427008 + 2 * 0.7310586 + 2 + 8 * 0.8413447)


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m[1:], m[:-1]),
        lambda m: (m[:-1], m[1:]),
        lambda m: (m, m[::-1]),
        lambda m: (m, m.T),
        lambda m: (m, m[3]),
        lambda m: (m, m[:1, :1]),
        lambda m: (m[::2], m[1::2]),
        lambda m: (m, m[...]),
    ],
)
def test_overlapping_inputs_are_read_first(views):
    x, y = views(normal((300, 300), FLOAT))
    expected = x + y
    map_in_place(lambda x, y: x + y, x, y)
    assert_same(x, expected)


def test_a_cast_onto_its_own_memory():
    x = normal(5000, FLOAT)
    expected = x.astype(HALF)
    assert_same(kernels.cast(x, HALF, x.view(HALF)[5000:]), expected)


def test_a_block_draws_the_bits_of_the_whole(isa, settings):
    x, key = normal((300, 301), FLOAT), np.array(5, UINT32)
    noise = expr.uniform(expr.placeholder(1, UINT32))
    noisy = expr.cast(expr.apply("add", expr.placeholder(0, FLOAT), noise), HALF)
    node, numerics = expr.apply("multiply", noisy, 0.3), Numerics(stochastic=True)
    whole = np.empty(x.shape, HALF, order="F")
    bind_map(node, whole, [x, key], numerics)(2**63 + 9)
    settings(isa="portable", threads=1)
    for rows, columns in [
        (slice(0, 300), slice(0, 301)),
        (slice(7, 20), slice(100, 133)),
        (slice(5, 6), slice(9, 10)),
    ]:
        block = np.empty(x[rows, columns].shape, HALF)
        position = Position(rows.start * 301 + columns.start, (301, 1))
        bind_map(node, block, [x[rows, columns], key], numerics, position)(2**63 + 9)
        assert_same(block, whole[rows, columns])


def test_repeated_small_additions_survive_stochastic_rounding():
    x = np.ones(64, HALF)
    launch = bind_scaled_add(x, np.ones(64, FLOAT), 1.0, 1e-4, Numerics(stochastic=True))
    for step in range(10_000):
        launch(step)
    assert x.astype(FLOAT).mean() == pytest.approx(2, abs=0.02)
    assert x.astype(FLOAT).std() == pytest.approx(0.03, abs=0.01)  # that of 10,000 independent choices


def test_two_nodes_round_independently():
    x, out = np.full(20_000, 1 + 2.0**-11, FLOAT), np.empty(20_000, bool)
    node = trace(lambda x, y: x.astype(HALF) == y.astype(HALF), [FLOAT, FLOAT])
    bind_map(node, out, [x, x], Numerics(stochastic=True))(0)
    assert out.mean() == pytest.approx(0.5, abs=0.02)


def test_uniform_is_uniform_and_follows_its_key():
    draws, key = np.empty((8, 50_000), FLOAT), np.array(0, UINT32)
    for number, row in enumerate(draws):
        launch = bind_map(expr.uniform(expr.placeholder(0, UINT32)), row, [key], Numerics())
        key[...] = number
        launch(0)
    assert draws.min() >= 0 and draws.max() < 1
    assert np.abs(np.sort(draws) - np.linspace(0, 1, 50_000)).max() < 0.01
    assert np.abs(np.corrcoef([*draws[:, 1:], *draws[:, :-1]]) - np.eye(16)).max() < 0.025


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.product([HALF, FLOAT, BFLOAT16], repeat=2)), ids=str
)
def test_scaled_add_computes_in_float_and_rounds_once(isa, first, second):
    rng = np.random.default_rng(0)
    for shape, a in itertools.product(SHAPES, [1.0, 0.9]):
        x, y = scattered(rng, normal(shape, first)), scattered(rng, normal(shape, second, 1))
        expected = np.asarray(np.float32(a) * x.astype(FLOAT) + np.float32(-0.1) * y.astype(FLOAT)).astype(
            first
        )
        scaled_add_to(x, y, -0.1, a)
        assert_same(x, expected)


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(("a", "expected"), [(-1.0, 0.0), (np.array([-1], HALF), 0.0), (0.0, 1024.0)])
def test_a_half_safe_scale_is_rounded_to_half(a, expected, stochastic):
    x = np.full(3, 1024, HALF)
    bind_scaled_add(x, x.copy(), a, 1 + 2.0**-21, Numerics(stochastic=stochastic))(0)
    assert (x == expected).all()


def test_one_unsafe_scale_keeps_both_in_float():
    x = np.full(3, 1024, HALF)
    scaled_add_to(x, x.copy(), 1 + 2.0**-21, a=-1 - 2.0**-12)
    assert (x == np.float16(2.0**-11 - 2.0**-2)).all()


def test_tensor_scales_are_read_at_launch():
    x, b = np.ones(5, FLOAT), np.zeros((1, 1), HALF)
    launch = bind_scaled_add(x, np.ones(5, HALF), 2.0, b, Numerics())
    b[...] = 3
    launch(0)
    assert (x == 5).all()


def test_scaled_add_of_integers_and_doubles():
    x, y = np.array([2**60 + 1, -5]), np.array([0.1, 1e200])
    scaled_add_to(x, np.int32([1, 2]), -3.0, a=2)
    scaled_add_to(y, y, 0.1)
    assert x.tolist() == [2**61 - 1, -16]
    assert y.tolist() == [0.1 + 0.1 * 0.1, 1e200 + 0.1 * 1e200]


@pytest.mark.parametrize(("overflow", "expected"), [("inf", -np.inf), ("nan", np.nan), ("saturate", -65504)])
def test_overflow_applies_to_half_and_not_to_float(isa, overflow, expected):
    for dtype, big, result in [(HALF, 60000, expected), (FLOAT, 3e38, -np.inf)]:
        x, y, numerics = np.full(20, -big, dtype), np.empty(20, dtype), Numerics(overflow)
        bind_map(trace(lambda x: x + x, [dtype]), y, [x], numerics)(0)
        bind_scaled_add(x, x, 1.0, 1.0, numerics)(0)
        assert_same(np.stack([x, y]), np.full((2, 20), result, dtype))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: scaled_add_to(np.broadcast_to(x, 4), x, 1.0), "read-only"),
        (lambda x: scaled_add_to(as_strided(x, (4,), (0,)), x, 1.0), "overlap itself"),
        (lambda x: map_in_place(np.exp, as_strided(x, (2, 2), (4, 4))), "overlap itself"),
        (lambda x: scaled_add_to(x, x[:1], 1.0), "shapes differ"),
        (lambda x: scaled_add_to(x, [1, 2, 3, 4], 1.0), "not a list"),
        (lambda x: scaled_add_to(x, x, x), "one element"),
        (lambda x: scaled_add_to(x, x, "2"), "not a str"),
        (lambda x: scaled_add_to(x, x.astype(int), 1.0), "two arrays of floats"),
        (lambda x: scaled_add_to(x.astype(int), x.astype(int), 0.5), "not a value of"),
        (lambda x: scaled_add_to(x, x.astype(">f4"), 1.0), ">f4"),
        (lambda x: map_in_place(np.add, x, x[:3]), "does not broadcast"),
        (lambda x: map_in_place(np.add, x, np.stack([x, x])), "does not broadcast"),
        (lambda x: map_in_place(np.add, x, x.astype(HALF)), "nothing is promoted"),
        (lambda x: map_in_place(np.isnan, x), "the result is bool"),
        (lambda x: map_in_place(np.exp, x.astype(object)), "object"),
        (lambda x: map_in_place(lambda x: x if x > 0 else -x, x), "np.where"),
        (lambda x: map_in_place(np.exp), "needs an array"),
    ],
)
def test_a_refusal_changes_nothing(call, message):
    x = np.ones(4, FLOAT)
    with pytest.raises(Error, match=message):
        call(x)
    assert (x == 1).all()

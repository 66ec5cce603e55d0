"""The cycles of element-wise functions, their gradients and reductions, against PopLibs' estimators."""

import numpy as np
import pytest

import ipusim
from ipusim import Profile, Target, optim, tile, tilelib
from ipusim.dtypes import FLOAT, HALF
from ipusim.kernels import expr
from ipusim.ops.derivative import input_gradients
from ipusim.tilelib.elementwise_cycles import map_cycles
from tests.support.onnx_models import one_node, parse, run_onnxruntime

GC200 = Target.load("gc200")
ON_FLOATS = [name for name, primitive in expr.PRIMITIVES.items() if "f" in primitive.kinds]


def rate(expression, dtype=HALF, target=GC200):
    """Worker cycles for a vector: four halves or two floats."""
    vector = target.workers * 8 // dtype.itemsize
    few, more = map_cycles(target, expression, frozenset(), np.array([10, 110]) * vector, np.array(1))
    return (more - few) / 100 / target.workers


def applied(name, dtype=HALF):
    return expr.apply(name, *(expr.placeholder(i, dtype) for i in range(expr.PRIMITIVES[name].arity)))


def gradient(name, dtype=HALF):
    return input_gradients(applied(name, dtype), expr.placeholder(2, dtype), expr.placeholder(3, dtype))[0]


def on_chip(model, **options):
    return sum(x.cycles.total for x in ipusim.compile(model, **options).profile().steps if not x.cycles.host)


@pytest.mark.parametrize(
    ("names", "on_floats", "on_halves"),
    [
        ("add subtract multiply", 3, 3),
        ("divide", 10, 21),
        ("maximum minimum", 3, 4),
        ("less equal", 7, 9),
        ("not_equal", 10, 11),
        ("power", 624, 1300),
        ("negative square", 2, 2),
        ("absolute", 10, 20),
        ("exp", 6, 4),
        ("log", 12, 4),
        ("reciprocal", 6, 15),
        ("sqrt", 10, 23),
        ("rsqrt", 8, 19),
        ("erf", 82, 52),
        ("gelu", 44, 64),
        ("floor ceil rint", 6, 6),
        ("sin cos", 4608, 100),
        ("relu", 1, 1),
        ("sigmoid", 10, 4),
        ("tanh", 10, 2),
        ("gelu_tanh", 10, 8),
    ],
)
def test_a_function_costs_what_poplibs_estimates(names, on_floats, on_halves):
    for name in names.split():
        assert [rate(applied(name, dtype), dtype) for dtype in (FLOAT, HALF)] == [on_floats, on_halves]


def test_expm1_log1p_and_tan_have_their_own_costs():
    assert [rate(applied(name)) for name in ("expm1", "log1p", "tan")] == [9, 22, 22_800]


@pytest.mark.parametrize("name", ON_FLOATS)
@pytest.mark.parametrize("dtype", [FLOAT, HALF])
def test_every_function_takes_its_cost_from_one_cell_of_the_target(name, dtype):
    column, expression = "half" if dtype == HALF else "float", applied(name, dtype)
    cells = [key for key in GC200.constants if key.endswith(f".{column}") and key.startswith("vertex.")]
    changed = Target.load(**{key: 1e6 + index for index, key in enumerate(cells)})
    lanes = 8 // dtype.itemsize
    assert any(
        rate(expression, dtype, changed) == changed.constants[x] * n for x in cells for n in (1, lanes)
    )


@pytest.mark.parametrize(("name", "cycles"), [("relu", 3), ("sigmoid", 3), ("tanh", 3), ("gelu_tanh", 15)])
def test_an_activations_gradient_is_one_vertex(name, cycles):
    assert rate(gradient(name)) == cycles


def test_the_gradient_of_the_exact_gelu_costs_little_more_than_the_gelu():
    assert 1 < rate(gradient("gelu")) / rate(applied("gelu")) < 1.3


def test_a_gradient_is_recognised_inside_a_fused_expression():
    y, a, b = (expr.placeholder(i, HALF) for i in range(3))
    assert rate(gradient("relu").substitute([y, y, y, expr.apply("add", a, b)])) == 3 + 1


@pytest.mark.parametrize(
    ("node", "row"), [("Relu", "relu_gradient"), ('Gelu<approximate="tanh">', "gelu_tanh_gradient")]
)
def test_training_in_half_uses_that_vertex(node, row):
    text = f"(float[24, 100] x) => (float[24, 100] y) {{ a = Add(x, w) y = {node}(a) }}"
    options = {"loss": ipusim.MeanSquaredError(), "optimizer": optim.SGD(0.1), "precision": "half"}
    model = parse(text, w=np.ones(100, np.float32))
    cheap, dear = (
        on_chip(model, target=Target.load(tiles=1, vertex={row: {"half": n}}), **options) for n in (20, 30)
    )
    assert dear - cheap == 10 * 2400 / 4


@pytest.mark.parametrize(("chip", "vector", "row"), [("gc2", 2, 49), ("gc200", 1, 12), ("c600", 1, 12)])
def test_a_row_reduction(chip, vector, row):
    def cycles(rows, length):
        g = tile.Graph(Target.load(chip, tiles=1))
        tilelib.reduce(g, g.variable(HALF, [6 * rows, 4 * length], initial=1), 1)
        return Profile.of(g).cycles.compute / 6

    assert cycles(10, 30) - cycles(10, 20) == pytest.approx(100 * vector)
    assert cycles(11, 20) - cycles(10, 20) == pytest.approx(row + 20 * vector)


@pytest.mark.parametrize("operator", ["Cos", "Sin"])
def test_a_dear_function_of_few_elements_takes_one_turn_of_the_workers(operator):
    model, _ = one_node(operator, [np.zeros(64, np.float32)])
    assert 6 * 2304 < on_chip(model) < 6 * 2304 + 500


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("function", "moves"), [(np.sin, True), (np.negative, False)])
def test_work_leaves_its_operands_tile_only_if_that_pays(function, moves, in_place):
    g, contents = tile.Graph(Target.load(tiles=16)), np.linspace(-3, 3, 64, dtype=np.float32)
    x = g.variable(FLOAT, [64], initial=contents)
    g.set_tile_mapping(x, 3)
    y = tilelib.map_in_place(g, function, x) or x if in_place else tilelib.map(g, function, x)
    g.append(tile.StreamOut(y, g.stream("y", FLOAT, [64])))
    np.testing.assert_allclose(ipusim.Engine(g).run(mode="tiles")["y"], function(contents), atol=1e-6)
    step = Profile.of(g).steps[0]
    assert bool(step.cycles.exchange) == moves and step.cycles.total < 6 * 2304 + 1200


def test_global_average_pooling_is_smooth_in_the_batch():
    models = (one_node("GlobalAveragePool", [np.zeros((b, 64, 28, 28), np.float32)])[0] for b in (32, 33, 46))
    small, odd, large = map(on_chip, models)
    assert small <= odd <= large < 3324 and odd < 1.1 * small


@pytest.mark.parametrize("kind", ["Average", "Max"])
def test_a_pool_of_one_window_is_a_reduction(kind):
    x = np.random.default_rng(0).normal(size=(2, 40, 7, 7)).astype(np.float32)
    (pool, inputs), (whole, _) = (
        one_node(f"{kind}Pool", [x], kernel_shape=[7, 7]),
        one_node(f"Global{kind}Pool", [x]),
    )
    assert on_chip(pool) == on_chip(whole)
    actual = ipusim.compile(pool).run(inputs, mode="tiles")["y0"]
    np.testing.assert_allclose(actual, run_onnxruntime(pool, inputs)["y0"], atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_pools_and_reductions_give_the_same_values_on_whatever_tiles_they_choose(seed):
    random = np.random.default_rng(seed)
    contents = random.integers(-9, 9, random.integers([1, 1, 7, 7], [5, 12, 20, 20])).astype(np.float32)
    g = tile.Graph(Target.load(tiles=int(random.integers(2, 90))))
    x, unmapped = (g.variable(FLOAT, contents.shape, initial=contents) for _ in range(2))
    with g.on_tiles(range(int(random.integers(1, g.target.tiles)))):
        g.map_linearly(x)
    axes = tuple(random.choice(4, random.integers(1, 4), replace=False).tolist())
    taps, stride, pad = random.integers([2, 1, 0], [5, 6, 3]).tolist()
    padded = np.pad(contents, [(0, 0)] * 2 + [(pad, pad)] * 2)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (2, 3))[:, :, ::stride, ::stride]
    results = {
        "sum": (tilelib.reduce(g, x, axes), contents.sum(axes, keepdims=True)),
        "pool": (tilelib.pool(g, unmapped, "sum", taps, stride=stride, padding=pad), windows.sum((4, 5))),
    }
    for name, (y, _) in results.items():
        g.append(tile.StreamOut(y, g.stream(name, FLOAT, y.shape)))
    actual = ipusim.Engine(g).run(mode="tiles")
    for name, (_, expected) in results.items():
        np.testing.assert_array_equal(actual[name], expected)

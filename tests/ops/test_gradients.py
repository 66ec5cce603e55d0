"""Every op's gradient against central differences of its reference, in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipusim import ops
from ipusim.dtypes import DOUBLE, HALF, UINT32
from ipusim.ir import Builder, Role, Type, registered_ops, verify
from ipusim.kernels import expr
from ipusim.kernels.trace import trace
from ipusim.ops import Reduction, few_rows, serial
from ipusim.ops.projected_loss import ProjectedNll
from ipusim.passes.training.autodiff import backpropagate
from tests.support.interpreter import interpret

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape)


def fraction(*shape):
    return RANDOM.uniform(0.1, 0.9, shape)


def check_gradient(op, *arrays, tolerance=1e-6, first=None):
    """Along a random direction in each floating-point input, of a random weighting of all the outputs."""
    random = np.random.default_rng(0)
    b = Builder()
    inputs = [b.input(f"x{i}", Type(x.dtype, x.shape)) for i, x in enumerate(arrays)]
    outputs = [y for y in b.node(op, *inputs).outputs[:first] if y.dtype.kind == "f"]
    seeds = {y: b.constant(random.normal(size=y.shape), y.dtype) for y in outputs}
    wanted = [x for x in inputs if x.dtype == DOUBLE]
    gradients = backpropagate(b.graph, seeds, wanted)
    graph = b.finish(*outputs, *gradients.values())
    verify(graph)
    feed = {x.name: array for x, array in zip(inputs, arrays, strict=True)}
    results = interpret(graph, feed)

    def objective(x, offset):
        moved = interpret(graph, feed | {x.name: feed[x.name] + offset})
        return sum((moved[y.name] * seeds[y].known().astype(float)).sum() for y in outputs)

    step = tolerance if tolerance < 1e-3 else 1e-2
    for x in wanted:
        direction = random.normal(size=x.shape)
        expected = (objective(x, step * direction) - objective(x, -step * direction)) / (2 * step)
        actual = (results[gradients[x].name] * direction).sum() if x in gradients else 0.0
        assert actual == pytest.approx(expected, rel=10 * tolerance, abs=10 * tolerance), x


NO_PADS = ((0, 0), (0, 0))
LABELS = np.array([[0, 3, 1], [2, 2, 7]])
UNARY = "Neg Abs Square Reciprocal Sqrt Exp Log Erf Tanh Sigmoid Relu Gelu GeluTanh Identity"
CASES = [
    *((getattr(ops, name)(), fraction(2, 3)) for name in UNARY.split()),
    *((op(), normal(2, 3) * 2) for op in (ops.Abs, ops.Relu, ops.Gelu, ops.GeluTanh)),
    *((op(), fraction(2, 1, 3), fraction(4, 1)) for op in (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Pow)),
    *((op(), normal(4, 3), normal(3)) for op in (ops.Max, ops.Min)),
    *((op(shares_ties=True), normal(4, 3), normal(3)) for op in (ops.Max, ops.Min)),
    (ops.Saturate(-0.5, 0.5), normal(4, 3)),
    (ops.WeightedLoss(), normal(), normal()),
    *((ops.Nll(reduction, 7, logits=True), normal(2, 3, 4), LABELS) for reduction in Reduction),
    (ops.Where(), normal(4, 3) > 0, normal(3), normal()),
    (ops.Absorb(), np.zeros(3, bool), normal(3), normal(4, 3)),
    (
        ops.Map(trace(lambda x, y: np.exp(x * y) * x + np.clip(y, 0.3, 0.6), [DOUBLE] * 2)),
        normal(5),
        fraction(5),
    ),
    (ops.Cast(DOUBLE), normal(3)),
    (ops.Dropout(0.4), normal(6, 5), np.array(7, UINT32)),
    (ops.ShapedDropout(0.4), normal(6, 3), np.array([0.1, 0.5, 0.9])),
    (ops.Perturb(), normal(2, 5), np.array(0.7), np.array(7, UINT32)),
    (ops.Reshape((3, 4)), normal(2, 6)),
    (ops.Transpose((1, 2, 0)), normal(2, 3, 4)),
    (ops.Broadcast((2, 3, 4)), normal(3, 1)),
    (ops.Concat(1), normal(2, 1), normal(2, 0), normal(2, 3)),
    (ops.Slice((range(1, 3), range(6, 0, -2), range(0, 5, 3))), normal(4, 8, 5)),
    (ops.Slice((range(2, 2),)), normal(4)),
    (ops.Gather(1), normal(2, 4, 3), np.array([[0, -1], [3, 0]])),
    (ops.ScatterAdd(0), normal(4, 3), np.array([1, 1, 2]), normal(3, 3)),
    (ops.MatMul(), normal(2, 3, 4), normal(4, 5)),
    (ops.MatMul(), normal(3, 4), normal(1, 1, 4, 5)),
    (ops.MatMul(), normal(3, 4), normal(2, 4, 5)),
    (ops.MatMul(), normal(2, 1, 3, 4), normal(3, 4, 5)),
    *((op((0, 2)), normal(2, 3, 4)) for op in (ops.ReduceSum, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin)),
    (ops.ReduceProd((1,)), np.array([[2.0, 3, 4], [0, 3, 4], [0, 0, 4]])),
    (ops.Softmax(1), normal(2, 3, 4)),
    (ops.LogSoftmax(0), normal(3, 4)),
    (ops.LayerNormalization((1, 2), 1e-3), normal(2, 3, 4), normal(4), normal(3, 4)),
    (ops.LayerNormalization((1,), 1e-3), normal(2, 5), normal(), normal()),
    (ops.RMSNormalization((1,), 1e-3), normal(2, 5), normal(5), normal()),
    (ops.GroupNormalization((2, 3), 1e-3), normal(2, 2, 3, 4), normal(2, 3, 1), normal(2, 3, 1)),
    (ops.BatchNormalization((0, 2), 1e-3), normal(3, 2, 4), normal(2, 1), normal(2, 1)),
    (ops.Conv((1, 1), (1, 1), NO_PADS), normal(2, 3, 4, 4), normal(5, 3, 1, 1)),
    (ops.MaxPool((3, 2), (2, 1), (1, 2), ((1, 1), (0, 1))), normal(2, 2, 7, 6)),
    (ops.AveragePool((3, 2), (2, 1), (1, 2), ((1, 1), (0, 1))), normal(2, 2, 7, 6)),
    *(
        (ops.Nll(reduction, ignored), fraction(2, 3, 4), LABELS)
        for reduction in Reduction
        for ignored in (None, 2)
    ),
    (ops.Nll(log_probability=True), normal(2, 3, 4), LABELS),
    *((ops.Fft(inverse), normal(2, 5, 2)) for inverse in (False, True)),
    *((ops.TopK(2, largest), normal(3, 5)) for largest in (False, True)),
    (ops.GatherInRows(), normal(2, 4), [[1, 1, -1], [0, 3, 2]]),
    (ops.Scatter(), normal(4, 2), [3, -4], normal(2, 2)),
    (ops.Scatter("multiply"), normal(4), [3, 3, 1, 1], [0.0, 2.0, 0.0, 0.0]),
    *((ops.Scatter(each), normal(4, 2), [3, 1, 3], normal(3, 2)) for each in ("multiply", "maximum")),
    *((ops.ScatterInRows(each), normal(2, 3), [[0, 0], [2, 1]], normal(2, 2)) for each in ("add", "minimum")),
]
TESTED_APART = {
    ops.RunningAverage,
    ops.Bitcast,
    ops.QuantizedMatMul,
    ops.Detach,
    ops.WithGradient,
    ops.SquaredNorm,
    ops.Equal,
    ops.Less,
    ops.Greater,
}
# These need a group.
TESTED_APART |= {x for x in registered_ops() if issubclass(x, ops.Collective | ops.ShardIndex)}
TESTED_APART |= {ProjectedNll}  # only its first output has a gradient
# These are made after autodiff.
TESTED_APART |= {few_rows.GatherWhereHeld}
TESTED_APART |= {serial.SerialMatMul, serial.SerialGather, serial.SerialScatterAdd, serial.AccumulateRows}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].type)
def test_gradient(case):
    check_gradient(case[0], *map(np.asarray, case[1:]))


def test_every_op_with_a_gradient_has_a_case():
    ours = {
        each
        for each in registered_ops()
        if each.__module__.startswith("ipusim.ops") and hasattr(each, "grad")
    }
    assert ours - TESTED_APART == {type(case[0]) for case in CASES}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("reduction", Reduction)
def test_projected_nll(reduction, transposed):
    op, w = ProjectedNll(reduction, 2, transposed, pieces=2), normal(5, 4)
    check_gradient(op, w.T if transposed else w, normal(2, 3, 5), normal(4), LABELS % 4, first=1)


def test_squared_norm():
    check_gradient(ops.SquaredNorm(), normal(3, 4), tolerance=1e-3)  # its result is float32


@pytest.mark.parametrize("name", [name for name, each in expr.PRIMITIVES.items() if "f" in each.kinds])
def test_every_primitive(name):
    arity = expr.PRIMITIVES[name].arity
    body = expr.cast(expr.apply(name, *(expr.placeholder(i, DOUBLE) for i in range(arity))), DOUBLE)
    offset = 1 if name == "arccosh" else 0
    check_gradient(ops.Map(body), *(fraction(7) + offset for _ in range(arity)))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1])
def test_a_constant_power_of_a_negative_base(exponent):
    check_gradient(ops.Map(trace(lambda x: x**exponent, [DOUBLE])), -fraction(5))


axis_geometry = st.tuples(*[st.integers(1, 3)] * 4, st.integers(-1, 3), st.integers(-1, 3), st.integers(0, 3))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(axis_geometry, min_size=1, max_size=2), st.integers(1, 3), st.integers(1, 2))
def test_any_convolution(axes, groups, channels):
    kernel, strides, dilations, spreads, lows, highs, extra = zip(*axes, strict=True)
    field = [(k - 1) * d + 3 + more for k, d, more in zip(kernel, dilations, extra, strict=True)]
    conv = ops.Conv(strides, dilations, tuple(zip(lows, highs, strict=True)), groups, spreads)
    check_gradient(conv, normal(2, groups * channels, *field), normal(groups * 3, channels, *kernel))


def gradient_of(op, x):
    b = Builder()
    value = b.input("x", Type(x.dtype, x.shape))
    y = b(op, value)
    (gradient,) = backpropagate(b.graph, {y: b.constant(np.ones(y.shape), y.dtype)}, [value]).values()
    assert gradient.role is Role.RESULT
    return interpret(b.finish(gradient), {"x": x})[gradient.name]


def test_ties_go_to_the_first_in_a_pool_and_are_shared_in_a_reduction():
    flat = np.ones((1, 1, 4))
    assert gradient_of(ops.MaxPool((2,), (2,), (1,), ((0, 0),)), flat).ravel().tolist() == [1, 0, 1, 0]
    assert gradient_of(ops.ReduceMax((2,)), flat).ravel().tolist() == [0.25] * 4


@pytest.mark.parametrize("op", [ops.Gelu(), ops.GeluTanh()])
def test_the_slope_of_a_large_half_does_not_overflow(op):
    assert gradient_of(op, np.array([-3000, 3000], HALF)).tolist() == [0, 1]


def test_slopes_where_a_power_or_an_angle_is_not_smooth():
    def slope(function, x, dtype=DOUBLE):
        return gradient_of(ops.Map(trace(function, [dtype])), np.array(x, dtype))

    np.testing.assert_array_equal(slope(lambda x: np.floor(x - 2) ** x, [0, 2, 3]), [np.nan, 0, 0])
    assert slope(lambda x: np.arctan2(x, np.floor(x)), [0, 256], HALF).tolist() == [0, 1 / 512]

import numpy as np
import pytest

from ipusim import Error, ops
from ipusim.dtypes import DOUBLE, FLOAT, HALF, INT64
from ipusim.ir import Builder, Data, Type, verify
from ipusim.kernels.trace import trace
from ipusim.ops import training_forms
from ipusim.passes.precision import set_precision
from tests.support.interpreter import interpret
from tests.support.onnx_models import op_counts, random_inputs

pytestmark = pytest.mark.filterwarnings("error")


def start(dtype=FLOAT, shape=(3, 4)):
    b = Builder()
    return b, b.input("x", Type(dtype, shape))


def converted(graph, inputs=None, precision="half", **options):
    """Checks that the result is close to what it was."""
    inputs = inputs or random_inputs(graph)
    [expected] = interpret(graph, inputs).values()
    set_precision(graph, precision, **options)
    verify(graph)
    [actual] = interpret(graph, inputs).values()
    np.testing.assert_allclose(actual, expected, 1e-2, 1e-2)
    return graph


@pytest.mark.parametrize(
    ("before", "precision", "after"),
    [(FLOAT, "half", HALF), (HALF, "float", FLOAT), (DOUBLE, "float", FLOAT)],
)
def test_everything_but_the_statistics_changes_type(before, precision, after):
    b, x = start(before)
    y = b(ops.MatMul(), x, b.variable("w", Type(before, (4, 4)), Data.of(np.eye(4, dtype=before))))
    y, *statistics = b.node(ops.LayerNormalization((1,), 1e-12), y, 2, 1).outputs
    y = b(ops.Map(trace(lambda v: np.where(v > 0, v * 0.1, (v < -1).astype(before)), [before])), y)
    graph = converted(b.finish(y), precision=precision)
    assert "Cast" not in op_counts(graph)
    assert {value.dtype for value in graph.values.values() if value not in statistics} == {after}
    assert [each.dtype for each in statistics] == [FLOAT, FLOAT]


def test_a_kept_node_computes_in_float_with_its_own_constants():
    b, x = start()
    big = b.named("kept")(ops.Mul(), b(ops.Neg(), x), 6e4)
    y = b(ops.Neg(), b.named("kept")(ops.Div(), big, 6e4))
    graph = converted(b.finish(y), kept={node for node in b.graph if node.name == "kept"})
    assert (x.dtype, big.dtype, y.dtype, op_counts(graph)["Cast"]) == (HALF, FLOAT, HALF, 2)


def test_the_files_own_casts_cost_nothing_afterwards():
    b, x = start(HALF)
    assert op_counts(converted(b.finish(b(ops.Cast(HALF), b(ops.Exp(), b(ops.Cast(FLOAT), x)))))) == {
        "Exp": 1
    }


def test_constants_fold_before_they_are_narrowed():
    b, x = start()
    assert converted(b.finish(b(ops.Mul(), x, b(ops.Mul(), 1e9, 3e-9)))).outputs["Mul:0/1"].dtype == HALF


def test_arithmetic_on_integers_stays_float_until_it_meets_the_activations():
    b, x = start()
    counts = b(ops.Cast(FLOAT), b.input("n", Type(INT64, (4,))))
    y = b(ops.Add(), x, b(ops.Add(), b(ops.Div(), counts, 1e6), b(ops.Map(trace(np.sin, [FLOAT])), counts)))
    converted(b.finish(y), {"x": np.ones((3, 4)), "n": np.array([1, 2049, 70_001, 3_000_001])})
    assert y.dtype == HALF


def test_an_epsilon_does_not_vanish():
    b, x = start()
    converted(b.finish(b(ops.Log(), b(ops.Add(), x, 1e-12))), {"x": np.zeros((3, 4))})


def test_running_statistics_stay_float():
    b, x = start(shape=(8, 2))
    scale, bias, mean, variance = (b.constant([1, 2], FLOAT) for _ in range(4))
    y = training_forms.batch_normalization(b, x, scale, bias, mean, variance, 1e-5, 0.9)
    graph = converted(b.finish(y))
    assert (y.dtype, mean.dtype, variance.dtype) == (HALF, FLOAT, FLOAT)
    assert "Cast" not in op_counts(graph)


def test_a_dropout_mask_is_the_same_in_half():
    b, x = start(shape=(100, 100))
    converted(b.finish(b(ops.Where(), training_forms.dropout(b, x, 0.3)[1], x, 0)))


def test_an_unknown_precision_is_refused():
    with pytest.raises(Error, match="did you mean 'half'"):
        set_precision(Builder().graph, "halve")

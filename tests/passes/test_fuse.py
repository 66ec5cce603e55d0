import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF
from ipusim.ir import Builder, Data, Type, verify
from ipusim.ops.state import CopyVarUpdate
from ipusim.passes.fuse import MOST_OPERATIONS, fuse_elementwise
from tests.support.interpreter import interpret
from tests.support.onnx_models import assert_same, load, op_counts, parse, random_inputs


def start(shape=(3, 4)):
    b = Builder()
    return b, b.input("x", Type(FLOAT, shape))


def fused(graph):
    expected = interpret(graph, inputs := random_inputs(graph))
    fuse_elementwise(graph)
    verify(graph)
    assert_same(interpret(graph, inputs), expected, 0)
    return op_counts(graph)


def test_a_diamond_becomes_one_node_with_every_source():
    graph = load(
        parse("(float[4] x) => (float[4] y) { [a] p = Neg(x) [b] q = Sigmoid(p) [c] y = Mul(p, q) }")
    )
    assert fused(graph) == {"Map": 1}
    [node] = graph
    assert (node.name, node.origin.sources, node.inputs) == ("c", ("a", "b", "c"), graph.inputs)


def test_rounding_on_the_way_is_kept():
    b, x = start()
    assert fused(b.finish(b(ops.Cast(FLOAT), b(ops.Mul(), b(ops.Cast(HALF), x), 0.1)))) == {"Map": 1}


def test_a_result_needed_elsewhere_stays():
    b, x = start()
    returned, shared = b(ops.Neg(), x), b(ops.Exp(), x)
    graph = b.finish(returned, b(ops.Add(), returned, shared), b(ops.Softmax(0), shared))
    assert fused(graph) == {"Neg": 1, "Exp": 1, "Add": 1, "Softmax": 1}


def test_nothing_is_recomputed_for_each_broadcast_element():
    b, x = start()
    assert fused(b.finish(b(ops.Add(), x, b(ops.Exp(), b.input("row", Type(FLOAT, (4,))))))) == {
        "Exp": 1,
        "Add": 1,
    }


def test_settings_divide_a_chain():
    b, x = start()
    assert fused(b.finish(b.with_settings(ipu=1)(ops.Exp(), b(ops.Neg(), x)))) == {"Neg": 1, "Exp": 1}


def test_an_expression_is_bounded():
    b, x = start()
    for _ in range(3 * MOST_OPERATIONS):
        x = b(ops.Tanh(), x)
    assert fused(b.finish(x)) == {"Map": 3}


def test_a_constraint_passes_to_the_fused_node():
    b, x = start()
    y, later = b(ops.Exp(), b(ops.Neg(), x)), b(ops.Softmax(0), x)
    b.graph.constrain(y.producer, later.producer)
    assert fused(b.finish(y, later)) == {"Map": 1, "Softmax": 1}
    assert list(later.producer.after) == [y.producer]


def test_a_read_is_not_delayed_past_an_update():
    b, x = start((4,))
    v = b.variable("v", x.type, Data.of(np.ones(4, FLOAT)))
    old = b(ops.Neg(), b(ops.Identity(), v))
    assert fused(b.finish(b(ops.Add(), old, b(CopyVarUpdate(), v, x))))["Neg"] == 1

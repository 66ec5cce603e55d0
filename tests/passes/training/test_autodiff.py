from dataclasses import replace

import numpy as np
import pytest

from ipusim import ops
from ipusim.dtypes import DOUBLE, F143, HALF, INT32
from ipusim.errors import Error
from ipusim.ir import Builder, Op, Type, op, verify
from ipusim.optim import SGD
from ipusim.optim.losses import CrossEntropy
from ipusim.passes.prune import prune
from ipusim.passes.training.autodiff import backpropagate
from tests.support.interpreter import interpret
from tests.support.training import Trainer, mlp, nodes_of


@op
class Opaque(Op):
    def infer(self, x):
        return x

    def reference(self, x):
        return x


def gradient(b, y, x, /, **inputs):
    """Of the sum of y, weighted 1, 2, 3, ..."""
    seed = b.constant(np.arange(1, y.type.size + 1).reshape(y.shape), y.dtype)
    graph = b.finish(backpropagate(b.graph, {y: seed}, [x])[x])
    prune(graph)
    verify(graph)
    return interpret(graph, inputs)[f"Gradient___{x.name}"].tolist()


def vector(b, name="x", length=6):
    return b.input(name, Type(DOUBLE, (length,)))


def test_the_uses_of_a_tensor_add_up_and_detach_stops_one():
    b = Builder()
    x = vector(b, length=2)
    y = b(ops.Add(), b(ops.Mul(), x, x), b(ops.Mul(), x, b(ops.Detach(), x)))
    assert gradient(b, y, x, x=[1, 10]) == [3, 60]


def test_an_op_needs_a_gradient_only_between_a_weight_and_the_loss():
    b = Builder()
    x, w = vector(b, "x", 2), vector(b, "w", 2)
    y = b(ops.Mul(), b.named("odd")(Opaque(), x), w)
    with pytest.raises(Error, match="Opaque 'odd' has no gradient"):
        backpropagate(b.graph, {y: w}, [x])
    assert gradient(b, y, w, x=[5, 7], w=[0, 0]) == [5, 14]


@pytest.mark.parametrize(
    ("ranges", "expected", "adds"),
    [((range(4, 6), range(2)), [3, 4, 0, 0, 1, 2], 0), ((range(1, 3), range(2)), [3, 5, 2, 0, 0, 0], 1)],
)
def test_slices_that_do_not_overlap_are_joined_rather_than_added(ranges, expected, adds):
    b = Builder()
    x = vector(b)
    y = b(ops.Concat(0), *(b(ops.Slice((each,)), x) for each in ranges))
    assert gradient(b, y, x, x=np.zeros(6)) == expected
    assert len(nodes_of(b.graph, ops.Add)) == adds


def test_a_tied_look_up_scatters_into_the_other_gradient():
    b = Builder()
    table = b.input("table", Type(DOUBLE, (3, 1)))
    rows = b(ops.Gather(0), table, b.constant([2, 2], INT32))
    y = b(ops.MatMul(), rows, b(ops.Transpose((1, 0)), table))
    assert gradient(b, y, table, table=[[1], [0], [2]]) == [[10], [14], [18 + 7 + 16]]
    (scatter,) = nodes_of(b.graph, ops.ScatterAdd)
    assert isinstance(scatter.inputs[0].producer.op, ops.MatMul)  # neither zeros nor a transposed view


def test_fp8_is_refused():
    b = Builder()
    x = b.input("x", Type(F143, (2, 2)))
    y = b(ops.MatMul(to=HALF), x, x)
    with pytest.raises(Error, match="cannot train through MatMul"):
        backpropagate(b.graph, {y: y}, [x])


def test_backward_nodes_keep_their_forward_nodes_place_and_sources():
    graph = mlp()
    for node in graph:
        place = int(node.name == "second")
        node.settings = replace(node.settings, ipu=place, stage=place)
        node.origin = replace(node.origin, sources=(node.name,))
    Trainer(graph, loss=CrossEntropy(), optimizer=SGD(0.1))
    for name, place, source in (
        ("Gradient___hidden", 1, "second"),
        ("Gradient___w1", 0, "first"),
        ("UpdatedVar___w2", 1, "second"),
    ):
        node = graph.value(name).producer
        assert (node.settings.ipu, node.settings.stage, node.settings.backward) == (place, place, True)
        assert node.origin.sources == (source,)

import numpy as np
import pytest

from ipusim import Error, ops
from ipusim.dtypes import FLOAT
from ipusim.ir import Builder, Data, Role, Type, verify
from ipusim.ops.state import CopyVarUpdate
from ipusim.passes.fold import fold_constants
from tests.support.onnx_models import op_counts


def folded(b, *outputs):
    fold_constants(graph := b.finish(*outputs))
    verify(graph)
    return op_counts(graph, views=True)


def weight(b, shape, make=None):
    return b.graph.add_value("w", Type(FLOAT, shape), Role.CONSTANT, Data(make, deferred=True))


def test_folding_reads_nothing_until_the_data_is_loaded():
    reads = []
    b = Builder()
    w = weight(b, (2, 3), lambda: reads.append(1) or np.ones((2, 3), FLOAT))
    y = b(ops.Mul(), b(ops.Transpose((1, 0)), w), 3.0, output="y")
    assert (folded(b, y), reads, list(b.graph.values)) == ({}, [], ["y"])
    assert y.known() is None
    np.testing.assert_array_equal(y.data.load(), np.full((3, 2), 3, FLOAT), strict=True)


def test_each_output_of_a_node_folds():
    b = Builder()
    y, mean, _ = b.node(ops.LayerNormalization((0,), 0.0), b.constant([1, 3], FLOAT), 1, 0).outputs
    assert folded(b, y, mean) == {}
    assert (y.known().tolist(), mean.scalar()) == ([-1, 1], 2)


def test_a_broadcast_does_not_become_a_large_constant():
    b = Builder()
    table = b(ops.Add(), b(ops.Broadcast((200, 200)), weight(b, (200,))), 1.0)
    assert folded(b, table) == {"Broadcast": 1, "Add": 1}


def test_a_small_part_of_a_large_table_folds():
    b = Builder()
    table = b(ops.Less(), b.constant(np.arange(200)[:, None]), b.constant(np.arange(200)))
    corner = b(ops.Slice((range(2), range(2))), table)
    assert folded(b, corner) == {}
    assert corner.known().tolist() == [[False, True], [False, False]]


def test_tied_weights_stay_one_tensor():
    b = Builder()
    w, x = weight(b, (100, 100)), b.input("x", Type(FLOAT, (1, 100)))
    y = b(ops.MatMul(), b(ops.MatMul(), x, w), b(ops.Transpose((1, 0)), w))
    assert folded(b, y) == {"MatMul": 2, "Transpose": 1}


def test_variables_and_updated_constants_do_not_fold():
    b = Builder()
    variable, running = (
        b.variable("v", Type(FLOAT, (2,)), Data.of(np.ones(2, FLOAT))),
        b.constant([1, 2], FLOAT),
    )
    b(CopyVarUpdate(), running, b.constant([3, 4], FLOAT))
    assert folded(b, b(ops.Neg(), variable), b(ops.Neg(), running)) == {"Neg": 2, "CopyVarUpdate": 1}


def test_a_terabyte_is_refused():
    b = Builder(name="ones")
    with pytest.raises(Error, match=r"'ones' makes a constant of f32\[1000000,1000000\]"):
        folded(b, b(ops.Exp(), b(ops.Broadcast((10**6, 10**6)), 1.0)))

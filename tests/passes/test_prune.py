import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT
from ipusim.ir import Builder, Data, Type, verify
from ipusim.ops.state import CopyVarUpdate
from ipusim.passes.prune import prune


def test_only_what_an_output_or_an_update_needs_is_kept():
    b = Builder()
    x, _ = b.input("x", Type(FLOAT, ())), b.input("unused", Type(FLOAT, ()))
    v = b.variable("v", x.type, Data.of(np.zeros((), FLOAT)))
    b(ops.Exp(), b(ops.Add(), x, 1.0))
    b(CopyVarUpdate(), v, b(ops.Neg(), x, output="new"), output="updated")
    prune(graph := b.finish(b.constant(2, name="returned")))
    verify(graph)
    assert list(graph.values) == ["x", "unused", "v", "new", "updated", "returned"]

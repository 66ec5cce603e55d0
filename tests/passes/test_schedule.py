import numpy as np
import pytest

from ipusim import ops
from ipusim.dtypes import FLOAT
from ipusim.ir import Builder, Type
from ipusim.passes.schedule import schedule


def start():
    b = Builder()
    return b, b.input("x", Type(FLOAT, (8, 1)))


def scheduled(graph):
    schedule(graph)
    assert list(graph) == graph.sorted()
    return [node.name for node in graph]


def test_priority_comes_first():
    b, x = start()
    ys = [b.named(str(priority)).with_settings(priority=priority)(ops.Neg(), x) for priority in (-1, 0, 5)]
    assert scheduled(b.finish(*ys)) == ["5", "0", "-1"]


def test_a_side_calculation_waits_for_its_first_use():
    b, x = start()
    mask = b.named("mask")(ops.Exp(), x)
    y = b.named("second")(ops.ReduceSum((0,)), b.named("first")(ops.Neg(), x))
    assert scheduled(b.finish(b.named("use")(ops.Add(), y, mask))) == ["first", "second", "mask", "use"]


def test_each_large_temporary_is_used_up_before_the_next_is_made():
    b, x = start()
    row = b.input("row", Type(FLOAT, (64,)))
    large = [b.named(f"grow{i}")(ops.Add(), x, row) for i in range(3)]
    seen = [b.named(f"view{i}")(ops.Transpose((1, 0)), each) for i, each in enumerate(large)]
    small = [b.named(f"shrink{i}")(ops.ReduceSum((0,)), each) for i, each in enumerate(seen)]
    assert scheduled(b.finish(*small)) == [
        f"{step}{i}" for i in range(3) for step in ("grow", "view", "shrink")
    ]


def test_the_last_reader_of_a_temporary_jumps_the_queue():
    b, x = start()
    temporary = b.named("make")(ops.Exp(), x)
    ys = [
        b.named(name)(ops.Neg(), each)
        for name, each in [("read", temporary), ("other", x), ("free", temporary)]
    ]
    assert scheduled(b.finish(*ys)) == ["make", "read", "free", "other"]


@pytest.mark.parametrize("seed", range(10))
def test_data_flow_and_constraints_hold_whatever_the_priorities(seed):
    random = np.random.default_rng(seed)
    b, x = start()
    values = [b(ops.Neg(), x)]
    for _ in range(30):
        first, second, earlier = (values[i] for i in random.integers(len(values), size=3))
        values.append(b.with_settings(priority=random.integers(3))(ops.Add(), first, second))
        b.graph.constrain(earlier.producer, values[-1].producer)
    assert len(scheduled(graph := b.finish(values[-1]))) == 31
    assert all(earlier.position < node.position for node in graph for earlier in node.predecessors())

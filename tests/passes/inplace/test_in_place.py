import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipusim
from ipusim import ops
from ipusim.dtypes import FLOAT, HALF, INT32
from ipusim.ir import Builder, Context, Data, Graph, Kind, Tag, Type, verify
from ipusim.ops.call import Call
from ipusim.ops.transfer import IpuCopy
from ipusim.passes.fuse import fuse_elementwise
from ipusim.passes.inplace import order
from ipusim.passes.inplace.in_place import in_place
from tests.support.inplace import SQUARE, in_placed, preferring, printed_types, start
from tests.support.onnx_models import parse

ONES = np.ones((4, 4), np.float32)
SWAP = ops.Transpose((1, 0))


def test_a_chain_shares_one_buffer_and_keeps_its_names():
    b, x, y = start()
    total = b(ops.Add(), b(ops.Relu(), x, output="r"), y, output="total")
    in_placed(b.finish(b(ops.Exp(), b(ops.Reshape((16,)), total, output="flat"), output="e")))
    assert [line.split("  #")[0].strip() for line in str(b.graph).splitlines()[1:-1]] == [
        "%r: f32[4,4] = ReluInplace(%x)",
        "%total: f32[4,4] = AddLhsInplace(%r, %y)",
        "%flat: f32[16] = Reshape(%total, shape=(16))",
        "%e: f32[16] = ExpInplace(%flat)",
    ]


@pytest.mark.parametrize(
    ("priorities", "expected"),
    [
        ({}, "SubLhsInplace"),
        ({"SubRhsInplace": 11}, "SubRhsInplace"),
        ({"SubLhsInplace": 0}, "SubRhsInplace"),
        ({"SubLhsInplace": 0, "SubRhsInplace": -1}, "Sub"),
        ({"SubLhsInplace": -1, "SubRhsInplace": 1e-9}, "SubRhsInplace"),
    ],
)
def test_the_best_positive_priority_wins_and_the_left_a_tie(priorities, expected):
    b, x, y = start()
    assert in_placed(b.finish(preferring(b, **priorities)(ops.Sub(), x, y, output="z")))["z"] == expected


@pytest.mark.parametrize(("priority", "winner", "loser"), [(10, "exp", "neg"), (11, "neg", "exp")])
def test_of_two_readers_the_better_or_else_the_newer_overwrites_and_runs_last(priority, winner, loser):
    b, x, _ = start()
    neg = preferring(b, NegInplace=priority).named("neg")(ops.Neg(), x, output="neg")
    types = in_placed(b.finish(b(ops.MatMul(), neg, b.named("exp")(ops.Exp(), x, output="exp"))))
    assert (types[winner], types[loser]) == (f"{winner.title()}Inplace", loser.title())
    assert f"overwrites=%x after=({loser})" in str(b.graph)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("", "SubLhsInplace"),
        ('<__inplace_op_names = ["SubRhsInplace"], __inplace_op_priorities = [1e8]>', "SubRhsInplace"),
        ('<__exclude_patterns = ["InPlace"]>', "Sub"),
    ],
)
def test_a_files_attributes_steer_it(attributes, expected):
    model = ipusim.compile(parse(f"(float[4] x, float[4] y) => (float[4] z) {{ z = Sub{attributes}(x, y) }}"))
    assert printed_types(model.graph) == {"z": expected}
    inputs = model.sample_inputs()
    assert np.array_equal(model.run(inputs)["z"], inputs["x"] - inputs["y"])


def test_an_excluded_op():
    b, x, _ = start()
    z = b.with_settings(excluded_patterns=frozenset(["InPlace"]))(ops.Neg(), x, output="z")
    assert in_placed(b.finish(z))["z"] == "Neg"


def test_a_preference_keeps_its_op_from_being_fused():
    b, x, y = start()
    b = preferring(b, AddRhsInplace=1e8)
    fuse_elementwise(b.finish(b(ops.Relu(), b(ops.Add(), x, y, output="total"))))
    assert in_placed(b.graph)["total"] == "AddRhsInplace"


def test_an_operand_must_have_the_dtype_and_size_of_the_result_but_not_its_shape():
    b, x, y = start()
    narrow = b(ops.Cast(HALF), x, output="narrow")
    total = b(ops.Add(), y, b.input("one", Type(FLOAT, (1, 1, 1))), output="total")
    column, row = b.input("column", Type(FLOAT, (4, 1))), b.input("row", Type(FLOAT, (4,)))
    types = in_placed(b.finish(narrow, total, b(ops.Mul(), column, row, output="table")))
    assert types == {"narrow": "Cast", "total": "AddLhsInplace", "table": "Mul"}


def test_a_scatter_overwrites_its_table_but_not_its_updates():
    b, x, y = start()
    z = b(ops.ScatterAdd(0), x, b.constant([3, 0, 3, 1], INT32), y, output="z")
    kept = b(ops.ScatterAdd(0), b.constant(ONES), b.constant([0, 1, 2, 2], INT32), z, output="kept")
    types = in_placed(b.finish(kept))
    assert (types["z"], types["kept"]) == ("ScatterAddInplace", "ScatterAdd")


def anchored(b, x):
    b.finish(x)
    return x


def anchored_view(b, x):
    b.finish(b(SWAP, x))
    return x


def updated(b, x):
    return b(ops.CopyVarUpdate(), b.variable("w", SQUARE, Data.of(ONES)), x)


PROTECTED = {
    "variable": lambda b, x: b.variable("w", SQUARE, Data.of(ONES)),
    "updated variable": updated,
    "constant": lambda b, x: b.constant(ONES),
    "anchor": anchored,
    "anchored view": anchored_view,
    "optimiser tensor": lambda b, x: b(ops.Abs(), x, output=Tag(Kind.LOSS_SCALE)),
    "broadcast": lambda b, x: b(ops.Broadcast((4, 4)), b(ops.ReduceSum((0,)), x)),
    "repeated parts": lambda b, x: b(ops.Concat(0), x, x),
    "slice": lambda b, x: b(ops.Slice.along(x.shape, 0, range(2)), x),
    "transpose": lambda b, x: b(SWAP, x),
}


@pytest.mark.parametrize("through_views", [False, True])
@pytest.mark.parametrize("name", PROTECTED)
def test_what_is_never_overwritten(name, through_views):
    b, x, _ = start()
    x = PROTECTED[name](b, x)
    if through_views:
        x = b(ops.Identity(), b(ops.Reshape((x.type.size,)), x))
    types = in_placed(b.finish(b(ops.Exp(), b(ops.Neg(), x, output="first"), output="second")))
    assert (types["first"], types["second"]) == ("Neg", "ExpInplace")


@pytest.mark.parametrize(
    "view",
    [
        lambda b, x: x,
        lambda b, x: b(SWAP, x),
        lambda b, x: b(ops.Slice.along(x.shape, 0, range(1)), x),
        lambda b, x: b(ops.Reshape((2, 4, 4)), b(ops.Concat(0), x, x)),
    ],
)
def test_an_operand_that_another_operand_aliases(view):
    b, x, _ = start()
    assert in_placed(b.finish(b(ops.Add(), x, view(b, x), output="z")))["z"] == "Add"


@pytest.mark.parametrize("first", ["NegInplace", "SubLhsInplace"])
@pytest.mark.parametrize("view", [ops.Identity(), SWAP])
def test_a_reader_that_needs_the_result_would_make_a_cycle(first, view):
    b, x, _ = start()
    b = preferring(b, **{first: 20})
    types = in_placed(b.finish(b(ops.Sub(), b(ops.Neg(), x, output="n"), b(view, x), output="z")))
    assert (types["n"], types["z"]) == ("Neg", "SubLhsInplace")


def test_a_cycle_through_an_earlier_decision():
    b, x, y = start()
    first = preferring(b, AddRhsInplace=0)(ops.Add(), x, y, output="first")
    second = preferring(b, SubLhsInplace=0)(ops.Sub(), x, y, output="second")
    assert in_placed(b.finish(first, second)) == {"first": "Add", "second": "SubRhsInplace"}


def test_a_cycle_through_a_constraint():
    b, x, _ = start()
    neg, square = b(ops.Neg(), x, output="neg"), b(ops.MatMul(), x, x)
    b.graph.constrain(neg.producer, square.producer)
    assert in_placed(b.finish(neg, square))["neg"] == "Neg"


def test_a_temporary_that_an_update_writes_has_no_other_writer():
    b, x, _ = start()
    neg, total = b(ops.Neg(), x, output="neg"), b(ops.ReplicatedAllReduceInplace(1), x)
    b.graph.constrain(neg.producer, total.producer)
    assert in_placed(b.finish(neg, total))["neg"] == "Neg"


def test_what_the_host_wrote_once_outlives_each_run():
    b, x, _ = start()
    once = b.with_settings(context=Context.OPTIMIZER_FROM_HOST)(ops.Neg(), b.constant(ONES))
    assert in_placed(b.finish(b(ops.Sub(), once, x, output="z")))["z"] == "SubRhsInplace"


@pytest.mark.parametrize("elsewhere", [{"context": Context.ACCUMULATE_OUTER}, {"stage": 2}])
def test_a_tensor_that_another_context_or_stage_reads_is_kept_in_both(elsewhere):
    b, x, _ = start()
    made = b(ops.MatMul(), x, x)
    here, there = (
        b(ops.Neg(), made, output="here"),
        b.with_settings(**elsewhere)(ops.Exp(), made, output="there"),
    )
    types = in_placed(b.finish(here, there))
    assert (types["here"], types["there"]) == ("Neg", "Exp")


@pytest.mark.parametrize(("backward", "expected"), [(False, "NegInplace"), (True, "Neg")])
def test_the_backward_pass_is_not_brought_forward_to_free_a_checkpoint(backward, expected):
    b, x, _ = start()
    neg = b(ops.Neg(), x, output="neg")
    again = b.with_settings(backward=backward)(ops.MatMul(), x, x)
    assert in_placed(b.finish(neg, again))["neg"] == expected


@pytest.mark.parametrize(("stage", "expected"), [(None, "NegInplace"), (0, "Neg")])
def test_a_pipeline_copies_last_so_its_source_is_kept(stage, expected):
    b, x, _ = start()
    b = b.with_settings(ipu=0, stage=stage)
    copy = b(IpuCopy((0,), 1), x)
    assert in_placed(b.finish(copy, b(ops.Neg(), x, output="neg")), ipus=2)["neg"] == expected


@pytest.mark.parametrize(("returned", "expected"), [(False, "NegInplace"), (True, "Neg")])
def test_the_producer_of_a_subgraphs_output_is_not_constrained(returned, expected):
    inner = Builder(Graph("inner"))
    x = inner.input("x", SQUARE)
    square, neg = inner(ops.MatMul(), x, x), inner(ops.Neg(), x, output="neg")
    inner.finish(square if returned else inner(ops.Softmax(1), square), neg)
    b, x, _ = start()
    assert in_placed(b.finish(*b.node(Call(inner.graph), x).outputs))["neg"] == expected


def test_the_work_for_each_op_is_bounded(monkeypatch):
    """Every forward op has a reader at the far end, as in training."""
    steps = []
    monkeypatch.setattr(
        order, "_successors", lambda node, real=order._successors: steps.append(1) or real(node)
    )
    b, x, _ = start()
    forward = [x := b(ops.Neg(), x) for _ in range(1000)]
    for each in reversed(forward[:-1]):
        x = b(ops.Add(), x, each)
    in_place(b.finish(x))
    verify(b.graph)
    types = list(printed_types(b.graph).values())
    assert (types.count("Neg"), types.count("AddLhsInplace")) == (999, 999)
    assert 0 < len(steps) <= len(forward) * (order.MOST_VISITS + 1)


STEPS = {
    "neg": lambda b, x, y: b(ops.Neg(), x),
    "tanh": lambda b, x, y: b(ops.Tanh(), x),
    "add": lambda b, x, y: b(ops.Add(), x, y),
    "sub": lambda b, x, y: b(ops.Sub(), x, y),
    "matmul": lambda b, x, y: b(ops.Tanh(), b(ops.MatMul(), x, y)),
    "reshape": lambda b, x, y: b(ops.Reshape((4, 4)), b(ops.Reshape((16,)), x)),
    "transpose": lambda b, x, y: b(SWAP, x),
    "row": lambda b, x, y: b(ops.Broadcast((4, 4)), b(ops.Slice.along(x.shape, 0, range(1)), x)),
    "halves": lambda b, x, y: b(ops.Slice.along((8, 4), 0, range(2, 6)), b(ops.Concat(0), x, y)),
}
VARIANTS = ["NegInplace", "TanhInplace", "AddLhsInplace", "AddRhsInplace", "SubLhsInplace", "SubRhsInplace"]
BACK = st.integers(1, 5)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), BACK, BACK, st.sampled_from(VARIANTS), st.integers(0, 30)),
        min_size=5,
        max_size=16,
    )
)
def test_any_graph_keeps_its_values(steps):
    b, x, y = start()
    values = [b.constant(ONES), b.variable("w", SQUARE, Data.of(ONES)), x, y, b(ops.Mul(), x, y)]
    for step, first, second, variant, priority in steps:
        values.append(STEPS[step](preferring(b, **{variant: priority}), values[-first], values[-second]))
    in_placed(b.finish(*(each for each in values[4:] if not each.consumers)))

"""Every branch of InterIpuCopy: what it prints, and what the program then computes."""

import numpy as np
import pytest

from ipusim import Error, ops
from ipusim.ir import Context, Kind, Tag
from ipusim.ops.state import Accumulation
from ipusim.optim import SGD, Tunable
from ipusim.passes.multi.inter_ipu_copy import inter_ipu_copy
from ipusim.passes.training.ordering import order_updates
from tests.support.networks import Net, Placed, assert_same_run, chain, lines, tied, trainer

X = [3.0, 5.0]
OUTER, FROM_HOST = Context.ACCUMULATE_OUTER, Context.OPTIMIZER_FROM_HOST
ADD_TO = ops.Accumulate(Accumulation.ADD)


def copy_line(name, source, destination, notes=""):
    call = f"IpuCopy(%{name}, sources=({source}), destination={destination})"
    return f"%{name}_c{destination}: f32[2] = {call}" + (f"  # {notes}" if notes else "")


def test_a_graph_without_placement_is_unchanged():
    p = Placed()
    y = p.b(ops.Neg(), p.input("x"))
    assert not inter_ipu_copy(p.graph)
    assert (p.copies(), p.run(y, x=X)) == ([], [[-3, -5]])


def test_a_graph_on_one_ipu_counts_as_changed():
    p = Placed()
    y = p.on(2)(ops.Neg(), p.input("x"))
    assert inter_ipu_copy(p.graph)
    assert (p.copies(), p.run(y, x=X)) == ([], [[-3, -5]])


@pytest.mark.parametrize("ipus", [(None, 1), (0, None)])
def test_all_nodes_are_placed_or_none(ipus):
    p = Placed()
    p.on(ipus[1])(ops.Abs(), p.on(ipus[0])(ops.Neg(), p.input("x")))
    with pytest.raises(Error, match=r"all nodes need an IPU, or none, but '(Neg|Abs)'"):
        inter_ipu_copy(p.graph)


def test_an_output_is_copied_once_to_each_destination_and_directly():
    p = Placed()
    h = p.on(0)(ops.Neg(), p.input("x"), output="h")
    square, size = p.on(1)(ops.Mul(), h, h), p.on(1)(ops.Abs(), h)
    far, near = p.on(3)(ops.Abs(), h), p.on(0)(ops.Abs(), h)
    inter_ipu_copy(p.graph)
    assert p.copies() == [copy_line("h", 0, 1), copy_line("h", 0, 3)]
    assert "Mul(%h_c1, %h_c1)" in str(p.graph)
    assert near.producer.inputs == [h]
    assert p.run(square, size, far, near, x=X) == [[9, 25], X, X, X]
    assert "# h is made on IPU 0, and Mul reads it on IPU 1" in str(p.g.program)


def test_a_second_run_adds_nothing():
    p = Placed()
    x = p.input("x")
    y = p.on(1)(ops.Add(), p.on(0)(ops.Neg(), x), x)
    inter_ipu_copy(p.graph)
    once = str(p.graph)
    inter_ipu_copy(p.graph)
    assert (str(p.graph), p.run(y, x=X)) == (once, [[0, 0]])


def test_anchors_and_constraints_stay_on_the_originals():
    p = Placed()
    h = p.on(0)(ops.Neg(), p.input("x"), output="h")
    other = p.on(0)(ops.Abs(), h)
    y = p.on(1)(ops.Neg(), h)
    p.graph.constrain(other.producer, y.producer)
    p.b.finish(h)
    inter_ipu_copy(p.graph)
    assert p.graph.outputs["h"] is h
    assert list(y.producer.after) == [other.producer]
    assert p.copies() == [copy_line("h", 0, 1)]
    assert p.run(h, y, x=X) == [[-3, -5], X]


def test_a_tensor_may_be_named_like_a_copy():
    net = Net()
    h = net("Neg", "h", net.input())
    model = net.model(net.layer("l", net("Abs", "h_c1", h)))
    assert_same_run(trainer(model, split=["h_c1"]), trainer(model))


def source_of(kind, p):
    return {
        "stream": lambda: p.input("t"),
        "constant": lambda: p.b.constant([1, 2], np.float32, "t"),
        "variable": lambda: p.variable("t"),
    }[kind]()


@pytest.mark.parametrize("kind", ["stream", "constant", "variable"])
@pytest.mark.parametrize(
    ("readers", "backward", "source", "stage"),
    [
        pytest.param([(2, None), (1, None)], False, 1, None, id="no pipeline: lowest IPU"),
        pytest.param([(2, None), (1, None)], True, 1, None, id="no pipeline, after the loss: lowest IPU"),
        pytest.param([(1, 3), (2, 1)], False, 2, 1, id="lowest stage"),
        pytest.param([(1, 3), (2, 1)], True, 2, 1, id="after the loss: lowest stage"),
        pytest.param([(2, 1), (1, 1)], False, 1, 1, id="tie: lowest IPU"),
        pytest.param([(1, 1), (2, 1)], True, 2, 1, id="tie after the loss: highest IPU"),
        pytest.param([(1, None), (2, 5)], False, 2, 5, id="no stage comes last"),
    ],
)
def test_the_source_of_a_shared_tensor(kind, readers, backward, source, stage):
    p = Placed()
    t = source_of(kind, p)
    ys = [p.on(ipu, stage=stage, backward=backward)(ops.Neg(), t) for ipu, stage in readers]
    inter_ipu_copy(p.graph)
    assert p.copies() == [copy_line("t", source, 3 - source, f"stage={stage}" if stage else "")]
    assert p.run(*ys, **{"t": [1, 2]} if kind == "stream" else {}) == [[-1, -2]] * 2


def test_one_reader_before_the_loss_settles_a_tie():
    p = Placed()
    t = p.input("t")
    ys = [p.on(ipu, stage=1, backward=ipu == 1)(ops.Neg(), t) for ipu in (1, 2)]
    inter_ipu_copy(p.graph)
    assert (p.copies(), p.run(*ys, t=X)) == ([copy_line("t", 1, 2, "stage=1")], [[-3, -5]] * 2)


@pytest.mark.parametrize("writer", [0, 1])
def test_a_weight_lives_with_its_writer_and_is_copied_before_each_update(writer):
    p = Placed()
    w, x = p.variable("w"), p.input("x")
    read = p.on(1 - writer)(ops.Neg(), w)
    updated = p.on(writer, priority=1.0)(ADD_TO, w, x)
    inter_ipu_copy(p.graph)
    order_updates(p.graph)
    assert p.copies() == [copy_line("w", writer, 1 - writer)]
    assert "after=(IpuCopy)" in lines(p.graph, "Accumulate")[0]
    assert p.run(read, updated, accumulation=2, x=[X, X]) == [[[-1, -2], [-4, -7]], [[4, 7], [7, 12]]]


def test_a_weight_with_writers_on_two_ipus_is_refused():
    p = Placed()
    w, x = p.variable("w"), p.input("x")
    for ipu in (0, 1):
        p.on(ipu)(ADD_TO, w, x)
    with pytest.raises(Error, match=r"'w' is updated on the IPUs \[0, 1\]"):
        inter_ipu_copy(p.graph)


def test_an_update_of_a_copied_view_is_refused():
    p = Placed()
    p.on(1)(ADD_TO, p.on(0)(ops.Identity(), p.variable("w")), p.input("x"))
    with pytest.raises(Error, match="on IPU 1 would update a mere copy of 'Identity:0', which is on IPU 0"):
        inter_ipu_copy(p.graph)


RATE = Tag(Kind.HYPERPARAMETER, prefix="learningRate___default___FLOAT")
SCALE = Tag(Kind.LOSS_SCALE, suffix="FLOAT")


@pytest.mark.parametrize(
    ("name", "producer", "automatic", "readers", "expected"),
    [
        (RATE, None, False, [Context.NORMAL], FROM_HOST),
        (RATE, None, False, [OUTER], FROM_HOST),
        (RATE, FROM_HOST, False, [OUTER], FROM_HOST),
        (RATE, Context.NORMAL, False, [Context.NORMAL], Context.NORMAL),
        (RATE, Context.NORMAL, False, [OUTER], OUTER),
        (RATE, OUTER, False, [OUTER], OUTER),
        (SCALE, None, False, [Context.NORMAL], FROM_HOST),
        (SCALE, None, True, [Context.NORMAL], Context.NORMAL),
        (SCALE, None, True, [OUTER], OUTER),
        ("t", None, False, [OUTER, OUTER], OUTER),
        ("t", Context.NORMAL, False, [OUTER], OUTER),
        ("t", None, False, [OUTER, Context.NORMAL], Context.NORMAL),
        (RATE.name, None, False, [Context.NORMAL], Context.NORMAL),
    ],
)
def test_the_context_of_a_copy(name, producer, automatic, readers, expected):
    p = Placed()
    t = p.on(0, context=producer)(ops.Abs(), p.variable("v"), output=name) if producer else p.variable(name)
    ys = [p.on(0, context=OUTER)(ops.Neg(), t), *(p.on(1, context=each)(ops.Neg(), t) for each in readers)]
    if automatic:  # the device changes it, here by nothing
        p.on(0, context=OUTER)(ADD_TO, t, p.b.constant([0, 0], t.dtype))
    inter_ipu_copy(p.graph)
    name = t.name
    notes = "" if expected is Context.NORMAL else f"context={expected.value}"
    assert p.copies() == [copy_line(name, 0, 1, notes)]
    assert p.run(*ys) == [[-1, -2]] * len(ys)
    assert (f"-> {name}_c1" in str(p.g.programs["optimizer from host"])) == (expected is FROM_HOST)


def spanning_callee():
    """Of a and b: -a on IPU 1, and a * b on IPU 2."""
    inner = Placed("f")
    a, b = inner.input("a"), inner.input("b")
    inner.b.finish(inner.on(1)(ops.Neg(), a, output="minus"), inner.on(2)(ops.Mul(), a, b, output="product"))
    return inner


def test_a_subgraph_input_is_copied_from_the_ipu_of_its_argument():
    p, inner = Placed(), spanning_callee()
    x, y = p.on(1)(ops.Abs(), p.input("x"), output="h"), p.input("y")
    call = p.on(1).node(ops.Call(inner.graph), x, y)
    inter_ipu_copy(p.graph)
    assert p.copies() == inner.copies() == [copy_line("a", 1, 2)]
    assert p.run(*call.outputs, x=X, y=[2, 4]) == [[-3, -5], [6, 20]]


def test_a_call_is_routed_by_each_index_and_its_outputs_from_where_they_are_made():
    p, inner = Placed(), spanning_callee()
    h = p.on(0)(ops.Abs(), p.input("x"), output="h")
    call = p.on(0).node(ops.Call(inner.graph), h, h, outputs=["first", "second"])
    total = p.on(2)(ops.Add(), *call.outputs)
    inter_ipu_copy(p.graph)
    assert "Call(%h_c1, %h_c2, callee=f)" in str(p.graph)
    assert p.copies() == [
        copy_line(*each) for each in [("h", 0, 1), ("h", 0, 2), ("first", 1, 2), ("a", 1, 2)]
    ]
    assert p.run(total, x=X) == [[6, 20]]


def test_a_stream_that_one_call_wants_on_two_ipus_is_copied():
    p, inner = Placed(), spanning_callee()
    x = p.input("x")
    call = p.on(0).node(ops.Call(inner.graph), x, x)
    inter_ipu_copy(p.graph)
    assert p.copies()[0] == copy_line("x", 1, 2)
    assert p.run(*call.outputs, x=X) == [[-3, -5], [9, 25]]


def test_a_tied_weight_is_updated_on_the_lowest_ipu_from_every_part_of_its_gradient():
    spread = trainer(tied(), split=["l1", "l2"], stage_ipus=[1, 2, 0], accumulation=2)
    assert "%w_c1: f32[4,4] = IpuCopy(%w, sources=(0), destination=1)" in lines(spread, "IpuCopy")
    [update] = [line for line in lines(spread, "SGD0VarUpdate") if "(%w," in line]
    assert " ipu=0 " in update
    assert_same_run(spread, trainer(tied(), accumulation=2))


@pytest.mark.parametrize("pipeline", [False, True])
def test_new_hyperparameters_reach_every_ipu(pipeline):
    options = {"optimizer": SGD(Tunable(0.1)), "loss_scaling": Tunable(2), "accumulation": 5}
    spread, plain = (
        trainer(chain(), split=["l1", "l2"], pipeline=pipeline, **options),
        trainer(chain(), **options),
    )
    assert [line for line in lines(spread, "IpuCopy") if "OptimizerFromHost" in line and "Rate0" in line]
    for rate in (0.1, 0.7):
        for each in (spread, plain):
            each.set_hyperparameters(lr=rate, loss_scaling=rate * 10)
        assert_same_run(spread, plain)


@pytest.mark.parametrize("pipeline", [False, True])
def test_an_automatic_loss_scale_reaches_every_ipu_within_a_run(pipeline):
    options = {"loss_scaling": "auto", "accumulation": 3, "iterations": 3, "anchors": "Gradient___loss"}
    spread, plain = (
        trainer(chain(2), split=["l1"], pipeline=pipeline, **options),
        trainer(chain(2), **options),
    )
    scales = [line for line in lines(spread, "IpuCopy") if line.startswith("%lossScaling_FLOAT_c")]
    assert scales and not any("OptimizerFromHost" in line for line in scales)
    for each in (spread, plain):
        assert each.run(each.sample_inputs())["Gradient___loss"].tolist() == [[1] * 3, [2] * 3, [4] * 3]
    assert_same_run(spread, plain)

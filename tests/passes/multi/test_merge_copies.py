"""Every branch of MergeCopies."""

import ipusim
from ipusim import ops
from ipusim.ir import Context, Kind, Tag
from ipusim.ops.state import Accumulation
from ipusim.passes.multi.inter_ipu_copy import inter_ipu_copy
from ipusim.passes.multi.merge_copies import merge_copies
from ipusim.passes.training.ordering import order_updates
from tests.support.networks import TINY, Net, Placed, assert_same_run, lines

X = [3.0, 5.0]


def merged(p):
    inter_ipu_copy(p.graph)
    order_updates(p.graph)
    merge_copies(p.graph)
    return p.copies()


def three_sources(p):
    """x, 2x and 3x, each on an IPU of its own."""
    return [p.on(ipu)(ops.Mul(), p.input(f"x{ipu}"), ipu + 1, output="abc"[ipu]) for ipu in range(3)]


INPUTS = {f"x{ipu}": X for ipu in range(3)}


def test_copies_from_several_sources_become_one_and_keep_their_names():
    p = Placed()
    y = p.on(3)(ops.Concat(0), *three_sources(p))
    assert merged(p) == [
        "%a_c3: f32[2], %b_c3: f32[2], %c_c3: f32[2] = IpuCopy(%a, %b, %c, sources=(0,1,2), destination=3)"
    ]
    assert p.run(y, **INPUTS) == [[3, 5, 6, 10, 9, 15]]
    [step] = [line for line in str(p.g.program).splitlines() if line.strip().startswith("copy")]
    assert step.count("reads it on IPU 3") == 3


def test_one_copied_input_stays_even_if_it_is_read_twice():
    p = Placed()
    a = p.on(0)(ops.Neg(), p.input("x"), output="a")
    y = p.on(1)(ops.Mul(), a, a)
    assert merged(p) == ["%a_c1: f32[2] = IpuCopy(%a, sources=(0), destination=1)"]
    assert p.run(y, x=X) == [[9, 25]]


def test_a_copy_that_an_earlier_node_reads_is_left_out():
    p = Placed()
    a, b, c = three_sources(p)
    early, y = p.on(3)(ops.Neg(), a), p.on(3)(ops.Concat(0), a, b, c)
    assert [line.split(" = ")[1] for line in merged(p)] == [
        "IpuCopy(%a, sources=(0), destination=3)",
        "IpuCopy(%b, %c, sources=(1,2), destination=3)",
    ]
    assert p.run(early, y, **INPUTS) == [[-3, -5], [3, 5, 6, 10, 9, 15]]


def test_a_merged_copy_is_not_merged_again():
    p = Placed()
    a, b, c = three_sources(p)
    first, second = p.on(3)(ops.Add(), a, b), p.on(3)(ops.Add(), b, c)
    once = merged(p)
    merge_copies(p.graph)
    assert p.copies() == once
    assert sorted(line.count("sources=(0,1)") for line in once) == [0, 1]
    assert p.run(first, second, **INPUTS) == [[9, 15], [15, 25]]


def test_copies_in_different_contexts_stay_apart():
    p = Placed()
    rate = p.variable(Tag(Kind.HYPERPARAMETER, prefix="rate"))
    a = p.on(0)(ops.Mul(), p.input("x"), rate, output="a")
    y = p.on(1)(ops.Mul(), a, rate)
    assert sorted("OptimizerFromHost" in line for line in merged(p)) == [False, True]
    assert p.run(y, x=X) == [[3, 20]]


def test_a_merged_copy_keeps_its_context():
    p = Placed()
    a, b, _ = three_sources(p)
    y = p.on(2, context=Context.ACCUMULATE_OUTER)(ops.Add(), a, b)
    [line] = merged(p)
    assert line.endswith("IpuCopy(%a, %b, sources=(0,1), destination=2)  # context=AccumulateOuterFragment")
    assert p.run(y, **INPUTS) == [[9, 15]]


def test_copies_to_different_ipus_of_a_call_stay_apart():
    inner, p = Placed("f"), Placed()
    inner.b.finish(*(inner.on(ipu)(ops.Neg(), inner.input(f"p{ipu}")) for ipu in (2, 3)))
    call = p.on(0).node(ops.Call(inner.graph), *three_sources(p)[:2])
    assert [line.split(":")[0] for line in merged(p)] == ["%a_c2", "%b_c3"]
    assert p.run(*call.outputs, **INPUTS) == [[-3, -5], [-6, -10]]


def test_the_copy_of_a_weight_does_not_wait_until_after_its_update():
    p = Placed()
    w = p.variable("w")
    updated = p.on(0)(ops.Accumulate(Accumulation.ADD), w, p.input("x"), output="new")
    y = p.on(1)(ops.Sub(), p.on(1)(ops.Neg(), p.input("z")), p.on(1)(ops.Neg(), w))
    inter_ipu_copy(p.graph)
    order_updates(p.graph)
    late = p.on(1)(ops.Sub(), updated, p.graph.value("w_c1"))
    assert len(merged(p)) == 2
    assert p.run(y, late, x=X, z=X) == [[-2, -3], X]


def test_it_saves_an_exchange_but_leaves_pipelines_alone():
    net = Net()
    x = net.input()
    model = net.model(net("MatMul", "y", net("Transpose", "a", net("Exp", "e", x)), net("Tanh", "b", x)))
    options = {"target": TINY, "split": ["y"], "iterations": 2}
    one, two = (
        ipusim.compile(model, **options),
        ipusim.compile(model, disable_passes="MergeCopies", **options),
    )
    pipelined = ipusim.compile(model, pipeline=True, **options)
    assert [len(lines(each, "IpuCopy")) for each in (one, two, pipelined)] == [1, 2, 2]
    assert one.profile().cycles.total < two.profile().cycles.total
    assert_same_run(one, two)

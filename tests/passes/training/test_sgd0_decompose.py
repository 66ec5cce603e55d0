"""A lone SGD0Combo whose gradient is an input, so that each printed line and each value can be stated."""

import math

import numpy as np
import pytest

from ipusim import ops
from ipusim.dtypes import DOUBLE, FLOAT, HALF
from ipusim.errors import Error
from ipusim.ir import Builder, Context, Data, Kind, Tag, Type, verify
from ipusim.ops.combos import ComboKind, OptimizerReduction, Recipe, ScalarSlot, Slot, Stage
from ipusim.passes.training.decompose import decompose
from ipusim.passes.training.ordering import order_updates
from tests.support.training import Machine, nodes_of, printed_nodes

NONE, GRADIENT, ACCUMULATOR, VELOCITY = OptimizerReduction
OUTER = "context=AccumulateOuterFragment"
W = np.array([8.0, 16.0])
G = np.arange(1.0, 9.0).reshape(2, 2, 2)  # [micro-batch, replica, element]


def add_combo(b, name="w", dtype=FLOAT, slr0=0.25, wdsf0=0.5, **fields):
    type = Type(dtype, (2,))
    weight = b.variable(name, type, Data.of(W.astype(dtype)))
    gradient = b.graph.values.get("g") or b.input("g", type)
    op, tensors = ops.SGD0VarUpdate.taking(slr0=slr0, wdsf0=wdsf0)
    w, g, updated = (Slot(dtype, False) for _ in range(3))
    scalars = tuple(ScalarSlot(FLOAT, True, x.name, 0.0, 0) for x in tensors)
    stage = Stage(op, (w, g, *scalars), updated, "var_update")
    combo = ops.Combo(Recipe(ComboKind.SGD0, w, g, updated, scalars, (), (stage,)), **fields)
    return b.named(name.upper()).node(combo, weight, gradient, *tensors, outputs=[Tag(Kind.UPDATED, weight)])


def sgd0_decompose(graph):
    decompose(graph, ComboKind.SGD0)


def decomposed(b=None, saved=None, **fields):
    b = b or Builder()
    add_combo(b, **fields)
    b.graph.saved |= saved or {}
    sgd0_decompose(b.graph)
    verify(b.graph)
    return b.graph


def two_updates(graph, gradients):
    """The weight after each. The second shows that the first left nothing behind."""
    order_updates(graph)
    machine = Machine(graph, replicas=gradients.shape[1])
    weights = []
    for _ in range(2):
        machine.step(*([{"g": g} for g in micro_batch] for micro_batch in gradients))
        weights.append(machine.read("w", replica=-1).tolist())
    return weights


def expected(gradient):
    first = 0.5 * W - 0.25 * gradient
    return [first.tolist(), (0.5 * first - 0.25 * gradient).tolist()]


def update(gradient, notes=""):
    line = f"%UpdatedVar___w: f32[2] = SGD0VarUpdate(%w, %{gradient}, slr0=0.25, wdsf0=0.5)  # W_var_update"
    return f"{line} {notes}".strip()


ZERO = (
    "%UpdatedVar___Accum___w: f32[2] = AccumulatorZero(%Accum___w)"
    f"  # W_accumupdate {OUTER} after=(W_var_update)"
)
FINAL = "FinalReducedGradient___w"


def test_alone():
    graph = decomposed()
    assert printed_nodes(graph) == [update("g")]
    assert list(graph.values) == ["w", "g", "UpdatedVar___w"]
    assert two_updates(graph, G[:1, :1]) == expected(G[0, 0])


@pytest.mark.parametrize("mean", [False, True])
def test_replicas(mean):
    graph = decomposed(reduction=GRADIENT, replicas=2, running_mean=mean)
    assert printed_nodes(graph) == [
        f"%{FINAL}: f32[2] = ReplicatedAllReduce(%g, replicas=2{', mean=True' * mean})  # W_reduce",
        update(FINAL),
    ]
    assert two_updates(graph, G[:1]) == expected(G[0].mean(0) if mean else G[0].sum(0))


def test_accumulation():
    graph = decomposed(accumulate=True)
    assert printed_nodes(graph) == [
        f"%{FINAL}: f32[2] = Accumulate(%Accum___w, %g, kind=Add)  # W_accumulate",
        update(FINAL, OUTER),
        ZERO,
    ]
    assert "%Accum___w: f32[2] = variable" in str(graph)
    assert two_updates(graph, G[:, :1]) == expected(G[:, 0].sum(0))


def test_accumulation_of_reduced_gradients():
    graph = decomposed(accumulate=True, reduction=GRADIENT, replicas=2)
    assert printed_nodes(graph) == [
        "%g__t0: f32[2] = ReplicatedAllReduce(%g, replicas=2)  # W_reduce",
        f"%{FINAL}: f32[2] = Accumulate(%Accum___w, %g__t0, kind=Add)  # W_accumulate",
        update(FINAL, OUTER),
        ZERO,
    ]
    assert two_updates(graph, G) == expected(G.sum((0, 1)))


def test_reduction_of_the_accumulator():
    graph = decomposed(accumulate=True, reduction=ACCUMULATOR, replicas=2)
    assert printed_nodes(graph) == [
        "%Accum___w__t0: f32[2] = Accumulate(%Accum___w, %g, kind=Add)  # W_accumulate",
        f"%{FINAL}: f32[2] = ReplicatedAllReduceInplace(%Accum___w__t0, replicas=2)  # W_reduce {OUTER}",
        update(FINAL, OUTER),
        ZERO,
    ]
    assert two_updates(graph, G) == expected(G.sum((0, 1)))


def test_running_mean():
    graph = decomposed(accumulate=True, reduction=ACCUMULATOR, replicas=2, running_mean=True)
    assert sorted(printed_nodes(graph)) == sorted([
        "%Accum___w__t1: f32[2] = Accumulate(%Accum___w, %g, %Counter___, kind=Mean)  # W_accumulate",
        "%Counter_____t0: f32[] = Accumulate(%Counter___, 1, kind=Add)"
        "  # W_counterIncrement after=(W_accumulate)",
        f"%{FINAL}: f32[2] = ReplicatedAllReduceInplace(%Accum___w__t1, replicas=2, mean=True)"
        f"  # W_reduce {OUTER}",
        update(FINAL, OUTER),
        f"%UpdatedVar___Counter___: f32[] = AccumulatorZero(%Counter___)  # W_counterReset {OUTER}",
    ])  # fmt: skip
    assert two_updates(graph, G) == expected(G.mean((0, 1)))


@pytest.mark.parametrize(("reduction", "replicas"), [(NONE, 1), (GRADIENT, 2)])
def test_a_running_mean_is_final_unless_its_accumulator_is_reduced(reduction, replicas):
    graph = decomposed(accumulate=True, reduction=reduction, replicas=replicas, running_mean=True)
    term = "g__t0" if replicas > 1 else "g"
    lines = [line for line in printed_nodes(graph) if "W_counter" not in line]
    assert lines == [
        *["%g__t0: f32[2] = ReplicatedAllReduce(%g, replicas=2, mean=True)  # W_reduce"] * (replicas > 1),
        f"%{FINAL}: f32[2] = Accumulate(%Accum___w, %{term}, %Counter___, kind=Mean)  # W_accumulate",
        update(FINAL, OUTER),
    ]
    assert two_updates(graph, G[:, :replicas]) == expected(G[:, :replicas].mean((0, 1)))


@pytest.mark.parametrize("running_mean", [False, True])
def test_only_a_running_mean_keeps_a_nan(running_mean):
    graph = decomposed(accumulate=True, running_mean=running_mean)
    machine = Machine(graph)
    machine.step({"g": [np.nan, 1]})
    machine.step({"g": [1, 1]})
    assert np.isnan(machine.read("Accum___w")).tolist() == [running_mean, False]


def test_one_counter_for_each_ipu_and_stage():
    b = Builder()
    for name, ipu, stage in (("w", 0, 0), ("v", 0, 0), ("u", 0, 2), ("t", 1, None)):
        add_combo(b.with_settings(ipu=ipu, stage=stage), name, accumulate=True, running_mean=True)
    sgd0_decompose(b.graph)
    increments = [node for node in b.graph if node.name.endswith("_counterIncrement")]
    assert {node.inputs[0].name: [earlier.name for earlier in node.after] for node in increments} == {
        "Counter____VGraph0_PStage0": ["W_accumulate", "V_accumulate"],
        "Counter____VGraph0_PStage2": ["U_accumulate"],
        "Counter____VGraph1": ["T_accumulate"],
    }
    assert two_updates(b.graph, G[:, :1]) == expected(G[:, 0].mean(0))


@pytest.mark.parametrize("tensors", [["slr0"], ["wdsf0"], ["slr0", "wdsf0"]])
def test_non_const_scalars_follow_the_gradient(tensors):
    b = Builder()
    numbers = {"slr0": 0.25, "wdsf0": 0.5}
    scalars = {
        name: b.variable(name, Type(FLOAT, ()), Data.of(np.float32(numbers[name]))) for name in tensors
    }
    graph = decomposed(b, **scalars)
    operands = ", ".join(f"%{name}" for name in tensors)
    fields = ", ".join(f"{name}={'tensor' if name in tensors else x}" for name, x in numbers.items())
    assert printed_nodes(graph) == [
        f"%UpdatedVar___w: f32[2] = SGD0VarUpdate(%w, %g, {operands}, {fields})  # W_var_update"
    ]
    assert two_updates(graph, G[:1, :1]) == expected(G[0, 0])


@pytest.mark.parametrize(("accum_type", "printed", "total"), [(None, "f16", 2048), (FLOAT, "f32", 2050)])
def test_the_accumulator_type(accum_type, printed, total):
    graph = decomposed(dtype=HALF, accumulate=True, accum_type=accum_type, slr0=1.0, wdsf0=0.0)
    assert f"%Accum___w: {printed}[2] = variable" in str(graph)
    assert two_updates(graph, np.array([2048, 1, 1]).repeat(2).reshape(3, 1, 2))[0] == [-total] * 2


def test_the_accumulator_starts_from_an_initialiser_of_its_name():
    saved = {"Accum___w": Builder().constant([4, 4], FLOAT)}
    assert two_updates(decomposed(saved=saved, accumulate=True), G[:1, :1])[0] == expected(G[0, 0] + 4)[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reduction": VELOCITY, "accumulate": True}, "AcclReduce needs a velocity"),
        ({"reduction": ACCUMULATOR}, "AccumReduce needs an accumulator"),
        ({"accumulate": True, "accum_type": DOUBLE}, "float16 or float32"),
        ({"accumulate": True, "saved": {"Accum___w": Builder().constant([1.0])}}, "does not suit"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(Error, match=message):
        decomposed(**fields)


@pytest.mark.parametrize(
    ("fields", "heir"),
    [
        ({}, "W_var_update"),
        ({"accumulate": True}, "W_accumulate"),
        ({"accumulate": True, "reduction": ACCUMULATOR}, "W_accumulate"),
        ({"accumulate": True, "reduction": GRADIENT}, "W_reduce"),
        ({"reduction": GRADIENT}, "W_reduce"),
    ],
)
def test_constraints_move_to_the_first_op_and_readers_still_come_first(fields, heir):
    b = Builder()
    combo = add_combo(b, **fields)
    reader = b.named("reader").node(ops.Neg(), b(ops.Reshape((1, 2)), combo.inputs[0]))
    later = b.named("later").node(ops.Neg(), combo.inputs[1])
    graph = b.finish(reader.output)
    graph.constrain(reader, combo)
    graph.constrain(combo, later)
    sgd0_decompose(graph)
    assert [node.name for node in (*reader.before, *later.after)] == [heir, heir]
    order_updates(graph)
    assert reader in nodes_of(graph, ops.SGD0VarUpdate)[0].after
    assert Machine(graph).step({"g": [1, 1]})["reader:0"].tolist() == [[-8, -16]]


@pytest.mark.parametrize(
    ("priority", "early", "accumulate"),
    [(-math.inf, True, math.inf), (-math.inf, False, -math.inf), (3.0, True, 3.0)],
)
def test_inheritance_and_priorities(priority, early, accumulate):
    b = Builder(sources=("layer",)).with_settings(ipu=3, stage=5, priority=priority, backward=True)
    graph = decomposed(b, accumulate=True, accumulate_early=early, reduction=GRADIENT, replicas=2)
    assert {
        (n.settings.ipu, n.settings.stage, n.settings.backward, n.origin.sources, n.origin.added_by)
        for n in graph
    } == {(3, 5, True, ("layer",), "SGD0Decompose")}
    assert {node.name: (node.settings.context, node.settings.priority) for node in graph} == {
        "W_reduce": (Context.NORMAL, priority),
        "W_accumulate": (Context.NORMAL, accumulate),
        "W_var_update": (Context.ACCUMULATE_OUTER, 0),
        "W_accumupdate": (Context.ACCUMULATE_OUTER, 0),
    }
    assert all("ipu=3 stage=5" in line for line in printed_nodes(graph))
    assert two_updates(graph, G) == expected(G.sum((0, 1)))

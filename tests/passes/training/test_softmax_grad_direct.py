import re
from dataclasses import replace

import numpy as np
import pytest

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF, INT32
from ipusim.ir import Builder, Type, verify
from ipusim.ops import Reduction
from ipusim.passes.prune import prune
from ipusim.passes.training.autodiff import backpropagate
from ipusim.passes.training.softmax_grad_direct import nlll_with_softmax_grad_direct, softmax_grad_direct
from tests.support.interpreter import interpret
from tests.support.training import Lowered, nodes_of, printed_nodes

X = np.random.default_rng(0).normal(size=(2, 3, 4))
Y = np.array([[0, 3, 1], [2, 2, 1]])
UNFUSED = ["Nll", "NllGrad", "SoftmaxGrad"]
HALF_FUSED = ["Nll", "SoftmaxGradDirect"]
FUSED = ["NlllWithSoftmaxGradDirect"]


def classifier(nll=None, softmax=None, then=lambda b, loss, p: loss, dtype=FLOAT, shape=X.shape, anchors=()):
    """Its outputs are the loss, the logits' gradient for a loss scale of 2, and the anchored gradients."""
    b = Builder()
    x, y = b.input("x", Type(dtype, shape)), b.input("y", Type(INT32, shape[:-1]))
    p = b(softmax or ops.Softmax(len(shape) - 1), x, output="p")
    loss = b.named("nll")(nll or ops.Nll(), p, y, output="loss")
    total = then(b, loss, p)
    wanted = [x, *map(b.graph.value, anchors)]
    gradients = backpropagate(b.graph, {total: b.constant(np.full(total.shape, 2), dtype, "seed")}, wanted)
    graph = b.finish(loss, *gradients.values())
    prune(graph)
    return graph


def fuse(graph):
    """Returns the loss ops that are left, having checked that the outputs keep their values."""
    before = interpret(graph, {"x": X, "y": Y})
    softmax_grad_direct(graph)
    nlll_with_softmax_grad_direct(graph)
    verify(graph)
    for name, array in interpret(graph, {"x": X, "y": Y}).items():
        np.testing.assert_allclose(array, before[name], 1e-5, 1e-6)
    printed = re.findall(r" = (\w+)\(", str(graph))
    return sorted(name for name in printed if name in {*UNFUSED, *HALF_FUSED, *FUSED})


def only(graph, kind):
    (node,) = nodes_of(graph, kind)
    return node


def test_the_two_steps_as_printed():
    graph = classifier(ops.Nll(Reduction.SUM, ignore_index=2))
    softmax_grad_direct(graph)
    assert printed_nodes(graph)[1:] == [
        "%loss: f32[] = Nll(%p, %y, reduction=Sum, ignore_index=2)  # nll",
        "%Gradient___x: f32[2,3,4] = SoftmaxGradDirect(%p, %y, 2, reduction=Sum, ignore_index=2)"
        "  # nll_grad backward=True",
    ]
    nlll_with_softmax_grad_direct(graph)
    assert printed_nodes(graph)[1:] == [
        "%Gradient___x: f32[2,3,4], %loss: f32[] = NlllWithSoftmaxGradDirect(%p, %y, 2, reduction=Sum, "
        "ignore_index=2)  # nll_grad backward=True"
    ]


@pytest.mark.parametrize("ignored", [None, 2])
@pytest.mark.parametrize("reduction", Reduction)
def test_values(reduction, ignored):
    """The probabilities have rank 3, so a mean must divide by all six rows."""
    graph = classifier(ops.Nll(reduction, ignored))
    assert fuse(graph) == FUSED
    p, hot = np.exp(X) / np.exp(X).sum(-1, keepdims=True), np.eye(4)[Y]
    weights = (Y != ignored) / ((4 if ignored else 6) if reduction is Reduction.MEAN else 1)  # noqa: SIM300
    rows = -np.log((p * hot).sum(-1)) * weights
    outputs = Lowered(graph, 2).run({"x": X, "y": Y})
    np.testing.assert_allclose(
        outputs["loss"], rows if reduction is Reduction.NONE else rows.sum(), rtol=1e-5
    )
    np.testing.assert_allclose(outputs["Gradient___x"], 2 * (p - hot) * weights[..., None], atol=1e-6)


def fused_outputs(x, y, nll, dtype):
    graph = classifier(nll, dtype=dtype, shape=np.shape(x))
    softmax_grad_direct(graph)
    nlll_with_softmax_grad_direct(graph)
    only(graph, ops.NlllWithSoftmaxGradDirect)
    outputs = Lowered(graph, 2).run({"x": x, "y": y})
    return outputs["loss"], outputs["Gradient___x"]


@pytest.mark.parametrize(
    ("dtype", "logarithms", "loss", "slope"),
    [(FLOAT, False, -np.log(1e-7), -1e10), (HALF, False, 14 * np.log(2), -(2**14)), (FLOAT, True, 0, -1)],
)
def test_nll_and_its_gradient_alone_at_zero(dtype, logarithms, loss, slope):
    b = Builder()
    p, y = b.input("p", Type(dtype, (1, 2))), b.input("y", Type(INT32, (1,)))
    total = b(ops.Nll(log_probability=logarithms), p, y, output="loss")
    graph = b.finish(total, backpropagate(b.graph, {total: b.constant(1, dtype)}, [p])[p])
    assert ["log_probability=True" in line for line in printed_nodes(graph)] == [logarithms] * 2
    outputs = Lowered(graph, 2).run({"p": [[0, 1]], "y": [0]})
    assert outputs["loss"] == pytest.approx(loss, rel=1e-3)
    np.testing.assert_allclose(outputs["Gradient___p"], [[slope, 0]], rtol=1e-6)


@pytest.mark.parametrize("dtype", [HALF, FLOAT])
@pytest.mark.parametrize(("logit", "expected"), [(11, 10.99), (200, 16.12)])
def test_the_fused_loss_adds_poparts_epsilon_and_has_a_full_gradient(dtype, logit, expected):
    loss, gradient = fused_outputs([[0, logit]], [0], ops.Nll(), dtype)
    assert loss == pytest.approx(expected, abs=0.01)
    np.testing.assert_allclose(gradient, [[-2, 2]], 1e-3)


def test_a_label_out_of_range_selects_nothing():
    assert fused_outputs([[0, 0]], [5], ops.Nll(), FLOAT)[1].tolist() == [[1, 1]]


def test_rows_are_counted_exactly_and_none_is_no_division_by_zero():
    loss, gradient = fused_outputs(np.zeros((70_000, 2)), np.zeros(70_000), ops.Nll(ignore_index=1), HALF)
    assert loss == np.float16(np.log(2))
    assert gradient[0, 1] == np.float16(1 / 70_000)
    loss, gradient = fused_outputs([[0, 1]], [1], ops.Nll(ignore_index=1), HALF)
    assert (loss, gradient.tolist()) == (0, [[0, 0]])


@pytest.mark.parametrize(
    ("build", "left"),
    [
        ({"anchors": ["p"]}, UNFUSED),
        ({"then": lambda b, loss, p: b(ops.Add(), loss, b(ops.Square(), p))}, UNFUSED),
        ({"nll": ops.Nll(log_probability=True)}, UNFUSED),
        ({"softmax": ops.Softmax(1)}, UNFUSED),
        ({"softmax": ops.LogSoftmax(2), "nll": ops.Nll(log_probability=True)}, ["Nll", "NllGrad"]),
        ({"then": lambda b, loss, p: b(ops.Mul(), loss, loss)}, HALF_FUSED),
        ({"then": lambda b, loss, p: b(ops.Sqrt(), loss)}, HALF_FUSED),
        ({"then": lambda b, loss, p: b(ops.Mul(), loss, 3.0)}, FUSED),
    ],
    ids="anchored second-use log-flag other-axis LogSoftmax loss-squared root-of-loss scaled".split(),  # noqa: SIM905
)
def test_what_matches(build, left):
    assert fuse(classifier(**build)) == left


@pytest.mark.parametrize(
    ("kind", "settings", "left"),
    [
        (ops.SoftmaxGrad, {"ipu": 1}, UNFUSED),
        (ops.SoftmaxGrad, {"stage": 0}, UNFUSED),
        (ops.NllGrad, {"excluded_patterns": frozenset(["SoftmaxGradDirect"])}, UNFUSED),
        (ops.Nll, {"ipu": 1}, HALF_FUSED),
        (ops.Nll, {"stage": 0}, HALF_FUSED),
        (ops.NllGrad, {"excluded_patterns": frozenset(FUSED)}, HALF_FUSED),
    ],
)
def test_settings_that_block(kind, settings, left):
    graph = classifier()
    only(graph, kind).settings = replace(only(graph, kind).settings, **settings)
    assert fuse(graph) == left


def test_a_second_reader_of_the_gradient_blocks():
    graph = classifier()
    b = Builder(graph)
    assert fuse(b.finish(b(ops.Neg(), only(graph, ops.NllGrad).output))) == UNFUSED


def test_a_pruned_loss_leaves_the_gradient_alone():
    graph = classifier()
    del graph.outputs["loss"]
    prune(graph)
    assert fuse(graph) == ["SoftmaxGradDirect"]


@pytest.mark.parametrize("other", [ops.Nll(Reduction.SUM), ops.Nll(ignore_index=0), "labels", "p"], ids=str)
def test_the_loss_must_be_the_same_nll(other):
    graph = classifier()
    forward, b = only(graph, ops.Nll), Builder(graph)
    if other == "labels":
        graph.set_input(forward, 1, b.constant(Y[::-1], INT32))
    elif other == "p":
        graph.set_input(forward, 0, b(ops.Sqrt(), forward.inputs[0]))
    else:
        forward.op = other
    assert fuse(graph) == HALF_FUSED


def bystander(graph, name):
    return Builder(graph, name).node(ops.Neg(), graph.value("x"))


@pytest.mark.parametrize(
    ("first", "second", "left"),
    [
        (ops.Nll, ops.NllGrad, HALF_FUSED),
        (ops.SoftmaxGrad, ops.Nll, HALF_FUSED),
        (ops.NllGrad, ops.SoftmaxGrad, UNFUSED),
    ],
)
def test_an_op_constrained_between_the_two_blocks(first, second, left):
    graph = classifier()
    between = bystander(graph, "between")
    graph.constrain(only(graph, first), between)
    graph.constrain(between, only(graph, second))
    assert fuse(graph) == left


def test_the_fused_op_has_all_the_constraints_and_the_gradients_settings():
    graph = classifier()
    for kind in (ops.Nll, ops.NllGrad, ops.SoftmaxGrad):
        node = only(graph, kind)
        node.settings = replace(node.settings, ipu=2, stage=4, priority=float(kind is ops.NllGrad))
        graph.constrain(bystander(graph, f"before{kind.__name__}"), node)
        graph.constrain(node, bystander(graph, f"after{kind.__name__}"))
    assert fuse(graph) == FUSED
    fused = only(graph, ops.NlllWithSoftmaxGradDirect)
    assert (fused.settings.ipu, fused.settings.stage, fused.settings.priority) == (2, 4, 1)
    assert sorted(node.name for node in fused.after) == [f"before{name}" for name in UNFUSED]
    assert sorted(node.name for node in fused.before) == [f"after{name}" for name in UNFUSED]

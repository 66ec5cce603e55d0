"""Calls of subgraphs: one function in inference, and inlined for training."""

import numpy as np
import pytest

import ipusim
from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.ir import Builder, Graph, ShapeError, Type
from tests.support.interpreter import interpret
from tests.support.networks import TINY, Net, assert_only_copies_cross, assert_same_run, lines

ROWS, SQUARE = (Type(np.dtype(np.float32), shape) for shape in ((2, 4), (4, 4)))


def layer(b, x, w):
    return b(ops.Tanh(), b(ops.Add(), b(ops.MatMul(), x, w), b.constant([0.1, 0.2, 0.3, 0.4], np.float32)))


def network(calls=True, layers=3):
    """Each layer calls `block`, which calls `layer` and returns its own argument too."""
    inner, outer, b = Builder(Graph("layer")), Builder(Graph("block")), Builder()
    inner.finish(layer(inner, inner.input("x", ROWS), inner.input("w", SQUARE)))
    x, w = outer.input("x", ROWS), outer.input("w", SQUARE)
    outer.finish(outer(ops.Call(inner.graph), x, w), x)
    random, x = np.random.default_rng(0), b.input("x", ROWS)
    for index in range(layers):
        w, site = (
            b.initializer(f"w{index}", random.normal(size=(4, 4)).astype(np.float32)),
            b.named(f"l{index}"),
        )
        x = site(
            ops.Add(), *(site.node(ops.Call(outer.graph), x, w).outputs if calls else (layer(site, x, w), x))
        )
    b.graph.rename(x, "y")
    return b.finish(x)


def compiled(graph, **options):
    return ipusim.compile(Model.as_marked(graph), target=TINY, **options)


def test_a_subgraph_is_lowered_once():
    model = compiled(network())
    program = str(model.program)
    assert [program.count(text) for text in ("call block", "call layer", "function layer", ": matmul")] == [
        3,
        1,
        1,
        1,
    ]
    assert str(model.graph).count("graph layer(") == 1
    assert_same_run(model, compiled(network(calls=False)))
    inputs = model.sample_inputs()
    np.testing.assert_allclose(model.run(inputs)["y"], interpret(network(), inputs)["y"], atol=1e-5)


@pytest.mark.parametrize("placed", [{"split": ["l2"]}, {"ipus": 2}])
def test_each_ipu_gets_a_function_of_its_own(placed):
    model = compiled(network(), **placed)
    assert "function layer_ipu0" in str(model.program) and "function layer_ipu1" in str(model.program)
    assert_only_copies_cross(model._lowered)
    assert_same_run(model, compiled(network(calls=False)))


@pytest.mark.parametrize(
    "options",
    [
        {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.SGD(0.1), "split": ["l1"]},
        {"pipeline": True, "iterations": 2, "split": ["l1"]},
        {"precision": "float"},
    ],
)
def test_calls_are_inlined_where_the_passes_must_see_inside(options):
    model = compiled(network(), **options)
    assert not lines(model, "Call") and "# l1/Call/MatMul" in str(model.graph)
    assert_same_run(model, compiled(network(calls=False), **options))


def test_the_arguments_must_suit_the_subgraph():
    b, [callee, _] = Builder(), network().subgraphs()
    with pytest.raises(ShapeError, match=r"'layer' takes \[f32\[2,4\], f32\[4,4\]\], not \[f32\[2,4\]\]"):
        b(ops.Call(callee), b.input("x", ROWS))


@pytest.mark.parametrize(
    "options", [{}, {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.SGD(0.1)}]
)
def test_a_file_whose_subgraph_spans_two_ipus(options):
    def model(calls):
        net, body = Net(), Net()
        body.on(0)("MatMul", "h", body.input("a"), body.input("w"))
        body.on(1)("Mul", "out", "h", "a")
        x = net.input()
        for name in ("first", "second"):
            if calls:
                callee = body.model("out").graph
                x = net.on(0)("Call", name, x, net.weight(f"{name}_w"), callee=callee, domain="ai.graphcore")
            else:
                x = net("Mul", name, net("MatMul", f"{name}_h", x, net.weight(f"{name}_w")), x)
        proto = net.model(x)
        proto.opset_import.add(domain="ai.graphcore", version=1)
        return ipusim.compile(proto, target=TINY, **options)

    spread = model(calls=True)
    assert len(lines(spread, "Call")) == (0 if options else 2) and lines(spread, "IpuCopy")
    assert_only_copies_cross(spread._lowered)
    assert_same_run(spread, model(calls=False))

import subprocess
import sys

import numpy as np
import pytest
from onnx import helper

from ipusim import Error, SimulationWarning
from ipusim.dtypes import HALF
from ipusim.ir import Role, Settings, verify
from ipusim.passes.fuse import fuse_elementwise
from ipusim.passes.schedule import schedule
from tests.support.interpreter import interpret
from tests.support.onnx_models import (
    assert_same,
    cleaned,
    load,
    one_node,
    op_counts,
    parse,
    random_inputs,
    run_onnxruntime,
)

SYMBOLIC = "(float[batch,4] x, float[batch,?] y) => (float[batch,?] z) { z = Concat<axis=1>(x, y) }"
X = np.ones(2, np.float32)


def test_shape_arithmetic_is_worked_out_and_then_dropped():
    model = parse("""(float[batch,3,4] x) => (float[?,?] y) {
        shape = Shape(x)
        zero = Constant<value_ints=[0]>()
        two = Constant<value_ints=[2]>()
        rest = Constant<value_ints=[-1]>()
        batch = Gather(shape, zero)
        rows = Mul(batch, two)
        target = Concat<axis=0>(rows, rest)
        y = Reshape(x, target)
    }""")
    graph = cleaned(load(model, dims={"batch": 5}))
    assert op_counts(graph, views=True) == {"Reshape": 1}
    assert_same(interpret(graph, inputs := random_inputs(graph)), run_onnxruntime(model, inputs))


def test_a_shape_that_depends_on_an_input_names_it():
    model = parse("(float[4] x, int64[2] n) => (float[?,?] y) { s = Abs(n) y = Reshape(x, s) }")
    with pytest.raises(Error, match=r"'s' must be known at compile time.* input 'n'"):
        load(model)


def test_a_shape_binds_the_symbols_in_it():
    assert load(parse(SYMBOLIC), shapes={"y": (3, 2)}).outputs["z"].shape == (3, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--dim batch=N --shape y=N,N"),
        ({"dims": {"bacth": 1}}, "did you mean 'batch'"),
        ({"dims": {"batch": -1}}, "whole number"),
        ({"dims": {"batch": 1.5}}, "whole number"),
        ({"shapes": {"yy": (1, 1)}}, "did you mean 'y'"),
        ({"shapes": {"x": (1, 5)}}, "axis 1 of input 'x' is 4"),
        ({"shapes": {"x": (4,)}}, "has 2 axes"),
        ({"dims": {"batch": 2}, "shapes": {"y": (3, 1)}}, "is batch=2"),
    ],
)
def test_bad_dimensions_are_refused(options, message):
    with pytest.raises(Error, match=message):
        load(parse(SYMBOLIC), **options)


def test_all_unsupported_operators_are_listed_before_anything_else():
    model = parse("(float[n] x) => (float[n] c) { [one] a = Foo(x) [two] b = my.Relu(a) [three] c = Foo(b) }")
    with pytest.raises(Error, match=r"Foo: 'one', 'three'\n  my\.Relu: 'two'"):
        load(model)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Relu(nowhere)", "reads 'nowhere'"),
        ("y = Relu(x) y = Abs(x)", "already has"),
        ("a = Relu(x)", "no node makes the output 'y'"),
    ],
)
def test_a_malformed_graph_is_refused(body, message):
    with pytest.raises(Error, match=message):
        load(parse(f"(float[2] x) => (float[2] y) {{ {body} }}"))


@pytest.mark.parametrize("opset", [5, 1000])
def test_an_opset_out_of_range_is_refused(opset):
    with pytest.raises(Error, match=f"opset {opset} is not supported"):
        load(one_node("Relu", [X], opset)[0])


def test_nodes_may_be_out_of_order_nameless_or_namesakes():
    graph = load(
        parse("(float[2] x) => (float[2] y) { [n] y = Neg(c) [n] c = Exp(b) [n_0] b = Abs(a) a = Relu(x) }")
    )
    assert [(node.name, *node.origin.sources) for node in graph.sorted()] == [
        (name, name) for name in ("Relu_0", "n_0", "n_1", "n")
    ]


def test_tensor_names_survive_even_where_ours_would_clash():
    model = parse(
        "(float[2] x, float[2] w) => (float[2] y, float[2] x, float[2] w) "
        "{ [n] a = LeakyRelu(x) constant = Identity(a) b = Mul(constant, w) y = Neg(b) }",
        w=2 * X,
    )
    model.graph.node[2].output[0] = model.graph.node[3].input[0] = "n:0"
    graph = load(model)
    verify(graph)
    assert [x.name for x in graph.inputs] == ["x"]
    assert graph.value("w").role is Role.CONSTANT
    assert [graph.value(name).producer.op.type for name in ("a", "constant", "n:0")] == [
        "Where",
        "Identity",
        "Mul",
    ]
    assert_same(interpret(cleaned(graph), {"x": X}), {"y": -2 * X, "x": X, "w": 2 * X})


def test_weights_are_not_folded_at_import():
    graph = load(one_node("Gemm", [np.ones((2, 2), np.float32), [[1.0, 2.0], [3.0, 4.0]]], transB=1)[0])
    assert [node.op.type for node in graph.value("x1").consumers] == ["Transpose"]


def test_local_functions_are_inlined():
    model = parse("(float[2] x) => (float[2] y) { y = local.Twice(x) }")
    model.opset_import.append(helper.make_opsetid("local", 1))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(helper.make_function("local", "Twice", ["a"], ["b"], body, model.opset_import[:1]))
    assert_same(interpret(load(model), {"x": X}), {"y": 2 * X})


def test_reserved_attributes_become_the_settings_of_every_op():
    attributes = {
        "__ipu_number": 1,
        "__pipeline_stage": 2,
        "__partials_type": "HALF",
        "__available_memory": 0.25,
        "__schedule_priority": -3.0,
        "__exclude_patterns": ["MergeViews"],
    }
    expected = Settings(
        1, 2, priority=-3, partials=HALF, memory_proportion=0.25, excluded_patterns=frozenset(["MergeViews"])
    )
    assert {node.settings for node in load(one_node("LeakyRelu", [X], **attributes)[0])} == {expected}


@pytest.mark.parametrize(
    "attribute",
    [{"__ipu_number": -1}, {"__ipu_number": "a"}, {"__partials_type": "x"}, {"__available_memory": 2.0}],
)
def test_a_bad_setting_is_refused(attribute):
    with pytest.raises(Error, match="node 'node'"):
        load(one_node("Relu", [X], **attribute)[0])


def test_another_reserved_attribute_is_not_ignored_in_silence():
    with pytest.warns(SimulationWarning, match="__tile_set has no effect"):
        load(one_node("Relu", [X], __tile_set=1)[0])


def test_a_chain_deeper_than_the_stack_compiles():
    body = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(1501))
    graph = cleaned(load(parse(f"(float[2] t0) => (float[2] t1501) {{ {body} }}")))
    fuse_elementwise(graph)
    schedule(graph)
    assert_same(interpret(graph, {"t0": X}), {"t1501": -X})


def test_onnx_and_the_facade_are_imported_only_when_needed():
    code = "import sys, ipusim.onnx_io, ipusim.examples; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if name == "onnx" or "popart" in name] == []

from ipusim import ops
from ipusim.dtypes import FLOAT
from ipusim.ir import Builder, Graph, Type, verify
from ipusim.passes.rewrite import pattern, rewrite


@pattern(ops.Neg, name="NegOfSub")
def negated_difference(b, node):
    inner = node.inputs[0].producer
    return b(ops.Sub(), *inner.inputs[::-1]) if inner and isinstance(inner.op, ops.Sub) else None


def chain(negations, **settings):
    b = Builder(Graph()).with_settings(**settings)
    x = b.input("x", Type(FLOAT, (2,)))
    y = Builder(b.graph, "sub", ("sub",))(ops.Sub(), x, 1.0, output="difference")
    for i in range(negations):
        y = Builder(b.graph, f"neg{i}", (f"neg{i}",), settings=b.settings)(ops.Neg(), y, output=f"y{i}")
    return b.finish(y)


def test_patterns_apply_until_none_matches_and_pass_on_names_and_placement():
    graph = chain(3, ipu=2)
    assert rewrite(graph, [negated_difference], added_by="Test")
    verify(graph)
    [node] = graph
    assert (node.name, node.output.name, node.settings.ipu, node.origin.added_by) == ("neg2", "y2", 2, "Test")
    assert node.origin.sources == ("sub", "neg0", "neg1", "neg2")
    assert node.inputs[1].name == "x"
    assert not rewrite(graph, [negated_difference])


def test_a_node_may_exclude_a_pattern():
    assert not rewrite(chain(1, excluded_patterns=frozenset(["NegOfSub"])), [negated_difference])


def test_an_anchored_intermediate_stays():
    graph = chain(1)
    graph.outputs["anchor"] = graph.value("difference")
    rewrite(graph, [negated_difference])
    verify(graph)
    assert [node.name for node in graph] == ["sub", "neg0"]


def test_constraints_pass_to_the_replacement():
    graph = chain(1)
    later = Builder(graph).node(ops.Exp(), graph.value("x"))
    graph.constrain(graph.outputs["y0"].producer, later)
    rewrite(graph, [negated_difference])
    assert [node.op.type for node in later.after] == ["Sub"]

import numpy as np
import pytest

from ipusim import Error, ops
from ipusim.dtypes import FLOAT, HALF
from ipusim.ir import Builder, Data, ShapeError, Type, verify


def small_graph():
    b = Builder()
    x = b.input("x", Type(HALF, (2, 3)))
    flipped = b(ops.Transpose((1, 0)), x, output="flipped")
    scaled = b.named("scale").with_settings(ipu=1)(ops.Mul(), flipped, 0.5, output="scaled")
    return b.finish(b(ops.Add(), scaled, b.constant([1, 2], HALF, "bias"), output="y"))


def test_the_printed_form():
    assert str(small_graph()).splitlines() == [
        "graph main(%x: f16[2,3]):",
        "  %bias: f16[2] = constant(1,2)",
        "  %flipped: f16[3,2] = Transpose(%x, perm=(1,0))",
        "  %scaled: f16[3,2] = Mul(%flipped, 0.5)  # scale ipu=1",
        "  %y: f16[3,2] = Add(%scaled, %bias)",
        "  return %y",
    ]


def test_a_shape_error_names_the_node():
    b = Builder(name="layer")
    x = b.input("x", Type(FLOAT, (2, 3)))
    with pytest.raises(ShapeError, match=r"'layer' \(MatMul\).*f32\[2,3\]"):
        b(ops.MatMul(), x, x)


def test_a_taken_name_gets_a_suffix_and_a_misspelt_one_a_hint():
    graph = small_graph()
    assert Builder(graph).constant(1, name="bias").name == "bias/1"
    with pytest.raises(Error, match="did you mean 'scaled'"):
        graph.value("scald")


def test_replacing_a_value_spares_the_node_that_wraps_it():
    graph = small_graph()
    y = graph.value("y")
    graph.replace(y, wrapped := Builder(graph)(ops.Neg(), y))
    verify(graph)
    assert (graph.outputs, wrapped.producer.inputs) == ({"y": wrapped}, [y])


def test_a_constraint_against_the_data_flow_is_a_cycle():
    graph = small_graph()
    graph.constrain(graph.value("y").producer, graph.value("scaled").producer)
    with pytest.raises(Error, match="cycle, which blocks scale, Add"):
        graph.sorted()


@pytest.mark.parametrize(
    "damage",
    [
        lambda graph: graph.value("x").consumers.clear(),
        lambda graph: graph.values.pop("bias"),
        lambda graph: setattr(graph.value("y"), "type", Type(FLOAT, (3, 2))),
        lambda graph: setattr(graph.value("bias"), "data", None),
        lambda graph: setattr(graph.value("y").producer, "overwrites", 1),
        lambda graph: graph.erase(graph.value("y").producer),
    ],
)
def test_the_verifier_sees_damage(damage):
    verify(graph := small_graph())
    damage(graph)
    with pytest.raises(AssertionError):
        verify(graph)


@pytest.mark.parametrize(("deferred", "reads"), [(False, 1), (True, 2)])
def test_data_is_lazy_and_only_kept_if_not_deferred(deferred, reads):
    seen = []
    data = Data(lambda: seen.append(1) or np.zeros(()), deferred=deferred)
    for _ in range(2000):
        data = Data(np.maximum, data, data)
    assert not seen
    assert data.load() == data.load() == 0
    assert (len(seen), data.peek() is None) == (reads, deferred)


@pytest.mark.parametrize("seed", range(20))
def test_sorted_always_takes_the_ready_node_with_the_least_position(seed):
    random = np.random.default_rng(seed)
    b = Builder()
    values = [b.input("x", Type(FLOAT, ()))]
    for _ in range(25):
        operands = (values[index] for index in random.integers(len(values), size=2))
        values.append(b.but(position=int(random.integers(12)))(ops.Add(), *operands))
        first, second = sorted(random.integers(1, len(values), size=2))
        b.graph.sorted()  # which the next edit must outdate
        b.graph.constrain(values[first].producer, values[second].producer)
        expected = []
        while ready := [n for n in b.graph if n not in expected and set(n.predecessors()) <= set(expected)]:
            expected.append(min(ready, key=lambda node: (node.position, node.id)))
        assert b.graph.sorted() == expected

from itertools import pairwise

import numpy as np
import onnx
import pytest

import ipusim
from ipusim import ops, popart
from ipusim.dtypes import FLOAT, UINT32
from ipusim.ir import Builder, Graph, Type
from ipusim.onnx_io import load_model
from ipusim.ops.call import Call
from ipusim.passes.fuse import fuse_elementwise
from ipusim.passes.inplace.update_priorities import update_inplace_priorities_for_ipu
from tests.support.inplace import SQUARE, in_placed, preferring, printed_types, start
from tests.support.onnx_models import parse

PASS = "UpdateInplacePrioritiesForIpu"


def product(b, x):
    return b(ops.MatMul(), x, b.input("w", SQUARE))


def conv(b, x):
    image, kernel = b(ops.Reshape((1, 4, 2, 2)), x), b.input("w", Type(FLOAT, (4, 4, 1, 1)))
    return b(ops.Reshape((4, 4)), b(ops.Conv((1, 1), (1, 1), ((0, 0), (0, 0)), 1, (1, 1)), image, kernel))


def gradient(b, x, index):
    forward = product(b, x).producer
    return forward.op.grad(b, forward, b.input("dy", SQUARE))[index]


def dropout(b, x):
    return b(ops.Dropout(0.5), x, b.constant(7, UINT32))


def norm(kind, b, x, scale=1.0, bias=0.0):
    return b(kind((1,), 1e-3), x, scale, bias)


def through_gradient(b, forward, dy):
    """The gradient of the first operand of the node that makes `forward`."""
    return forward.producer.op.grad(b, forward.producer, dy)[0]


def flat(b, x):
    return b(ops.Reshape((16,)), x)


FED = {
    "MatMul": product,
    "MatMul's left gradient": lambda b, x: gradient(b, x, 0),
    "MatMul's right gradient": lambda b, x: gradient(b, x, 1),
    "Conv and Reshape": conv,
    "Identity": lambda b, x: b(ops.Identity(), product(b, x)),
    "Dropout": lambda b, x: dropout(b, product(b, x)),
    "Dropout's gradient": lambda b, x: through_gradient(b, dropout(b, x), product(b, x)),
    "Reshape's gradient": lambda b, x: through_gradient(b, flat(b, x), flat(b, product(b, x))),
    "a bias's gradient": lambda b, x: through_gradient(b, b(ops.Add(), x, 1.0), product(b, x)),
    "GroupNormalization": lambda b, x: norm(ops.GroupNormalization, b, product(b, x)),
    "GroupNormalization's scale": lambda b, x: norm(ops.GroupNormalization, b, x, scale=product(b, x)),
    "GroupNormalization's bias": lambda b, x: norm(ops.GroupNormalization, b, x, bias=product(b, x)),
    "LayerNormalization": lambda b, x: norm(ops.LayerNormalization, b, product(b, x)),
    "ShapedDropout's gradient": lambda b, x: through_gradient(
        b, b(ops.ShapedDropout(0.5), x, 0.7), product(b, x)
    ),
    "a chain": lambda b, x: b(ops.Identity(), dropout(b, norm(ops.GroupNormalization, b, conv(b, x)))),
}
NOT_FED = {
    "no producer": lambda b, x: x,
    "transparent, but of no product": lambda b, x: dropout(b, x),
    "Relu": lambda b, x: b(ops.Relu(), product(b, x)),
    "Transpose": lambda b, x: b(ops.Transpose((1, 0)), product(b, x)),
    "Cast": lambda b, x: b(ops.Cast(FLOAT), product(b, x)),
    "Add": lambda b, x: b(ops.Add(), product(b, x), 1.0),
    "BatchNormalization": lambda b, x: norm(ops.BatchNormalization, b, product(b, x)),
}


def priorities(value):
    return dict(value.producer.settings.inplace_priorities)


@pytest.mark.parametrize("name", [*FED, *NOT_FED])
def test_what_is_matmul_fed(name):
    b, x, y = start()
    total = b(ops.Add(), y, (FED | NOT_FED)[name](b, x), output="total")
    types = in_placed(b.finish(total))
    assert priorities(total) == {"AddLhsInplace": 10, "AddRhsInplace": 20 if name in FED else 10}
    assert types["total"] == ("AddRhsInplace" if name in FED else "AddLhsInplace")


@pytest.mark.parametrize(("right", "expected"), [(product, 20), (lambda b, y: y, 10)])
def test_the_left_gains_alone_or_with_the_right(right, expected):
    b, x, y = start()
    total = b(ops.Add(), product(b, x), right(b, y), output="total")
    assert in_placed(b.finish(total))["total"] == "AddLhsInplace"
    assert f"inplace_priorities=((AddLhsInplace,20),(AddRhsInplace,{expected}))" in str(b.graph)


def test_a_broadcast_operand_is_not_offered():
    b, x, y = start()
    row = b(ops.MatMul(), b.input("row", Type(FLOAT, (1, 4))), x)
    total = b(ops.Add(), row, y, output="total")
    assert in_placed(b.finish(total))["total"] == "AddRhsInplace"
    assert priorities(total) == {"AddRhsInplace": 10}


@pytest.mark.parametrize(
    ("op", "excluded", "disabled"), [(ops.Mul(), [], []), (ops.Add(), [PASS], []), (ops.Add(), [], [PASS])]
)
def test_what_is_untouched(op, excluded, disabled):
    b, x, y = start()
    result = b.with_settings(excluded_patterns=frozenset(excluded))(op, y, product(b, x), output="result")
    assert in_placed(b.finish(result), disabled)["result"] == f"{op.type}LhsInplace"
    assert priorities(result) == {}


def test_an_add_that_is_in_place_already_is_untouched():
    b, x, y = start()
    total = b(ops.Add(), y, product(b, x), output="total")
    total.producer.overwrites = 0
    assert in_placed(b.finish(total))["total"] == "AddLhsInplace"
    assert priorities(total) == {}


def test_it_changes_priorities_only_and_only_once():
    b, x, y = start()
    total = b(ops.Add(), y, product(b, x), output="total")
    assert in_placed(b.finish(total), ["InPlace"])["total"] == "Add"
    update_inplace_priorities_for_ipu(b.graph)
    assert priorities(total) == {"AddLhsInplace": 10, "AddRhsInplace": 20}


@pytest.mark.parametrize(
    ("preference", "expected"),
    [({"AddRhsInplace": 5}, "Lhs"), ({"AddLhsInplace": 15}, "Rhs"), ({"AddLhsInplace": 25}, "Lhs")],
)
def test_a_preference_replaces_that_variants_priority_bonus_included(preference, expected):
    b, x, y = start()
    total = preferring(b, **preference)(ops.Add(), y, product(b, x), output="total")
    assert in_placed(b.finish(total))["total"] == f"Add{expected}Inplace"


def test_a_product_with_another_reader_gains_but_is_not_overwritten():
    b, x, y = start()
    total = b(ops.Add(), y, made := product(b, x), output="total")
    assert in_placed(b.finish(b(ops.MatMul(), total, made)))["total"] == "AddLhsInplace"
    assert priorities(total)["AddRhsInplace"] == 20


@pytest.mark.parametrize(
    ("between", "lands_in"),
    [(lambda b, x: x, "made"), (dropout, "made"), (lambda b, x: b(ops.Tanh(), x), "y")],
)
def test_an_add_keeps_its_claim_when_it_is_fused(between, lands_in):
    b, x, y = start()
    made = b(ops.MatMul(), x, x, output="made")
    result = b(ops.Relu(), b(ops.Add(), b(ops.Neg(), y), between(b, made)), output="result")
    fuse_elementwise(b.finish(result))
    assert in_placed(b.graph)["result"].startswith("Map")
    assert f"overwrites=%{lands_in}" in str(b.graph)


@pytest.mark.parametrize("fused", [False, True])
def test_poparts_shaped_dropout_passes_the_bonus_on(fused):
    b = popart.Builder()
    x, w = b.addInputTensor("FLOAT", [4, 4], "x"), b.addInitializedInputTensor(np.eye(4, dtype="f"))
    dropped = b.aiGraphcore.shapeddropout([b.aiOnnx.matmul([x, w])], [4, 1], 0.25)
    total = b.aiOnnx.add([b.aiOnnx.neg([x]), dropped])
    b.addOutputTensor(total)
    graph = load_model(onnx.load_from_string(b.getModelProto()), dims={}, shapes={}, training=True)
    if fused:
        fuse_elementwise(graph)
    update_inplace_priorities_for_ipu(graph)
    node = graph.outputs[total].producer
    [favoured] = [x for i, x in enumerate(node.inputs) if priorities(node.output).get(node.variant(i)) == 20]
    assert favoured.producer.op.type == ("MatMul" if fused else "ShapedDropout")


def test_it_reaches_subgraphs_but_sees_no_product_through_a_call():
    inner = Builder(Graph("inner"))
    x, y = inner.input("x", SQUARE), inner.input("y", SQUARE)
    inner.finish(
        inner(ops.MatMul(), total := inner(ops.Add(), y, inner(ops.MatMul(), x, x), output="total"), x)
    )
    b, x, y = start()
    outer = b(ops.Add(), y, b(Call(inner.graph), x, y), output="outer")
    types = in_placed(b.finish(outer))
    assert (types["total"], types["outer"]) == ("AddRhsInplace", "AddLhsInplace")
    assert (priorities(total)["AddRhsInplace"], priorities(outer)["AddRhsInplace"]) == (20, 10)


def test_a_copy_from_another_ipu_blocks():
    b, x, y = start()
    copy = b(ops.IpuCopy((0,), 1), product(b.with_settings(ipu=0), x))
    total = b.with_settings(ipu=1)(ops.Add(), y, copy, output="total")
    assert in_placed(b.finish(total), ipus=2)["total"] == "AddLhsInplace"
    assert priorities(total) == {"AddLhsInplace": 10, "AddRhsInplace": 10}


def test_it_lowers_the_exchange_of_residual_blocks():
    names = ["x", "h1", "h2", "h3", "y"]
    blocks = (f"r{h} = Relu({h}) p{h} = MatMul(r{h}, w) {out} = Add({h}, p{h})" for h, out in pairwise(names))
    model = parse(f"(float[64, 64] x, float[64, 64] w) => (float[64, 64] y) {{ {' '.join(blocks)} }}")
    target = ipusim.Target.load("gc200", tiles=32)
    steered, plain = (ipusim.compile(model, target=target, disable_passes=off) for off in ([], [PASS]))
    assert printed_types(steered.graph)["h1"] == "AddRhsInplace"
    assert printed_types(plain.graph)["h1"] == "AddLhsInplace"
    received = [np.sum(each.profile().to_dict()["tiles"]["received_bytes"]) for each in (steered, plain)]
    assert received[0] < received[1]
    inputs = steered.sample_inputs()
    assert np.array_equal(steered.run(inputs)["y"], plain.run(inputs)["y"])

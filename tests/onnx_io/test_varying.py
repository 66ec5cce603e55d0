"""Each operator on a padded tensor, for every true length, against onnxruntime without the padding."""

import numpy as np
import pytest

from ipusim import Error
from ipusim.decoder.onnx_file_rows import run_on_batch
from ipusim.dtypes import FLOAT, INT64
from ipusim.ir import Graph, Type, verify
from ipusim.onnx_io import opened
from ipusim.onnx_io.registry import OnnxBuilder
from ipusim.onnx_io.varying.builder import VaryingBuilder
from ipusim.onnx_io.varying.importer import VaryingImporter
from ipusim.onnx_io.varying.lengths import Lengths
from tests.support.interpreter import interpret
from tests.support.onnx_models import parse, run_onnxruntime

CHOICES, ROOM = range(1, 6), 6
NUMBERS = {"zero": 0, "one": 1, "two": 2, "back": -1, "first": [0], "second": [1], "third": [2], "last": [-1]}
NUMBERS |= {"end": [2**63 - 1], "start": [-(2**63)], "back2": [-2], "rows": [-1, 3], "columns": [2, -1]}
NUMBERS |= {"pads": [0, 1, 0, 0, 2, 0], "corner": [[1, -1], [0, 0]], "half": np.float32(0.5)}
EXTENT = "s = Shape(x) n = Gather(s, one) ns = Unsqueeze(n, first)"


def imported(body):
    """Of x [2, n, 3], whose axis 1 has room to spare."""
    model = parse(f"(float[2, n, 3] x) => (y) {{ {EXTENT} {body} }}", **NUMBERS)
    plain = OnnxBuilder(Graph())
    lengths = Lengths(plain.reshape(plain.input("length", Type(INT64, (1,))), ()), CHOICES, CHOICES)
    b = VaryingBuilder(plain.graph, lengths=lengths)
    x = b.mark(b.input("x", Type(FLOAT, (2, ROOM, 3))), {1: lengths.choices})
    y = VaryingImporter(opened(model), b.graph, lengths, {}).outputs({"x": x})["y"]
    b.graph.outputs["y"] = plain.reshape(y, (1, *y.shape))
    return model, b.graph, lengths.shape(y)


@pytest.mark.parametrize(
    "body",
    [
        "y = Shape(x)",
        "y = Size(x)",
        "y = Softmax<axis = 1>(x)",
        "y = LogSoftmax<axis = 1>(x)",
        *(f"y = Reduce{kind}(x, second)" for kind in ("Sum", "Prod", "Max", "Min", "Mean", "L2")),
        "y = ReduceMean(x)",
        "y = ReduceMean(x, last)",
        "y = ArgMax<axis = 1>(x)",
        "y, i = TopK(x, third)",
        "y = CumSum(x, one)",
        "y = CumSum<reverse = 1, exclusive = 1>(x, one)",
        "t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(t, x)",
        "t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(x, t) y = Trilu(p)",
        "y = Concat<axis = 1>(x, x)",
        "y = Concat<axis = 2>(x, x)",
        "y = Pad(x, pads, half)",
        "y = Reshape(x, rows)",
        "y = Reshape(x, columns)",
        "y = Reshape(x, last)",
        "y = Flatten<axis = 2>(x)",
        "y = Slice(x, back2, end, second)",
        "y = Slice(x, first, last, second)",
        "y = Slice(x, second, end, second, third)",
        "y = Slice(x, last, start, second, last)",
        "y = Slice(x, first, ns, third)",
        "y = Gather<axis = 1>(x, back)",
        "y = Gather<axis = 2>(x, columns)",
        "y = GatherND(x, corner)",
        "i = ArgMin<axis = 1>(x) j = Sub(i, n) y = GatherElements<axis = 1>(x, j)",
        "i = ArgMin<axis = 2>(x) y = GatherElements<axis = 2>(x, i)",
        "r = Range(n, zero, back) i = Sub(r, one) y = Gather<axis = 1>(x, i)",
        "m = Mul(n, n) y = Range(n, m, two)",
        "r = Range(zero, n, one) f = Cast<to = 1>(r) c = Unsqueeze(f, last) y = Add(x, c)",
        "e = Concat<axis = 0>(ns, ns) c = ConstantOfShape(e) i = EyeLike(c) y = Shape(i)",
        "e = Concat<axis = 0>(ns, second, second, second) y = Expand(x, e)",
        "u = Unsqueeze(x, first) e = Concat<axis = 0>(ns, second, second, third) y = Tile(u, e)",
        "r = Range(zero, n, one) i = Unsqueeze(r, last) j = Slice(i, first, last) "
        "t = Transpose<perm = [1, 0, 2]>(x) u = Slice(t, second, end) y = ScatterND(t, j, u)",
        "c = Greater(n, two) y = If(c) <then_branch = a () => (p) { p = Neg(x) }, "
        "else_branch = b () => (q) { q = Abs(x) }>",
        "y, scale, z = DynamicQuantizeLinear(x)",
    ],
)
def test_padding_changes_nothing(body):
    model, graph, shapes = imported(body)
    rows = np.random.default_rng(0).standard_normal((len(CHOICES), 2, ROOM, 3)).astype(np.float32)
    for row, length in zip(rows, CHOICES, strict=True):
        row[:, length:] = np.nan
    verify(graph)
    alone = [
        interpret(graph, {"x": x, "length": np.array([n])})["y"][0]
        for x, n in zip(rows, CHOICES, strict=True)
    ]
    run_on_batch(graph, graph.inputs, len(CHOICES))
    verify(graph)
    together = interpret(graph, {"x": np.concatenate(rows), "length": np.array(CHOICES)})["y"]
    for index, length in enumerate(CHOICES):
        expected = run_onnxruntime(model, {"x": rows[index, :, :length]})["y"]
        for y in (alone[index], together[index]):
            np.testing.assert_allclose(y[tuple(map(slice, shapes[index]))], expected, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y, i = TopK<axis = 1>(x, second)", "TopK along the sequence's axis"),
        ("y = LayerNormalization<axis = 1>(x, half)", "along the sequence's axis"),
        ("y = ReduceLogSumExp(x, second)", "along the sequence's axis"),
        ('y = Pad<mode = "edge">(x, pads)', "along the sequence's axis"),
        ("y, z = Split<axis = 1, num_outputs = 2>(x)", "along the sequence's axis"),
        ("y, i = TopK(x, ns)", "changes with the length"),
        ("t = Slice(x, second, end, second) y = Add(x, t)", "differ in length"),
        ("t = Slice(x, first, third, second) y = Add(x, t)", "only 2 positions"),
        (
            "c = Greater(n, two) y = If(c) <then_branch = a () => (p) { p = Neg(x) }, "
            "else_branch = b () => (q) { q = ReduceSum(x) }>",
            "static shapes",
        ),
    ],
)
def test_what_would_mix_in_the_padding_is_refused(body, message):
    with pytest.raises(Error, match=message):
        imported(body)

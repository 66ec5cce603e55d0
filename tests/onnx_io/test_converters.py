"""Each operator, in each of its forms, against onnxruntime: as imported, and as compiled for a few tiles."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import ipusim
from ipusim import Error
from ipusim.ir import verify
from ipusim.onnx_io import converters  # noqa: F401
from ipusim.onnx_io.registry import CONVERTERS
from tests.support.interpreter import interpret
from tests.support.onnx_models import SMALL, assert_same, load, one_node, op_counts, run_onnxruntime
from tests.support.operator_cases import CASES, case, f, i

TESTED_APART = ("microsoft_layers", "control", "containers", "graphcore", "random")


def expected_of(model, inputs):
    if model.opset_import[0].version < 29:
        return run_onnxruntime(model, inputs)
    return {"y0": ReferenceEvaluator(model).run(None, inputs)[0]}  # too new for onnxruntime


@pytest.mark.parametrize(("operator", "operands", "options"), CASES)
def test_matches_onnxruntime(operator, operands, options):
    model, inputs = one_node(operator, operands, **options)
    expected, graph = expected_of(model, inputs), load(model)
    verify(graph)
    assert_same(interpret(graph, inputs), expected)
    compiled = ipusim.compile(model, target=SMALL)
    for mode in ("buffers", "tiles"):
        assert_same(compiled.run(inputs, mode=mode), expected)


def test_every_converter_has_a_case():
    ours = {
        operator
        for (domain, operator), [newest, *_] in CONVERTERS.items()
        if not domain and not newest.function.__module__.endswith(TESTED_APART)
    }
    assert ours <= {each.values[0] for each in CASES}


@pytest.mark.parametrize(
    ("operator", "operands", "options", "expected"),
    [
        ("Add", [f(2, 3, 4), f(3)], {"broadcast": 1, "axis": 1}, lambda x, y: x + y[:, None]),
        ("Pow", [f(2, 3) ** 2, f(2)], {"broadcast": 1, "axis": 0}, lambda x, y: x ** y[:, None]),
        ("Less", [f(2, 3), f(3)], {"broadcast": 1}, np.less),
        ("PRelu", [f(2, 3, 3), f(3)], {}, lambda x, slope: np.where(x < 0, x * slope[:, None], x)),
        ("Gemm", [f(2, 3), f(3, 4), f(4)], {"broadcast": 1}, lambda x, w, bias: x @ w + bias),
        ("Dropout", [f(9)], {"is_test": 1}, lambda x: x),
        ("Upsample", [f(1, 1, 2, 2)], {"height_scale": 2.0, "width_scale": 1.0}, lambda x: x.repeat(2, 2)),
    ],
)
def test_opset_6(operator, operands, options, expected):
    model, inputs = one_node(operator, operands, opset=6, **options)
    assert_same(interpret(load(model, training=True), inputs), {"y0": expected(*operands)})


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_padding_may_be_wider_than_the_tensor(mode):
    model, inputs = one_node("Pad", [x := f(3), [7, 9]], mode=mode)
    assert_same(interpret(load(model), inputs), {"y0": np.pad(x, (7, 9), mode)})


def test_a_crop_may_reach_into_the_padding():
    model, inputs = one_node("Pad", [f(2), [-3, 2], 7.0])
    assert interpret(load(model), inputs)["y0"].tolist() == [7]


def test_log_sum_exp_does_not_overflow_half():
    model, inputs = one_node("ReduceLogSumExp", [np.zeros(70_000, np.float16)])
    assert interpret(load(model), inputs)["y0"] == pytest.approx(np.log(70_000), 1e-3)


def test_a_gather_at_regular_known_indices_is_free():
    assert op_counts(load(one_node("Gather", [f(9, 2), [[1, 3], [5, 7]]])[0])) == {}


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_does_not_read_the_next_row(index):
    model, inputs = one_node("GatherElements", [f(3, 3), np.array([[0], [index]])], axis=1)
    with pytest.raises(Error, match=f"index {index} is out of range for an axis of 3"):
        interpret(load(model), inputs)


@pytest.mark.parametrize(
    ("operator", "operands", "options"),
    [
        case("Add", f(2), f(3)),
        case("Add", f(2), i(2)),
        case("Add", f(2)),
        case("Add", None, f(2)),
        case("Concat", f(2), None, f(2), axis=0),
        case("Concat", f(2), f(2)),
        case("Relu", f(2), alpha=1.0),
        case("Gemm", i(2, 2), i(2, 2), alpha=0.5),
        case("Softmax", f(2), axis=1),
        case("Softmax", f(2), axis="last"),
        case("Reshape", f(6), [4, -1]),
        case("Reshape", f(6), [2.0, 3.0]),
        case("Squeeze", f(2, 1), [0]),
        case("Split", f(5), [1, 1], outputs=2),
        case("Slice", f(5), [0], [1], [0], [0]),
        case("Gather", f(5), [5]),
        case("Range", 0, 10**12, 1),
        case("Cast", f(2), to=TensorProto.STRING),
        case("Conv", f(1, 2, 5), f(1, 2, 3), strides=[0]),
        case("MaxPool", f(1, 2, 5), kernel_shape=[2], outputs=3),
        case("Einsum", f(2, 3), f(4, 2), equation="ij,jk->ik"),
        case("Einsum", f(2, 3), equation="ij->ii"),
        case("TopK", f(3), [4], outputs=2),
        case("NonZero", f(3)),
        case("Resize", f(2, 2), None, [1.0, 1e12]),
        case("LSTM", f(2, 1, 3), f(1, 8, 3), f(1, 8, 3), hidden_size=2),
        case("Attention", f(2, 3), opset=23),
    ],
)
def test_a_malformed_node_is_refused_by_name(operator, operands, options):
    with pytest.raises(Error, match=rf"^node 'node' \({operator}\): (?!node)"):
        load(one_node(operator, operands, **options)[0])


def test_running_statistics_are_updated_only_by_training():
    norm = one_node("BatchNormalization", [f(8, 2), *[[1.0, 1.0]] * 4], training_mode=1, outputs=3)[0]
    assert "RunningAverage" not in op_counts(load(norm))
    assert op_counts(load(norm, training=True))["RunningAverage"] == 2


def test_a_shape_that_only_a_run_would_know_names_the_input():
    with pytest.raises(Error, match="depends on the values of input 'x1'"):
        load(one_node("Reshape", [f(6), np.array([2, 3])])[0])


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_stops_the_run(label):
    model, inputs = one_node("SoftmaxCrossEntropyLoss", [f(2, 3), np.array([-100, label])], ignore_index=-100)
    with pytest.raises(Error, match=f"label {label} is out of range for 3 classes"):
        ipusim.compile(model, target=SMALL).run(inputs)


def test_look_ups_within_rows_do_not_send_every_index_to_every_tile():
    model, _ = one_node("GatherElements", [table := f(3072, 64), indices := i(3072, 64)], axis=1)
    needed = np.sum(ipusim.compile(model).profile().to_dict()["tiles"]["peak_bytes"])
    idle = np.sum(ipusim.compile(one_node("Neg", [f(1)])[0]).profile().to_dict()["tiles"]["peak_bytes"])
    assert needed - idle < 4 * (table.nbytes + indices.nbytes)

"""Small ONNX models for tests, and onnxruntime as their oracle."""

from collections import Counter

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from ipusim import Target
from ipusim.onnx_io import load_model
from tests.support.passes import run_stretch

SMALL = Target.load("gc200", tiles=8)


def parse(text, opset=20, **initialisers):
    """A model from ONNX's text form, such as "(float[2] x) => (float[2] y) { y = Relu(x) }"."""
    more = ', "ai.graphcore" : 1' * ("ai.graphcore" in text)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{more}]> main {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), n) for n, a in initialisers.items())
    return model


def one_node(operator, operands, opset=20, outputs=1, **attributes):
    """A model and its inputs. An array is an input, a list or a number an initialiser, and None left out."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(operands)]
    inputs = {name: x for name, x in zip(names, operands, strict=True) if isinstance(x, np.ndarray)}
    stored = {
        name: np.array(x) for name, x in zip(names, operands, strict=True) if name and name not in inputs
    }
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, "node", **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [
            numpy_helper.from_array(x.astype(np.float32) if x.dtype == np.float64 else x, name)
            for name, x in stored.items()
        ],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), inputs


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def run_onnxruntime(model, inputs):
    session = onnxruntime_session(model)
    return dict(zip([y.name for y in session.get_outputs()], session.run(None, inputs), strict=True))


def load(model, dims=None, shapes=None, training=False):
    return load_model(model, dims=dims or {}, shapes=shapes or {}, training=training)


def cleaned(graph):
    run_stretch(graph, "ConstantFolding", "Prune")
    return graph


def op_counts(graph, views=False):
    return dict(Counter(node.op.type for node in graph if views or not node.op.is_view))


def random_inputs(graph, seed=0):
    """Normal floats, and integers and bools that are 0 or 1."""
    random = np.random.default_rng(seed)
    return {
        x.name: np.asarray(
            random.standard_normal(x.shape) if x.dtype.kind == "f" else random.integers(2, size=x.shape),
            x.dtype,
        )
        for x in graph.inputs
    }


def assert_same(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, tolerance, tolerance, err_msg=name, strict=True)

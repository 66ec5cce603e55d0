"""Models and tile programs with one fault planted in each, and a switch that takes it out."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import ipusim
from ipusim import tile, tilelib

HOSTILE = ["</script><img src=x onerror=alert(1)>", "=1+1", "[bold]"]


def model(nodes, inputs, **weights):
    """Each node is (name, operator, operands), then any attributes. The last is returned."""
    graph = helper.make_graph(
        [helper.make_node(op, operands, [name], name, **dict(*rest)) for name, op, operands, *rest in nodes],
        "planted",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [onnx.ValueInfoProto(name=nodes[-1][0])],
        [numpy_helper.from_array(_stored(x), name) for name, x in weights.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape) / shape[0] ** 0.5


def mlp(widths, batch, names=None):
    names = names or [f"layer{n}/fc" for n in range(len(widths) - 1)]
    nodes, stored, x = [], {}, "x"
    for n, name in enumerate(names):
        stored[f"w{n}"] = weights(widths[n], widths[n + 1])
        nodes += [(name, "MatMul", [x, f"w{n}"]), (x := f"layer{n}/tanh", "Tanh", [name])]
    return model(nodes, {"x": [batch, widths[0]]}, **stored)


def pipelined(model, **options):
    training = {"loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.SGD(lr=0.1, momentum=0.9)}
    return ipusim.compile(model, **training | {"ipus": 2, "pipeline": True, "accumulation": 16} | options)


def transposed_before_matmul(planted, n=512):
    turn = [("turn", "Transpose", ["relu"])] * planted
    nodes = [("relu", "Relu", ["x"]), *turn, ("product", "MatMul", ["turn" if planted else "relu", "w"])]
    return model(nodes, {"x": [n, n]}, w=weights(n, n))


def spelt_out_gelu(cube="Pow"):
    cubing = [("gelu/cube", "Pow", ["x", "three"])]
    if cube == "Mul":
        cubing = [("gelu/square", "Mul", ["x", "x"]), ("gelu/cube", "Mul", ["gelu/square", "x"])]
    nodes = [
        *cubing,
        ("gelu/scaled", "Mul", ["gelu/cube", "a"]),
        ("gelu/sum", "Add", ["x", "gelu/scaled"]),
        ("gelu/inner", "Mul", ["gelu/sum", "b"]),
        ("gelu/tanh", "Tanh", ["gelu/inner"]),
        ("gelu/gate", "Add", ["gelu/tanh", "one"]),
        ("gelu/half", "Mul", ["x", "half"]),
        ("y", "Mul", ["gelu/half", "gelu/gate"]),
    ]
    return model(nodes, {"x": [2, 4]}, three=3, a=0.044715, b=(2 / np.pi) ** 0.5, one=1, half=0.5)


def on_one_tile(planted, size=32_768, target="gc200"):
    g = tile.Graph(target)
    x = g.variable(np.float32, [size], "x")
    g.set_tile_mapping(x, 3) if planted else g.map_linearly(x)
    g.append(tile.StreamIn(g.stream("in", np.float32, [size]), x))
    y = tilelib.map(g, np.tanh, x, name="tanh")
    g.append(tile.StreamOut(tilelib.reduce(g, y, (0,), "add", name="sum"), g.stream("out", np.float32, [1])))
    return ipusim.Profile.of(g)


def copied_before_matmul(planted, n=512):
    g = tile.Graph("gc200")
    a = g.variable(np.float32, [n, n], "a", initial=0)
    if planted:
        g.map_linearly(a)
        turned = g.variable(np.float32, [n, n], "turned")
        g.append(tile.Copy(a, a := turned.transpose()))
    tilelib.matmul(g, a, g.variable(np.float32, [n, n], "b", initial=0), name="product")
    return ipusim.Profile.of(g)


def _stored(x):
    return x if isinstance(x, np.ndarray) and x.dtype == np.int64 else np.asarray(x, np.float32)

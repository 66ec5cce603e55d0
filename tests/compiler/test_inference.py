"""Whole compilations of small ONNX models: both modes against onnxruntime, and the bytes that they move."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ipusim
from tests.support.onnx_models import parse, run_onnxruntime
from tests.support.tiles import assert_bytes_charged, random_shape, small_integers

EXACT = ["Add", "Sub", "Max", "Relu", "Neg", "MatMul", "Conv", "MaxPool", "ReduceSum", "ReduceMax", "Gather"]
VIEWS = ["Reshape", "Transpose", "Slice", "Concat", "Expand", "Pad"]
ROUNDING = ["Tanh", "Gelu", "Softmax", "LayerNormalization", "AveragePool", "ReduceMean"]


class RandomModel:
    """Grows a graph a node at a time, each on some earlier tensor."""

    def __init__(self, random, operators, length):
        self.random, self.nodes, self.stored = random, [], []
        shape = tuple(random.integers(1, 9, random.integers(2, 5)).tolist())
        self.inputs, self.shapes = {"x": small_integers(random, shape)}, {"x": shape}
        for _ in range(length):
            x = list(self.shapes)[-int(random.choice([1, 1, 1, len(self.shapes), len(self.shapes) // 2]))]
            self.grow(str(random.choice(operators)), x, self.shapes[x])

    def constant(self, array):
        self.stored.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.stored)}"))
        return self.stored[-1].name

    def weight(self, *shape):
        return self.constant(self.random.integers(-1, 2, shape).astype(np.float32))

    def add(self, operator, inputs, shape, **attributes):
        self.nodes.append(helper.make_node(operator, inputs, [f"t{len(self.nodes)}"], **attributes))
        self.shapes[self.nodes[-1].output[0]] = tuple(map(int, shape))

    def grow(self, operator, x, shape):
        random, rank = self.random, len(shape)
        axis, n = int(random.integers(rank)), int(random.integers(1, 12))

        def with_extent(extent):
            return (*shape[:axis], extent, *shape[axis + 1 :])

        match operator:
            case "Add" | "Sub" | "Max":
                alike = [name for name, each in self.shapes.items() if each == shape and name != x]
                self.add(operator, [x, alike[-1] if alike else self.weight(*shape[axis:])], shape)
            case "MatMul":
                self.add(operator, [x, self.weight(shape[-1], n)], (*shape[:-1], n))
            case "Conv" if rank > 2:
                kernel = self.weight(n, shape[1], *[3] * (rank - 2))
                self.add(operator, [x, kernel], (shape[0], n, *shape[2:]), pads=[1] * 2 * (rank - 2))
            case "MaxPool" | "AveragePool" if rank > 2:
                window = {"kernel_shape": [3] * (rank - 2), "pads": [1] * 2 * (rank - 2)}
                halved = (*shape[:2], *((each + 1) // 2 for each in shape[2:]))
                self.add(operator, [x], halved, strides=[2] * (rank - 2), **window)
            case "ReduceSum" | "ReduceMax" | "ReduceMean":
                self.add(operator, [x, self.constant([axis])], with_extent(1))
            case "Gather":
                indices = self.inputs[f"i{len(self.nodes)}"] = random.integers(shape[axis], size=n)
                self.add(operator, [x, list(self.inputs)[-1]], with_extent(len(indices)), axis=axis)
            case "Reshape" if len(other := random_shape(random, int(np.prod(shape)))) > 1:
                self.add(operator, [x, self.constant(other)], other)
            case "Transpose":
                perm = random.permutation(rank).tolist()
                self.add(operator, [x], [shape[each] for each in perm], perm=perm)
            case "Slice":
                start, step = int(random.integers(shape[axis])), int(random.integers(1, 3))
                bounds = [self.constant([each]) for each in (start, 2**63 - 1, axis, step)]
                self.add(operator, [x, *bounds], with_extent(len(range(start, shape[axis], step))))
            case "Concat":
                self.add(operator, [x, self.weight(*shape), x], with_extent(3 * shape[axis]), axis=axis)
            case "Expand" if shape[axis] == 1:
                self.add(operator, [x, self.constant(with_extent(n))], with_extent(n))
            case "Pad":
                pads = [self.constant([1, 2]), "", self.constant([axis])]
                self.add(operator, [x, *pads], with_extent(shape[axis] + 3))
            case "Softmax":
                self.add(operator, [x], shape, axis=axis)
            case "LayerNormalization":
                self.add(operator, [x, self.weight(shape[-1]), self.weight(shape[-1])], shape, epsilon=0.1)
            case "Relu" | "Neg" | "Tanh" | "Gelu":
                self.add(operator, [x], shape)
            case _:
                self.add("Abs", [x], shape)

    def proto(self):
        read = {name for node in self.nodes for name in node.input}
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.shapes if name not in read]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.stored)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


@pytest.mark.parametrize("tiles", [1, 4, 7, 64])
@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed, tiles):
    exact = seed % 2
    drawn = RandomModel(np.random.default_rng([seed, tiles]), EXACT + VIEWS + ROUNDING * (not exact) * 2, 9)
    expected = run_onnxruntime(drawn.proto(), drawn.inputs)
    model = ipusim.compile(drawn.proto(), target=ipusim.Target.load("gc200", tiles=tiles))
    for mode in ("buffers", "tiles"):
        for name, result in model.run(drawn.inputs, mode=mode).items():
            tolerance = 0 if exact else 1e-5 * max(1, np.abs(expected[name]).max())
            np.testing.assert_allclose(result, expected[name], 0, tolerance, strict=True)
    assert_bytes_charged(model._engine, model.profile())


def test_profiling_needs_no_weight_file(tmp_path):
    """Even the index table is in the file."""
    random = np.random.default_rng(0)
    model = parse(
        "(float[4, 64] x) => (y) { rows = Gather(table, order)  y = MatMul(x, rows) }",
        table=random.standard_normal((500, 32), np.float32),
        order=random.integers(500, size=64),
    )
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    with_weights = ipusim.compile(path).profile().to_dict()
    (tmp_path / "weights.bin").unlink()
    without = ipusim.compile(path)
    assert without.profile().to_dict() == with_weights
    with pytest.raises(ipusim.Error, match=r"weights\.bin"):
        without.run(without.sample_inputs())


@pytest.mark.parametrize("mode", ["buffers", "tiles"])
def test_a_model_that_does_not_fit_runs_with_a_warning(mode):
    weight = small_integers(np.random.default_rng(0), (128, 128))
    source = parse("(float[2, 128] x) => (y) { y = MatMul(x, w) }", w=weight)
    model = ipusim.compile(source, target=ipusim.Target.load("gc200", tiles=2, tile_bytes=16384))
    x = np.ones((2, 128), np.float32)
    with pytest.warns(ipusim.SimulationWarning, match="would not fit"):
        np.testing.assert_array_equal(model.run({"x": x}, mode=mode)["y"], x @ weight)


@pytest.mark.parametrize("optimizer", [None, ipusim.optim.AdamW()], ids=["inference", "training"])
@pytest.mark.parametrize("precision", ["float", "half"])
def test_a_warm_run_allocates_nothing_large(precision, optimizer):
    model = ipusim.compile("example:mlp", dims={"batch": 8}, precision=precision, optimizer=optimizer)
    inputs = model.sample_inputs()
    model.run(inputs)
    tracemalloc.start()
    model.run(inputs)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 784 * 512 // 4  # an eighth of the first weight in half

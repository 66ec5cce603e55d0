"""Small models to train, and an interpreter of training graphs that keeps state and runs replicas in step."""

import re
from dataclasses import replace

import numpy as np

from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.compiler.optimizing import Hyperparameters
from ipusim.compiler.options import Options
from ipusim.compiler.training import current_weights
from ipusim.engine import Engine
from ipusim.ir import Builder, Context, Role, Type
from ipusim.optim.losses import CrossEntropy
from ipusim.opx import Defaults, Lowering
from ipusim.opx.program import lower
from ipusim.passes.schedule import schedule
from ipusim.target import Target
from tests.support.passes import run_stretch


class Machine:
    """Runs ops' references. Views alias and updates write in place, so a wrong order gives wrong values.

    Updates run as early as the constraints allow, which is the order most likely to expose a missing one.
    """

    def __init__(self, graph, replicas=1):
        self.graph = graph
        stored = [x for x in graph.values.values() if x.data]
        self.arrays = [{x: np.array(x.data.load(), x.dtype) for x in stored} for _ in range(replicas)]
        self.order = graph.sorted(key=lambda node: (node.op.updates is None, -node.id))

    def read(self, name, replica=0):
        return np.array(self.arrays[replica][self.graph.values[name]])

    def write(self, values):
        for arrays in self.arrays:
            for name, contents in values.items():
                arrays[self.graph.values[name]][...] = contents

    def step(self, *micro_batches):
        """A micro-batch is a dict of inputs, or a list of one for each replica. Returns the outputs."""
        grid = [batch if isinstance(batch, list) else [batch] for batch in micro_batches]
        fed = {name: np.array([[each[name] for each in row] for row in grid]) for name in grid[0][0]}
        fed |= {x.name: x.host_formula(fed) for x in self.graph.inputs if x.host_formula}
        for index in range(len(grid)):
            for replica, arrays in enumerate(self.arrays):
                arrays.update({x: np.array(fed[x.name][index, replica], x.dtype) for x in self.graph.inputs})
            self._run(Context.NORMAL)
        self._run(Context.ACCUMULATE_OUTER)
        return {name: np.array(self.arrays[0][y]) for name, y in self.graph.outputs.items()}

    def _run(self, context):
        for node in self.order:
            if node.settings.context is not context:
                continue
            operands = [[arrays[x] for x in node.inputs] for arrays in self.arrays]
            with np.errstate(all="ignore"):
                if isinstance(node.op, ops.ReplicatedAllReduce):
                    combined = (np.mean if node.op.mean else np.sum)([x for (x,) in operands], axis=0)
                    results = [np.array(combined) for _ in operands]
                else:
                    results = [node.op.reference(*each) for each in operands]
            for arrays, inputs, result in zip(self.arrays, operands, results, strict=True):
                result = result if isinstance(result, tuple) else (result,)
                if node.op.updates is not None:
                    inputs[node.op.updates][...] = result[0]
                    result = (inputs[node.op.updates], *result[1:])
                for y, array in zip(node.outputs, result, strict=True):
                    arrays[y] = np.asarray(array)
                    assert (arrays[y].dtype, arrays[y].shape) == (y.dtype, y.shape), node


class Trainer(Machine):
    """A graph after the training passes alone."""

    def __init__(self, graph, last=None, disabled=(), **options):
        self.options = Options(**options)
        model = Model.as_marked(graph)
        run_stretch(graph, "DeclareState", "SelectWeights", (), self.options, model)
        run_stretch(graph, "RandomSetup", last or "UpdateOrdering", disabled, self.options, model)
        self.hyperparameters = Hyperparameters(graph, self.options)
        super().__init__(graph, self.options.replicas)

    def weights(self):
        return current_weights(self.graph, self.read)

    def set(self, **changes):
        self.write(self.hyperparameters.set(**changes))

    def update(self, batch):
        """One update from arrays whose first axis is dealt out to the micro-batches and replicas."""
        a, r = self.options.accumulation, self.options.replicas
        dealt = {name: x.reshape(a, r, -1, *x.shape[1:]) for name, x in batch.items()}
        return self.step(
            *([{name: x[i, j] for name, x in dealt.items()} for j in range(r)] for i in range(a))
        )


def initial_weights(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"w1": (5, 6), "b1": (6,), "w2": (6, 3)}
    return {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def batches(count, rows=8):
    random = np.random.default_rng(1)
    return [
        {"x": random.normal(size=(rows, 5)).astype(np.float32), "labels": random.integers(3, size=rows)}
        for _ in range(count)
    ]


def mlp(rows=8, dtype=np.float32):
    """logits = tanh(x @ w1 + b1) @ w2"""
    b = Builder()
    x = b.input("x", Type(np.dtype(dtype), (rows, 5)))
    w1, b1, w2 = (b.initializer(name, w.astype(dtype)) for name, w in initial_weights().items())
    hidden = b(ops.Tanh(), b(ops.Add(), b.named("first")(ops.MatMul(), x, w1), b1), output="hidden")
    return b.finish(b.named("second")(ops.MatMul(), hidden, w2, output="logits"))


def train(optimizer, accumulation=1, replicas=1, dtype=np.float32, **options):
    """A trainer of the MLP whose every update takes 8 rows."""
    graph = mlp(8 // (accumulation * replicas), dtype)
    return Trainer(
        graph,
        loss=CrossEntropy(),
        optimizer=optimizer,
        accumulation=accumulation,
        replicas=replicas,
        **options,
    )


def mlp_onnx(rows=8):
    from onnx import TensorProto, helper, numpy_helper

    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["product"], "first"),
        helper.make_node("Add", ["product", "b1"], ["biased"]),
        helper.make_node("Tanh", ["biased"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "w2"], ["logits"], "second"),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, (rows, 5))
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, (rows, 3))
    weights = [numpy_helper.from_array(w, name) for name, w in initial_weights().items()]
    graph = helper.make_graph(nodes, "mlp", [x], [logits], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def mlp_gradients(weights, batch):
    """Of the mean cross-entropy, worked out by hand in float64."""
    w1, b1, w2 = (np.asarray(weights[name], float) for name in ("w1", "b1", "w2"))
    hidden = np.tanh(batch["x"] @ w1 + b1)
    powers = np.exp(hidden @ w2)
    dlogits = (powers / powers.sum(1, keepdims=True) - np.eye(3)[batch["labels"]]) / len(hidden)
    dsum = dlogits @ w2.T * (1 - hidden**2)
    return {"w1": batch["x"].T @ dsum, "b1": dsum.sum(0), "w2": hidden.T @ dlogits}


def assert_weights(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


def add_with_scalars(b, kind, *inputs, guard=None, **attributes):
    """A node of an op whose scalars are given as numbers or as values. Its output is `out`."""
    op, scalars = kind.taking(**attributes)
    guards = [] if guard is None else [guard]
    return b.node(replace(op, guarded=bool(guards)), *inputs, *scalars, *guards, outputs=["out"])


def nodes_of(graph, kind):
    return [node for node in graph.sorted() if type(node.op) is kind]


def printed_nodes(graph):
    """The lines of the printed graph that are nodes."""
    stored = {role.value for role in (Role.VARIABLE, Role.CONSTANT)}
    lines = [line.strip() for line in str(graph).splitlines() if " = " in line]
    return [line for line in lines if line.split(" = ")[1].split("(")[0] not in stored]


class Lowered:
    """A graph lowered as it stands, with no passes, onto a few tiles."""

    def __init__(self, graph, tiles=8, mapped=()):
        schedule(graph)
        self.graph = graph
        self.g = Lowering(Target.load("gc200", tiles=tiles), 1, 1, Defaults())
        for value, tile in mapped:
            self.g.set_tile_mapping(self.g.tensor(value), tile)
        lower(self.g, graph, {}, iterations=1, accumulation=1)
        self.engine = Engine(self.g)

    def run(self, inputs=None, mode="buffers"):
        return {name.removesuffix(":out"): y for name, y in self.engine.run(inputs, mode=mode).items()}

    def read(self, name):
        return self.engine.read(self.g.tensors[self.graph.values[name]])

    def steps(self):
        """The name and the call of each compute set."""
        return re.findall(r"execute (.*?) on \d+ tiles", str(self.g.program))

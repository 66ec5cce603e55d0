"""Small ONNX networks to spread over IPUs: written by hand, or drawn at random."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import ipusim
from ipusim import tile
from ipusim.ir import Builder, Data, Graph, Type, verify
from ipusim.opx import Defaults, Lowering
from ipusim.opx.program import OPTIMIZER_FROM_HOST, lower
from ipusim.passes.schedule import schedule
from ipusim.tile.liveness import analyse
from ipusim.tile.program import accesses

WIDTH = 4
PAIR = Type(np.dtype(np.float32), (2,))
TINY = ipusim.Target.load("gc200", tiles=3)


class Net:
    """Every tensor is [rows, width] unless a node says otherwise. A node is named after its output."""

    def __init__(self, rows=2, width=WIDTH, seed=0):
        self.rows, self.width, self.random = rows, width, np.random.default_rng(seed)
        self.nodes, self.inputs, self.stored, self.attributes = [], [], [], {}

    def input(self, name="x"):
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, (self.rows, self.width)))
        return name

    def constant(self, name, contents):
        self.stored.append(numpy_helper.from_array(np.asarray(contents), name))
        return name

    def weight(self, name, *shape):
        shape = shape or (self.width, self.width)
        return self.constant(name, self.random.normal(0, shape[0] ** -0.5, shape).astype(np.float32))

    def on(self, ipu, stage=None):
        """Give the nodes that follow PopART's attributes."""
        given = {"__ipu_number": ipu, "__pipeline_stage": stage}
        self.attributes = {name: number for name, number in given.items() if number is not None}
        return self

    def __call__(self, operator, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes, **self.attributes))
        return name

    def layer(self, name, x, weight=None):
        return self("Tanh", f"{name}_out", self("MatMul", name, x, weight or self.weight(f"{name}_w")))

    def model(self, *outputs):
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def chain(layers=3, **sizes):
    """x -> l0 -> l0_out -> l1 -> ..."""
    net = Net(**sizes)
    x = net.input()
    for index in range(layers):
        x = net.layer(f"l{index}", x)
    return net.model(x)


def tied(between=1, **sizes):
    """The first and the last layer share the weight `w`."""
    net = Net(**sizes)
    x = net.layer("l0", net.input(), net.weight("w"))
    for index in range(between):
        x = net.layer(f"l{index + 1}", x)
    return net.model(net.layer(f"l{between + 1}", x, net("Transpose", "wt", "w")))


def random_net(random, layers, training=True):
    """Returns the net, its output, and the first node of each layer. Layers read any earlier tensor."""
    net = Net(seed=random.integers(2**32))
    seen, weights, firsts = [net.input()], [], []
    for index in range(layers):
        name, x = f"n{index}", seen[-1]
        if weights and random.random() < 0.2:
            w = random.choice(weights)
            w = net("Transpose", f"{name}_wt", w) if random.random() < 0.5 else w
        else:
            weights.append(w := net.weight(f"w{index}"))
        firsts.append(x := net("MatMul", name, x, w))
        for step in range(random.integers(1, 4)):
            x = _random_node(net, random, f"{name}_{step}", x, seen, training)
        seen.append(x)
    return net, seen[-1], firsts


def _random_node(net, random, name, x, seen, training):
    kinds = ["Tanh", "Sigmoid", "Softmax", "Add", "Add", "Mul"]
    kinds += ["bias", "norm", "turn", "swap", "input", "scale"]
    match kind := random.choice([*kinds, *["dropout", "batch"] * training]):
        case "Add" | "Mul":
            return net(kind, name, *random.permutation([x, random.choice(seen)]))
        case "bias":
            return net("Add", name, x, net.weight(f"{name}_b", WIDTH))
        case "norm":
            affine = (net.weight(f"{name}_{part}", WIDTH) for part in "gb")
            return net("LayerNormalization", name, x, *affine, epsilon=0.1)
        case "turn":
            return net(
                "Reshape", name, net("Transpose", f"{name}_t", x), net.constant(f"{name}_s", [-1, WIDTH])
            )
        case "swap":
            halves = [
                net(
                    "Slice",
                    f"{name}_{i}",
                    y,
                    *(net.constant(f"{name}_{i}{j}", [n]) for j, n in enumerate(span)),
                )
                for i, (y, span) in enumerate([(x, (2, 4, 1)), (random.choice(seen), (0, 2, 1))])
            ]
            return net("Concat", name, *halves, axis=1)
        case "batch":
            statistics = [net.constant(f"{name}_{part}", np.ones(WIDTH, np.float32)) for part in "gbmv"]
            net("BatchNormalization", name, x, *statistics, epsilon=0.1, training_mode=1)
            net.nodes[-1].output.extend([f"{name}_mean", f"{name}_variance"])
            return name
        case "input":
            return net("Add", name, x, net.input(f"{name}_in"))
        case "scale":
            return net("Mul", name, x, net("Exp", f"{name}_e", net.weight(f"{name}_k", WIDTH)))
        case "dropout":
            ratio, training = net.constant(f"{name}_r", np.float32(0.3)), net.constant(f"{name}_on", True)
            return net("Dropout", name, x, ratio, training)
    return net(kind, name, x)


def trainer(model, **options):
    defaults = {"target": TINY, "loss": ipusim.MeanSquaredError(), "optimizer": ipusim.optim.SGD(0.1)}
    return ipusim.compile(model, **defaults | options)


def lines(compiled, op):
    """The printed nodes of one op type."""
    graph = getattr(compiled, "graph", compiled)
    return [line.strip() for line in str(graph).splitlines() if f" = {op}(" in line]


def assert_same_run(actual, expected, modes=("buffers", "tiles")):
    """A run in each engine, one after the other, gives the same results, and leaves the same weights."""
    for seed, mode in enumerate(modes):
        inputs = expected.sample_inputs(seed)
        _assert_close(actual.run(inputs, mode=mode), expected.run(inputs))
        if "VarUpdate" in str(expected.graph):
            _assert_close(actual.weights(), expected.weights())


def _assert_close(actual, expected):
    for name, array in expected.items():
        assert np.isfinite(array).all()
        np.testing.assert_allclose(actual[name], array, 2e-5, 2e-5, err_msg=name, strict=True)


class Placed:
    """A graph in the IR, built node by node on chosen IPUs, and run without any other pass."""

    def __init__(self, name="main"):
        self.graph = Graph(name)
        self.b = Builder(self.graph)

    def on(self, ipu, **settings):
        return self.b.with_settings(ipu=ipu, **settings)

    def input(self, name):
        return self.b.input(name, PAIR)

    def variable(self, name):
        return self.b.variable(name, PAIR, Data.of(np.float32([1, 2])))

    def copies(self):
        return lines(self.graph, "IpuCopy")

    def run(self, *outputs, accumulation=1, **inputs):
        """The outputs as lists, on which both engines must agree."""
        self.b.finish(*outputs)
        for graph in (*self.graph.subgraphs(), self.graph):
            verify(graph)
            schedule(graph)
        self.g = Lowering(TINY, 4, 1, Defaults())
        lower(self.g, self.graph, {}, 1, accumulation)
        results = []
        for mode in ("buffers", "tiles"):
            engine = ipusim.Engine(self.g)
            engine.run(mode=mode, program=OPTIMIZER_FROM_HOST)
            streams = engine.run(inputs, mode=mode)
            results.append([streams[f"{y.name}:out"].tolist() for y in outputs])
        assert results[0] == results[1]
        assert_only_copies_cross(self.g)
        return results[0]


def assert_only_copies_cross(g):
    """No step but a copy with a reason touches two IPUs. Both engines would quietly serve any other."""
    for code, frame, origin in analyse(g).steps:
        if not isinstance(step := frame.own(code), tile.Call | tile.If):
            held = (x.layout.elements.tiles() // g.target.tiles for x, _ in accesses(step))
            if len({int(ipu) for ipus in held for ipu in ipus}) > 1:
                assert isinstance(step, tile.Copy) and step.reason, origin
                assert origin.type in ("IpuCopy", "Call"), origin

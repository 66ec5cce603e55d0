"""Random ops and small models, and the changes to a job that should not make it much slower."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import ipusim
from ipusim import optim


class Network:
    """Tensors have the batch as their first axis."""

    def __init__(self, random):
        self.random, self.nodes, self.inputs, self.stored, self.words = random, [], [], [], []

    def size(self, low, high):
        return int(math.exp(self.random.uniform(math.log(low), math.log(high + 1))))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def input(self, *shape, dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", dtype, ["batch", *shape]))
        self.words.append(f"[b, {', '.join(map(str, shape))}]")
        return self.inputs[-1].name

    def constant(self, contents):
        self.stored.append(numpy_helper.from_array(contents, f"w{len(self.stored)}"))
        return self.stored[-1].name

    def weight(self, *shape):
        self.words.append(str(list(shape)))
        return self.constant(np.full(shape, 0.5, np.float32))

    def __call__(self, operator, *inputs, **attributes):
        name = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        self.words.append(f"{operator}{attributes or ''}")
        return name

    def dense(self, x, inputs, outputs):
        return self("Add", self("MatMul", x, self.weight(inputs, outputs)), self.weight(outputs))

    def conv(self, x, inputs, outputs, taps, stride=1, groups=1):
        w = self.weight(outputs, inputs // groups, taps, taps)
        return self("Conv", x, w, pads=[taps // 2] * 4, strides=[stride] * 2, group=groups)

    def layer_norm(self, x, width):
        return self("LayerNormalization", x, self.weight(width), self.weight(width))

    def model(self, y):
        results = [helper.make_tensor_value_info(y, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def elementwise(net):
    shape = [net.size(2, 200) for _ in range(net.pick(1, 2))]
    x = net.input(*shape)
    if operator := net.pick("Add", "Mul", "Pow", None, None, None):
        return net(operator, x, net.input(*shape) if net.pick(0, 1) else net.weight(shape[-1]))
    return net(net.pick("Relu", "Exp", "Log", "Tanh", "Sigmoid", "Gelu", "Erf", "Sin", "Tan", "Abs"), x)


def reduction(net):
    shape = [net.size(2, (0, 20_000, 400, 64)[rank]) for rank in [net.pick(1, 2, 3)] for _ in range(rank)]
    axes = np.sort(net.random.choice(len(shape) + 1, net.size(1, len(shape) + 1), replace=False))
    x = net.input(*shape)
    net.words.append(f"over {axes}")
    return net(net.pick("ReduceSum", "ReduceMean", "ReduceMax"), x, net.constant(axes))


def pool(net):
    side = net.size(4, 64)
    x, taps = net.input(net.size(1, 128), side, side), net.pick(2, 3, side)
    if net.pick(0, 0, 1):
        return net(net.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    window = {"kernel_shape": [taps] * 2, "strides": [net.pick(1, 2)] * 2, "pads": [taps == 3] * 4}
    return (
        net("MaxPool", x, **window)
        if net.pick(0, 1)
        else net("AveragePool", x, count_include_pad=1, **window)
    )


def norm(net):
    rows, width = net.size(2, 128), net.size(8, 1024)
    if net.pick(0, 1):
        return net.layer_norm(net.input(rows, width), width)
    return net("InstanceNormalization", net.input(rows, width), net.weight(rows), net.weight(rows))


def softmax(net):
    x = net.input(net.size(1, 128), net.size(2, 2048))
    return net(net.pick("Softmax", "LogSoftmax"), x, axis=net.pick(-1, -1, 1))


def gather(net):
    indices = net.input(net.size(1, 128), dtype=TensorProto.INT64)
    return net("Gather", net.weight(net.size(16, 8000), net.size(8, 256)), indices)


def matmul(net):
    inputs = net.size(8, 1024)
    return net("MatMul", net.input(net.size(1, 128), inputs), net.weight(inputs, net.size(8, 1024)))


def convolution(net):
    side, channels, is_depthwise = net.size(4, 56), net.size(3, 128), net.pick(0, 0, 0, 1)
    outputs, groups = (channels, channels) if is_depthwise else (net.size(4, 128), 1)
    return net.conv(
        net.input(channels, side, side), channels, outputs, net.pick(1, 3), net.pick(1, 2), groups
    )


def perceptron(net):
    inputs, hidden, outputs = net.size(16, 1024), net.size(16, 1024), net.size(4, 256)
    x = net(net.pick("Relu", "Gelu", "Tanh"), net.dense(net.input(inputs), inputs, hidden))
    return net("Softmax", net.dense(x, hidden, outputs))


def convnet(net):
    side, first, second = net.size(8, 48), net.size(8, 64), net.size(8, 128)
    x = net("Relu", net.conv(net.input(3, side, side), 3, first, 3))
    x = net("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = net("GlobalAveragePool", net("Relu", net.conv(x, first, second, 3)))
    return net.dense(net("Flatten", x), second, 10)


def transformer(net):
    length, width = net.size(8, 128), net.size(16, 256)
    x = net.input(length, width)
    q, k, v = (net.dense(x, width, width) for _ in range(3))
    scores = net("Softmax", net("MatMul", q, net("Transpose", k, perm=[0, 2, 1])))
    x = net.layer_norm(net("Add", x, net("MatMul", scores, v)), width)
    return net("Add", x, net.dense(net("Gelu", net.dense(x, width, 4 * width)), 4 * width, width))


OPS = [elementwise, reduction, pool, norm, softmax, gather, matmul, convolution]
MODELS = [perceptron, convnet, transformer]


@dataclass(frozen=True)
class Job:
    kind: object
    seed: int
    trains: bool
    batch: int
    tiles: int
    precision: str
    exchange_bytes_per_cycle: float = 4

    def network(self):
        net = Network(np.random.default_rng([self.seed, 0]))
        y = self.kind(net)
        if self.trains and not any(x.data_type == TensorProto.FLOAT for x in net.stored):
            width = net.inputs[0].type.tensor_type.shape.dim[-1].dim_value
            scaled = helper.make_node("Mul", ["x0", net.weight(width)], ["scaled"])  # something to train
            for node in net.nodes:
                node.input[:] = ["scaled" if name == "x0" else name for name in node.input]
            net.nodes.insert(0, scaled)
        return net, y

    def profile(self):
        net, y = self.network()
        target = ipusim.Target.load(tiles=self.tiles, exchange_bytes_per_cycle=self.exchange_bytes_per_cycle)
        training = {"loss": ipusim.MeanSquaredError(), "optimizer": optim.SGD(0.1)} if self.trains else {}
        options = {"dims": {"batch": self.batch}, "target": target, "precision": self.precision, **training}
        return ipusim.compile(net.model(y), partials=self.precision, **options).profile()

    def __str__(self):
        return f"{' '.join(self.network()[0].words)}: {self!r}"


class Change(NamedTuple):
    name: str
    before: Job
    after: Job
    most: float  # the ratio of their cycles


def changes(kind, seed, trains):
    random = Network(np.random.default_rng([seed, 1]))
    tiles = random.pick(1472, 1472, random.size(64, 1472))
    job = Job(kind, seed, trains, random.size(1, 48), tiles, random.pick("float", "half"))
    more = tiles + random.pick(1, random.size(1, tiles), random.size(tiles // 2, 2 * tiles))
    return [
        Change("more tiles", job, replace(job, tiles=more), 1.05),
        Change("faster exchange", job, replace(job, exchange_bytes_per_cycle=random.pick(5, 8, 16)), 1.05),
        Change("narrower type", replace(job, precision="float"), replace(job, precision="half"), 1.05),
        Change("one more sample", job, replace(job, batch=job.batch + 1), 1.25 * (job.batch + 1) / job.batch),
    ]

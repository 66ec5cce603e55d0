"""Random models with many ways to divide them, and a small transformer of every shape."""

import math
from collections import Counter

import numpy as np

import ipusim
from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.dtypes import FLOAT, INT32
from ipusim.ir import Builder, Type
from ipusim.ops.attention import attention
from ipusim.ops.training_forms import batch_normalization, cross_entropy, dropout

CHIP = ipusim.Target.load("gc200", tiles=4)


class Sketch:
    def __init__(self, seed=0):
        self.b, self.random, self.parameters, self.buffers = Builder(), np.random.default_rng(seed), [], []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def input(self, *shape, dtype=FLOAT):
        return self.b.input(f"x{len(self.b.graph.inputs)}", Type(dtype, shape))

    def weight(self, *shape, scale=None):
        contents = self.random.normal(0, scale or shape[0] ** -0.5, shape).astype(FLOAT)
        self.parameters.append(name := f"w{len(self.parameters)}")
        return self.b.initializer(name, contents)

    def linear(self, x, width):
        b = self.b.named(f"linear{len(self.parameters)}")
        return b(ops.Add(), b(ops.MatMul(), x, self.weight(x.shape[-1], width)), self.weight(width))

    def norm(self, x, axis=-1):
        axis %= x.type.rank
        affine = (self.weight(x.shape[axis], *[1] * (x.type.rank - 1 - axis), scale=1) for _ in range(2))
        return self.b(ops.LayerNormalization((axis,), 0.1), x, *affine)

    def part(self, x, axis, start, stop):
        return self.b(ops.Slice.along(x.shape, axis, range(start, stop)), x)

    def model(self, *outputs):
        """Its loss is the sum of the means of the outputs' squares, unless the last is a number."""
        b, loss = self.b, outputs[-1]
        if loss.shape:
            loss = b.constant(0, FLOAT)
            for y in outputs:
                mean = b(ops.ReduceMean(tuple(range(y.type.rank))), b(ops.Square(), y))
                loss = b(ops.Add(), loss, b(ops.Reshape(()), mean))
        b.graph.outputs = {f"y{index}": y for index, y in enumerate(outputs)} | {"loss": loss}
        return Model(b.graph, parameters=self.parameters, buffers=self.buffers, loss="loss")


def transformer(heads=4, groups=None, fused=None, vocabulary=11, layers=2, ratio=0.0, depth=4):
    """`fused` joins the three projections: "thirds" as GPT-2 does, "heads" as GPT-NeoX, "axis" as ViT."""
    net, groups, width, tokens = Sketch(), groups or heads, heads * depth, 3
    b = net.b

    def by_head(x):
        return b(
            ops.Transpose((0, 2, 1, 3)), b(ops.Reshape((2, tokens, x.type.size // 6 // depth, depth)), x)
        )

    def projections(x):
        widths = [width, groups * depth, groups * depth]
        if not fused:
            return [net.linear(x, each) for each in widths]
        joined = net.linear(x, sum(widths))
        if fused == "thirds":
            edges = np.cumsum([0, *widths]).tolist()
            return [net.part(joined, 2, *edges[i : i + 2]) for i in range(3)]
        shape, axis = ((heads, 3, depth), 3) if fused == "heads" else ((3, heads, depth), 2)
        return [net.part(b(ops.Reshape((2, tokens, *shape)), joined), axis, i, i + 1) for i in range(3)]

    table = net.weight(vocabulary, width, scale=0.5)
    x = b(ops.Gather(0), table, net.input(2, tokens, dtype=INT32))
    for _ in range(layers):
        query, key, value = map(by_head, projections(net.norm(x)))
        mixed = attention(b, query, key, value, dropout=lambda p: dropout(b, p, ratio)[0])
        mixed = b(ops.Reshape(x.shape), b(ops.Transpose((0, 2, 1, 3)), mixed))
        x = b(ops.Add(), x, dropout(b, net.linear(mixed, width), ratio)[0])
        x = b(ops.Add(), x, net.linear(b(ops.Gelu(), net.linear(net.norm(x), 2 * width + 1)), width))
    logits = b(ops.MatMul(), net.norm(x), b(ops.Transpose((1, 0)), table))
    return net.model(cross_entropy(b, logits, net.input(2, tokens, dtype=INT32)))


class RandomModel(Sketch):
    """Each step makes a tensor of rank 3 from the last one."""

    def __init__(self, seed, steps=10):
        super().__init__(seed)
        self.seen = [self.input(2, self.pick([3, 4]), self.width())]
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for index in range(steps):
            step = self.step_linear if index % 3 == 0 else self.pick(kinds)
            self.seen.append(step(self.seen[-1]))

    def finished(self):
        return self.model(self.pick(self.seen[1:]), self.seen[-1])

    def width(self):
        return self.pick([2, 4, 5, 6, 8, 9, 12])

    def axis(self):
        return self.pick([0, 1, 2, 2, 2])

    def step_linear(self, x):
        return self.linear(x, self.width())

    def step_tied(self, x):
        w = self.weight(x.shape[-1], self.width())
        inner = self.b(ops.Tanh(), self.b(ops.MatMul(), x, w))
        return self.b(ops.MatMul(), inner, self.b(ops.Transpose((1, 0)), w))

    def step_sliced_weight(self, x):
        w = self.weight(x.shape[-1], 12)
        gate, up = (self.b(ops.MatMul(), x, self.part(w, 1, start, start + 6)) for start in (0, 6))
        return self.b(ops.Mul(), self.b(ops.Sigmoid(), gate), up)

    def step_weight_on_the_left(self, x):
        return self.b(ops.MatMul(), self.weight(self.pick([3, 4]), x.shape[1]), x)

    def step_activation(self, x):
        return self.b(self.pick([ops.Tanh(), ops.Sigmoid(), ops.Gelu()]), x)

    def step_residual(self, x):
        other = self.pick([each for each in self.seen if each.shape == x.shape])
        return self.b(self.pick([ops.Add(), ops.Mul()]), x, self.b(ops.Tanh(), other))

    def step_branches(self, x):
        first, second = (self.linear(self.b(ops.Tanh(), self.step_linear(x)), 6) for _ in range(2))
        return self.b(ops.Add(), first, second)

    def step_transpose(self, x):
        return self.b(ops.Transpose(tuple(self.random.permutation(3).tolist())), x)

    def step_reshape(self, x):
        first = self.pick([n for n in range(1, 7) if x.type.size % n == 0])
        second = self.pick([n for n in range(1, 9) if x.type.size // first % n == 0])
        return self.b(ops.Reshape((first, second, x.type.size // first // second)), x)

    def step_slice(self, x):
        extent = x.shape[axis := self.axis()]
        start = int(self.random.integers(extent // 2 + 1))
        return self.part(x, axis, start, self.pick([extent, start + math.ceil(extent / 2)]))

    def step_concat(self, x):
        return self.b(ops.Concat(2), x, self.pick([x, self.step_linear(x), self.input(*x.shape[:2], 4)]))

    def step_softmax(self, x):
        return self.b(self.pick([ops.Softmax, ops.LogSoftmax])(self.axis()), x)

    def step_norm(self, x):
        return self.norm(x, self.axis())

    def step_reduce(self, x):
        kind = self.pick([ops.ReduceSum, ops.ReduceMean, ops.ReduceMax])
        return self.b(ops.Add(), self.b(ops.Tanh(), self.b(kind((self.axis(),)), x)), x)

    def step_self_product(self, x):
        x = self.b(ops.Tanh(), x)
        pair = x, self.b(ops.Transpose((0, 2, 1)), x)
        return self.b(ops.MatMul(), *self.pick([pair, pair[::-1]]))

    def step_dropout(self, x):
        return dropout(self.b, x, 0.3)[0]

    def step_look_up(self, x):
        axis = self.axis()
        indices = self.random.integers(-x.shape[axis], x.shape[axis], 4)
        return self.b(ops.Gather(axis), x, self.b.constant(indices, INT32))

    def step_embedding(self, x):
        rows = self.b(ops.Gather(0), self.weight(23, x.shape[2]), self.input(*x.shape[:2], dtype=INT32))
        return self.b(ops.Add(), x, rows)

    def step_top_k(self, x):
        return self.b(ops.TopK(math.ceil(x.shape[2] / 2)), x)

    def step_scatter(self, x):
        rows = self.b(ops.Tanh(), self.part(x, 0, 0, 1))
        return self.b(self.pick([ops.Scatter(), ops.ScatterAdd(0)]), x, self.b.constant([-1], INT32), rows)

    def step_repeat(self, x):
        spread = self.b(ops.Reshape((*x.shape[:2], x.shape[2], 1)), x)
        return self.b(
            ops.Reshape((*x.shape[:2], 2 * x.shape[2])), self.b(ops.Broadcast((*x.shape, 2)), spread)
        )

    def step_cross_entropy(self, x):
        labels = self.b.constant(self.random.integers(x.shape[2], size=x.shape[:2]), INT32)
        is_fused = self.pick([True, False])
        nll = ops.Nll(self.pick(list(ops.Reduction)), self.pick([None, 1]), not is_fused, is_fused)
        loss = self.b(nll, x if is_fused else self.b(ops.LogSoftmax(2), x), labels)
        return self.b(ops.Add(), self.b(ops.Tanh(), self.b(ops.Reshape((*loss.shape, 1)), loss)), x)

    def step_conv(self, x):
        groups = self.pick([n for n in (1, 2, 3, x.shape[1]) if x.shape[1] % n == 0])
        w = self.weight(groups * self.pick([1, 2, 3]), x.shape[1] // groups, 3, scale=0.3)
        return self.b(ops.Conv((1,), (1,), ((1, 1),), groups), x, w)

    def step_pool(self, x):
        return self.b(self.pick([ops.MaxPool, ops.AveragePool])((2,), (1,), (1,), ((0, 1),)), x)

    def step_batch_norm(self, x):
        self.buffers += (names := [f"{kind}{len(self.buffers)}" for kind in ("mean", "variance")])
        running = (self.b.initializer(name, np.ones(x.shape[1], FLOAT)) for name in names)
        affine = (self.weight(x.shape[1], scale=1) for _ in range(2))
        return batch_normalization(self.b, x, *affine, *running, 0.1, 0.9)


def collectives(compiled):
    kinds = ops.ShardAllReduce, ops.ShardAllGather
    found = Counter(type(node.op) for node in compiled.graph.all_nodes())
    return tuple(found[kind] for kind in kinds)


def assert_as_plain(model, shards, modes=("buffers", "tiles"), tolerance=1e-4, ipus=1, **options):
    """The same results and weights as without tensor parallelism. `ipus` is the plain run's."""
    options = {"target": CHIP} | options
    plain = ipusim.compile(model, ipus=ipus, **options)
    divided = ipusim.compile(model, ipus=ipus * shards, tensor_parallel=shards, **options)
    for seed, mode in enumerate(modes):
        inputs = plain.sample_inputs(seed)
        pairs = [(divided.run(inputs, mode=mode), plain.run(inputs))]
        if options.get("optimizer"):
            pairs.append((divided.weights(), plain.weights()))
        for actual, expected in pairs:
            assert actual.keys() == expected.keys()
            for name, array in expected.items():
                assert np.isfinite(array).all()
                margin = tolerance * max(abs(array).max(), 0.1)
                np.testing.assert_allclose(actual[name], array, 0, margin, err_msg=name, strict=True)
    return divided

"""Random float models made of blocks. A block's insides may leave half's range; its result should not."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

ROWS, WIDTH = 4, 8
MASKS = [-np.inf, -1e9, np.finfo(np.float32).min, -1e5, -65504.0, -1e4]


class RandomGraph:
    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.nodes, self.stored, self.inputs, self.activations = [], {}, {}, []
        x = self.fed(random.standard_normal((ROWS, WIDTH)) * random.choice([0.03, 1, 1, 30, 300]))
        self.inputs[x][0] *= random.integers(2)
        blocks = [getattr(self, name) for name in dir(self) if name.startswith("block_")]
        for block in random.choice(blocks, random.integers(1, 5)):
            self.activations.append(x := block(x))

    def model(self, outputs, rounded=False):
        """If `rounded`, each activation is rounded to half, which shows how much rounding alone costs."""
        nodes, renamed = [], {}
        for name, op, operands, attributes in [*((x, None, [], {}) for x in self.inputs), *self.nodes]:
            if op:
                operands = [renamed.get(x, x) for x in operands]
                nodes.append(helper.make_node(op, operands, [name], name, **attributes))
            if rounded and name in ("t0", *self.activations):
                renamed[name] = f"{name}/float"
                nodes.append(helper.make_node("Cast", [name], [f"{name}/half"], to=TensorProto.FLOAT16))
                nodes.append(
                    helper.make_node("Cast", [f"{name}/half"], [renamed[name]], to=TensorProto.FLOAT)
                )
        types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in self.inputs.items()}
        graph = helper.make_graph(
            nodes,
            "random",
            [helper.make_tensor_value_info(name, types[name], x.shape) for name, x in self.inputs.items()],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            [numpy_helper.from_array(x, name) for name, x in self.stored.items()],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])

    def op(self, op, *operands, **attributes):
        operands = [x if isinstance(x, str) else self._add(self.stored, x) for x in operands]
        self.nodes.append((self._name(), op, operands, attributes))
        return self.nodes[-1][0]

    def fed(self, array):
        return self._add(self.inputs, array)

    def _add(self, table, array):
        array, name = np.asarray(array), self._name()
        table[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def _name(self):
        return f"t{len(self.nodes) + len(self.stored) + len(self.inputs)}"

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def extreme(self, shape=()):
        """Half holds neither it nor its inverse."""
        return 10 ** (self.random.uniform(5, 12, shape) * self.pick(1, -1))

    def epsilon(self):
        return 10 ** self.random.uniform(-12, -5)

    def weights(self):
        return self.random.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5

    def visible(self):
        visible = self.random.random(self.pick((WIDTH,), (ROWS, WIDTH))) < 0.6
        visible[..., 0] = True
        return visible

    def squares(self, x):
        return self.op(*self.pick(("Mul", x, x), ("Pow", x, 2.0)))

    def block_layer(self, x):
        y = self.op("Add", self.op("MatMul", x, self.weights()), self.random.standard_normal(WIDTH))
        return self.op(self.pick("Relu", "Tanh", "Identity", "Gelu"), y)

    def block_any_constant(self, x):
        c = 10 ** self.random.uniform(-12, 12) * self.pick(1, -1)
        return self.op(self.pick("Add", "Sub", "Mul", "Div", "Max", "Min"), x, c)

    def block_there_and_back(self, x):
        c = self.extreme(self.pick((), (WIDTH,)))
        y = self.op(*self.pick(("Mul", x, c), ("Div", x, 1 / c)))
        middle = self.pick(["Relu"], ["Abs"], ["Neg"], ["Identity"], ["Add", c], ["Add", y], ["Max", -c])
        y = self.op(middle[0], y, *middle[1:])
        return self.op(*self.pick(("Div", y, c), ("Mul", y, 1 / c)))

    def block_mixed_factors(self, x):
        c = 10 ** self.random.uniform(-12, 12, WIDTH)
        return self.op("Div", self.op("Relu", self.op("Mul", x, c)), c)

    def block_scaled_product(self, x):
        c = self.extreme()
        if self.pick(True, False):
            return self.op("Div", self.op("MatMul", x, self.weights() * c), c)
        return self.op("MatMul", self.op("Mul", x, c), self.weights() / c)

    def block_offset(self, x):
        c = 10 ** self.random.uniform(5, 5.5)
        return self.op("Sub", self.op("Add", x, c), c)

    def block_saturated(self, x):
        y = self.op("Mul", x, abs(np.log10(self.extreme())) * 1e5)
        return self.op(*self.pick(("Tanh", y), ("Sigmoid", y), ("Clip", y, -6.0, 6.0), ("Softmax", y)))

    def block_guarded(self, x):
        y = self.op("Relu", x)
        guarded = self.op(self.pick("Add", "Max"), y, self.epsilon())
        return self.pick(
            lambda: self.op("Div", y, guarded),
            lambda: self.op("Mul", y, self.op("Reciprocal", guarded)),
            lambda: self.op("Mul", y, self.op("Pow", guarded, -0.5)),
            lambda: self.op("Log", guarded),
        )()

    def block_norm(self, x):
        x = self.op("Mul", x, self.pick(1.0, abs(np.log10(self.extreme())) * 1e5))
        if self.pick(True, False):
            x = self.op("Sub", x, self.op("ReduceMean", x, [-1]))
        total = self.op(self.pick("ReduceMean", "ReduceSum"), self.squares(x), [-1])
        norm = self.pick(
            lambda: self.op("Sqrt", self.op("Add", total, self.epsilon())),
            lambda: self.op("Add", self.op("Sqrt", total), self.epsilon()),
            lambda: self.op("Clip", self.op("ReduceL2", x, [-1]), self.epsilon()),
        )()
        return (
            self.op("Div", x, norm)
            if self.pick(True, False)
            else self.op("Mul", x, self.op("Reciprocal", norm))
        )

    def block_whole_norm(self, x):
        scale = self.extreme()
        return self.pick(
            lambda: self.op("LpNormalization", x, p=2),
            lambda: self.op("LayerNormalization", self.op("Mul", x, scale), np.ones(WIDTH), epsilon=1e-30),
            lambda: self.op("Div", self.op("LayerNormalization", x, np.full(WIDTH, scale)), scale),
            lambda: self.op("Sqrt", self.op("Add", self.squares(x), self.squares(self.op("Neg", x)))),
        )()

    def masked(self, x):
        visible, low = self.visible(), self.pick(*MASKS)
        finite = max(low, MASKS[2])
        flags = self.pick(
            lambda: self.op("Cast", self.fed(visible * 1), to=1), lambda: self.fed(visible * 1.0)
        )
        return self.pick(
            lambda: self.op("Add", x, np.where(visible, 0, low)),
            lambda: self.op("Sub", x, np.where(visible, 0, -low)),
            lambda: self.op("Add", self.fed(np.where(visible, 0, low)), x),
            lambda: self.op("Where", self.fed(visible), x, float(low)),
            lambda: self.op("Add", x, self.op("Where", self.fed(visible), 0.0, float(low))),
            lambda: self.op("Add", x, self.op("Mul", self.op("Sub", 1.0, flags()), float(finite))),
            lambda: self.op("Sub", x, self.op("Mul", self.op("Sub", 1.0, flags()), -float(finite))),
        )()

    def block_masked_softmax(self, x):
        for _ in range(self.pick(1, 1, 2, 5)):
            x = self.masked(x)
        return self.op("Softmax", self.op("Mul", x, self.pick(1.0, 1.0, 0.125, 1.5)))

    def block_masked_reduction(self, x):
        return self.op("Add", x, self.op(self.pick("ReduceMax", "ReduceLogSumExp"), self.masked(x), [-1]))

    def block_rotary(self, x):
        positions = self.op("Cast", self.fed(self.random.integers(100_000, size=(ROWS, 1))), to=1)
        angles = self.op(self.pick("Mul", "MatMul"), positions, self.random.random((1, WIDTH)))
        return self.op("Mul", x, self.op(self.pick("Cos", "Sin"), angles))

"""Random ONNX models of nested loops and branches, in double, whose tensors are all [2, 3]."""

from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SHAPE = 2, 3
WEIGHTS = {"w": SHAPE, "m": (3, 3), "table": (5, 3)}


def info(name, kind=TensorProto.DOUBLE, shape=SHAPE):
    return helper.make_tensor_value_info(name, kind, shape)


class Generator:
    def __init__(self, seed):
        self.random, self._numbers = np.random.default_rng(seed), count()

    def name(self):
        return f"t{next(self._numbers)}"

    def pick(self, choices):
        """The later ones more often, so that little is dead."""
        return choices[max(self.random.integers(len(choices), size=2))]

    def node(self, nodes, operator, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        nodes.append(helper.make_node(operator, inputs, names, self.name(), **attributes))
        return names if outputs > 1 or "body" in attributes or "then_branch" in attributes else names[0]

    def constant(self, nodes, contents):
        return self.node(nodes, "Constant", value=numpy_helper.from_array(np.asarray(contents)))

    def block(self, nodes, seen, depth):
        """Adds nodes that read `seen`, and returns those with the new tensors."""
        seen = list(seen)
        for _ in range(self.random.integers(1, 4)):
            nested = depth and self.random.random() < 0.6
            ways = (
                [self.branch, self.counted, self.bounded, self.unbounded, self.scan]
                if nested
                else [self.plain]
            )
            seen += ways[self.random.integers(len(ways))](nodes, seen, depth - 1)
        return seen

    def plain(self, nodes, seen, depth):
        x, y = self.pick(seen), self.pick(seen)
        match self.random.integers(5):
            case 0:
                return [self.node(nodes, "Tanh", self.node(nodes, "MatMul", x, "m"))]
            case 1:
                return [self.node(nodes, "Mul", self.node(nodes, "Tanh", x), y)]
            case 2:
                return [self.node(nodes, "Sigmoid", self.node(nodes, "Add", x, "w"))]
            case 3:
                rows = self.node(
                    nodes, "Gather", "table", self.constant(nodes, self.random.integers(5, size=2))
                )
                return [self.node(nodes, "Sub", x, rows)]
        return [self.node(nodes, "Tanh", self.node(nodes, "Sub", x, self.node(nodes, "Mul", y, "w")))]

    def test(self, nodes, x):
        total = self.node(nodes, "ReduceSum", x, keepdims=0)
        return self.node(nodes, "Greater", total, self.constant(nodes, self.random.normal()))

    def results(self, nodes, seen, number):
        """Any tensor may be one, and so a parameter may, or a tensor from outside, or one twice."""
        return [info(self.node(nodes, "Identity", self.pick(seen))) for _ in range(number)]

    def branch(self, nodes, seen, depth):
        number, branches = self.random.integers(1, 3), {}
        for way in ("then_branch", "else_branch"):
            inner = []
            results = self.results(inner, self.block(inner, seen, depth), number)
            branches[way] = helper.make_graph(inner, way, [], results)
        return self.node(nodes, "If", self.test(nodes, self.pick(seen)), outputs=number, **branches)

    def loop(self, nodes, seen, depth, trips, first, condition, stacked=0):
        number, inner = self.random.integers(1, 4), []
        trip, going, *carried = (self.name() for _ in range(2 + number))
        shift = self.node(inner, "Cast", trip, to=TensorProto.DOUBLE)
        made = self.block(inner, [*seen, *carried, self.node(inner, "Add", carried[0], shift)], depth)
        again = info(condition(inner, trip, going, made), TensorProto.BOOL, ())
        parameters = [
            info(trip, TensorProto.INT64, ()),
            info(going, TensorProto.BOOL, ()),
            *map(info, carried),
        ]
        body = helper.make_graph(
            inner, "body", parameters, [again, *self.results(inner, made, number + stacked)]
        )
        initial = (self.pick(seen) for _ in carried)
        return self.node(nodes, "Loop", trips, first, *initial, outputs=number + stacked, body=body)

    def counted(self, nodes, seen, depth):
        trips, yes = self.constant(nodes, self.random.integers(2, 4)), self.constant(nodes, True)
        *finals, stack = self.loop(
            nodes,
            seen,
            depth,
            trips,
            yes,
            lambda inner, _, going, made: self.node(inner, "Identity", going),
            1,
        )
        return [*finals, self.weighted(nodes, stack)]

    def bounded(self, nodes, seen, depth):
        def condition(inner, trip, going, made):
            return self.test(inner, made[-1])

        return self.loop(
            nodes, seen, depth, self.constant(nodes, 3), self.test(nodes, self.pick(seen)), condition
        )

    def unbounded(self, nodes, seen, depth):
        def condition(inner, trip, going, made):
            return self.node(inner, "And", self.node(inner, "Less", trip, "n"), self.test(inner, made[-1]))

        trips = "n" if self.random.random() < 0.5 else ""
        return self.loop(nodes, seen, depth, trips, self.constant(nodes, True), condition)

    def scan(self, nodes, seen, depth):
        axis = self.constant(nodes, [0])
        rows = self.node(
            nodes, "Concat", *(self.node(nodes, "Unsqueeze", self.pick(seen), axis) for _ in range(3)), axis=0
        )
        inner, state, row = [], self.name(), self.name()
        results = self.results(inner, self.block(inner, [*seen, state, row], depth), 2)
        body = helper.make_graph(inner, "body", [info(state), info(row)], results)
        final, stack = self.node(
            nodes, "Scan", self.pick(seen), rows, outputs=2, body=body, num_scan_inputs=1,
            scan_input_directions=[int(self.random.integers(2))],
        )  # fmt: skip
        return [final, self.weighted(nodes, stack)]

    def weighted(self, nodes, stack):
        """Its first row less the half of its last, so that their order matters."""
        first, last = (self.node(nodes, "Gather", stack, self.constant(nodes, index)) for index in (0, -1))
        return self.node(nodes, "Sub", first, self.node(nodes, "Mul", last, self.constant(nodes, 0.5)))


def random_model(seed, depth=2):
    """With its inputs. Its outputs are `y` and the scalar `loss`, and its initialisers are WEIGHTS."""
    maker, nodes = Generator(seed), []
    first = maker.node(nodes, "Mul", "x", "w")
    ways = maker.branch, maker.counted, maker.bounded, maker.unbounded, maker.scan
    seen = ["x", first, *ways[seed % len(ways)](nodes, ["x", first], depth - 1)]
    nodes.append(helper.make_node("Sum", [*seen[1:], *maker.block(nodes, seen, depth)[-2:]], ["y"]))
    nodes.append(helper.make_node("ReduceSum", [maker.node(nodes, "Mul", "y", "y")], ["loss"], keepdims=0))
    weights = [
        numpy_helper.from_array(maker.random.normal(size=shape), name) for name, shape in WEIGHTS.items()
    ]
    inputs = [info("x"), info("n", TensorProto.INT64, ())]
    graph = helper.make_graph(nodes, "regions", inputs, [info("y"), info("loss", shape=())], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    return model, {"x": maker.random.normal(size=SHAPE), "n": np.array(maker.random.integers(4))}


def weights_of(model):
    return {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}


def with_weights(model, weights):
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    del changed.graph.initializer[:]
    changed.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return changed

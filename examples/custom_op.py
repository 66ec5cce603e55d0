"""Add an op from outside the package: L2 normalisation of rows, y = x / sqrt(sum(x * x) + epsilon).

Importing this file registers the op, its Opx, an ONNX operator and a pattern. Running it trains through them.
"""

import numpy as np
import onnx
import onnx.parser

import ipusim
from ipusim import tilelib
from ipusim.extend import (
    Node,
    Op,
    ShapeError,
    Value,
    converts,
    mapped,
    op,
    operands_of,
    ops,
    opx,
    pattern,
    register,
)


@op
class L2Normalize(Op):
    """Along the last axis. The outputs are the result and the factor by which each row was scaled."""

    epsilon: float

    def infer(self, x):
        if not x.rank or x.dtype.kind != "f":
            raise ShapeError(f"cannot normalise the rows of {x}")
        return x, x.with_shape((*x.shape[:-1], 1))

    def reference(self, x):
        factor = 1 / np.sqrt(np.square(x, dtype=float).sum(-1, keepdims=True) + self.epsilon)
        return (x * factor).astype(x.dtype), factor.astype(x.dtype)

    def grad(self, b, node, dy, dfactor):
        assert dfactor is None, "only this gradient reads the factor"
        y, factor = node.outputs
        along = b(ops.ReduceSum((y.type.rank - 1,)), b(ops.Mul(), dy, y))
        return [mapped(b, lambda dy, y, along, factor: (dy - y * along) * factor, dy, y, along, factor)]


@opx(L2Normalize)
def l2_normalize_opx(g, node, op, x):
    squares = tilelib.reduce(g, x, [x.rank - 1], "square_add", dtype=np.dtype(np.float32), name=node.name)
    factor = tilelib.map(g, lambda s: (1 / np.sqrt(s + op.epsilon)).astype(x.dtype), squares, name=node.name)
    return tilelib.map(g, np.multiply, x, factor, name=node.name), factor


@converts("L2Normalize", domain="com.example")
def l2_normalize_from_onnx(b, x, *, epsilon=1e-12):
    return b(L2Normalize(epsilon), x)


@register
@pattern(ops.Div, name="FuseL2Normalize")
def fuse_l2_normalize(b, node):
    """x / sqrt(sum(x * x)), spelled with ONNX's own operators."""
    match operands_of(lambda x, total: x / np.sqrt(total), node.output):
        case [x, Value(producer=Node(op=ops.ReduceSum(axes), inputs=[squares]))]:
            if axes == (x.type.rank - 1,) and operands_of(np.square, squares) == [x]:
                return b(L2Normalize(0.0), x)
    return None


def model():
    """Normalises twice: once with the new operator, and once the long way."""
    text = """
        <ir_version: 8, opset_import: ["" : 17, "com.example" : 1]>
        cosines (float[16, 8] x) => (float[16, 4] y) <int64[1] last = {-1}> {
            hidden = MatMul(x, w1)
            unit = com.example.L2Normalize<epsilon = 1e-6>(hidden)
            product = MatMul(unit, w2)
            square = Mul(product, product)
            total = ReduceSum(square, last)
            norm = Sqrt(total)
            y = Div(product, norm)
        }"""
    proto, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, shape in {"w1": (8, 12), "w2": (12, 4)}.items():
        proto.graph.initializer.append(
            onnx.numpy_helper.from_array(np.float32(random.normal(size=shape)), name)
        )
    return proto


if __name__ == "__main__":
    trainer = ipusim.compile(model(), loss=ipusim.MeanSquaredError("y"), optimizer=ipusim.optim.Adam(lr=0.05))
    print(*(line for line in str(trainer.graph).splitlines() if "= L2Normalize(" in line), sep="\n")
    batch = {"x": np.random.default_rng(1).normal(size=(16, 8)), "targets": np.eye(4)[np.arange(16) % 4]}
    batch = {name: np.float32(array) for name, array in batch.items()}
    losses = [trainer.run(batch)["loss"] for _ in range(100)]
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")

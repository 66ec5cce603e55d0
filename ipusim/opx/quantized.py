"""The Opx of a product with quantised weights."""

from ipusim import ops, tile
from ipusim.ir import Node
from ipusim.opx.lowering import Lowering, opx
from ipusim.opx.serial import spans
from ipusim.tile import Tensor
from ipusim.tilelib.quantized import quantized_matmul


@opx(ops.QuantizedMatMul)
def matmul(g: Lowering, node: Node, op: ops.QuantizedMatMul, x: Tensor, *weights: Tensor) -> Tensor:
    def product(weights: list[Tensor]) -> Tensor:
        return quantized_matmul(
            g,
            x,
            weights,
            op.bits,
            backward=op.backward,
            partials=g.partials(node),
            memory_proportion=g.memory_proportion(node),
            name=node.name,
        )

    axis = op.output_axis
    pieces = spans(weights[0].shape[axis], op.pieces)
    return tile.concat([product([w.along(axis, *span) for w in weights]) for span in pieces], x.rank - 1)

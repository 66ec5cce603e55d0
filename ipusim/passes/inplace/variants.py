"""The in-place variants that a node offers. `Node.variant` names them.

An op with two operands of one dtype has, for example, AddLhsInplace and AddRhsInplace. Any other has
ReluInplace or MapInplace for its first operand, and MapArg1Inplace, MapArg2Inplace and so on for the rest.
A softmax, a norm or the gradient of a loss offers one variant, and keeps its name. It first picks the tiles
where it is quickest; if those are not the operand's, it overwrites a copy there. A name that an op does not
offer has no effect in `__inplace_op_names`.
"""

from ipusim import ops
from ipusim.ir import Node

DEFAULT_PRIORITY = 10.0


def offered(node: Node) -> list[int]:
    """The inputs that the node's Opx could overwrite: those with the dtype and the size of its result."""
    if node.overwrites is None and node.op.reusable is not None:
        return [node.op.reusable]
    if node.overwrites is not None or not isinstance(node.op, ops.Elementwise | ops.ScatterAdd):
        return []
    inputs = node.inputs if isinstance(node.op, ops.Elementwise) else node.inputs[:1]
    result = node.output.type
    return [index for index, x in enumerate(inputs) if (x.dtype, x.type.size) == (result.dtype, result.size)]


def priority(node: Node, index: int) -> float:
    return dict(node.settings.inplace_priorities).get(node.variant(index), DEFAULT_PRIORITY)

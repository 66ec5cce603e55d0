"""The graph IR: SSA values with static shapes. It knows nothing of tiles or of ONNX."""

from ipusim.ir.builder import Builder
from ipusim.ir.data import Data
from ipusim.ir.graph import Context, Graph, Node, Role, Settings, Stored, Value
from ipusim.ir.op import Op, ShapeError, Type, op, registered_ops
from ipusim.ir.verify import verify

__all__ = [
    "Builder",
    "Context",
    "Data",
    "Graph",
    "Node",
    "Op",
    "Role",
    "Settings",
    "ShapeError",
    "Stored",
    "Type",
    "Value",
    "op",
    "registered_ops",
    "verify",
]

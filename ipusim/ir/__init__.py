"""The graph IR: SSA values with static shapes. It knows nothing of tiles or of ONNX."""

from ipusim.ir import aliases
from ipusim.ir.builder import Builder, joint_sources
from ipusim.ir.copying import copied
from ipusim.ir.data import Data
from ipusim.ir.graph import Graph, Node, Op, Span, Tag, Value
from ipusim.ir.kinds import PREFIXES, Kind, Role, Stored
from ipusim.ir.registry import op, registered_ops
from ipusim.ir.settings import RUN_ORDER, Context, Settings
from ipusim.ir.types import ShapeError, Type
from ipusim.ir.verify import verify
from ipusim.sharding import Sharding

__all__ = [
    "PREFIXES",
    "RUN_ORDER",
    "Builder",
    "Context",
    "Data",
    "Graph",
    "Kind",
    "Node",
    "Op",
    "Role",
    "Settings",
    "ShapeError",
    "Sharding",
    "Span",
    "Stored",
    "Tag",
    "Type",
    "Value",
    "aliases",
    "copied",
    "joint_sources",
    "op",
    "registered_ops",
    "verify",
]

"""What a user's own file needs to add an op, its Opx, an ONNX operator and a pattern.

The built-in ones are defined with the same functions. docs/extending.md explains each name.
"""

from ipusim import ops
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.onnx_io import converters  # noqa: F401  (ours register first, so that a user's replace them)
from ipusim.onnx_io.registry import converts
from ipusim.ops.elementwise import mapped
from ipusim.opx import Lowering, opx
from ipusim.passes.matching import operands_of
from ipusim.passes.rewrite import pattern, register

__all__ = [
    "Builder",
    "Lowering",
    "Node",
    "Op",
    "ShapeError",
    "Type",
    "Value",
    "converts",
    "mapped",
    "op",
    "operands_of",
    "ops",
    "opx",
    "pattern",
    "register",
]

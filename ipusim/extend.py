"""What a user's own file needs to add to the compiler: ops, ONNX operators, passes, optimisers and models.

The built-in ones are defined with the same functions. docs/guides/extending.md has an example of each kind.

A pass or a pattern finds its way through `for node in graph`, `graph.sorted()`, `node.op`, `node.inputs`,
`node.outputs`, `value.producer` and `value.consumers`. Names are only labels, so it asks `value.kind`,
`value.of` and `value.is_trained`. `Builder(graph).like(node)` adds nodes on that node's IPU and in its stage,
`graph.replace(old, new)` sends a value's readers to another, and `rewrite(graph, [a_pattern])` applies
patterns. After the pass CloseRegions, the body of a loop or a branch is a graph of its own. After
TensorParallel, the graph describes one shard.
"""

from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.compiler.modules import from_module
from ipusim.compiler.programs import joined
from ipusim.ir import Builder, Graph, Kind, Node, Op, ShapeError, Type, Value, op
from ipusim.onnx_io import converters  # noqa: F401  (ours register first, so that a user's replace them)
from ipusim.onnx_io.registry import converts
from ipusim.ops.elementwise import mapped
from ipusim.optim import Bounds, Optimizer, Step, hyper, optimizer
from ipusim.opx import Lowering, opx
from ipusim.passes.matching import operands_of
from ipusim.passes.registry import graph_pass, register
from ipusim.passes.rewrite import pattern, rewrite

__all__ = [
    "Bounds",
    "Builder",
    "Graph",
    "Kind",
    "Lowering",
    "Model",
    "Node",
    "Op",
    "Optimizer",
    "ShapeError",
    "Step",
    "Type",
    "Value",
    "converts",
    "from_module",
    "graph_pass",
    "hyper",
    "joined",
    "mapped",
    "op",
    "operands_of",
    "ops",
    "optimizer",
    "opx",
    "pattern",
    "register",
    "rewrite",
]

"""Have a residual sum land in the buffer that a matmul laid out.

    h --> MatMul --> Add --> MatMul --> Add -->
    `----------------^  `---------------^

The planner spreads each product over the tiles in the same way. If the first sum overwrites its product, the
operands of the second are on the same tiles already. If it overwrites h, every later sum needs an exchange.
"""

import math

from ipusim import ops
from ipusim.ir import Graph, Node, Value
from ipusim.kernels.expr import Expr
from ipusim.passes.inplace.variants import DEFAULT_PRIORITY, offered

BONUS = 10.0

_TRANSPARENT = (ops.Dropout, ops.Identity, ops.Reshape)
_GROUP_NORMS = (ops.GroupNormalization, ops.LayerNormalization)  # one op in PopART, unlike the other norms


def update_inplace_priorities_for_ipu(graph: Graph) -> None:
    """For a scheduled graph. A priority that is set already, by the user or by an earlier run, stands."""
    fed = _matmul_fed(graph)
    for node in graph:
        summands = _summands(node)
        if not summands or "UpdateInplacePrioritiesForIpu" in node.settings.excluded_patterns:
            continue
        priorities = {
            node.variant(index): DEFAULT_PRIORITY + BONUS * (node.inputs[index] in fed)
            for index in offered(node)
            if index in summands
        }
        if priorities:
            priorities.update(node.settings.inplace_priorities)
            node.settings = node.settings.but(inplace_priorities=tuple(priorities.items()))


def _matmul_fed(graph: Graph) -> set[Value]:
    fed: set[Value] = set()
    for node in graph:
        is_transparent = isinstance(node.op, _TRANSPARENT) or type(node.op) in _GROUP_NORMS
        if isinstance(node.op, ops.PRODUCTS) or (is_transparent and not fed.isdisjoint(node.inputs)):
            fed.update(node.outputs)
    return fed


def _summands(node: Node) -> set[int]:
    """The inputs of an Add, including one that fusion has taken into a Map."""
    if isinstance(node.op, ops.Add):
        return {0, 1}
    if isinstance(node.op, ops.Map):
        terms = (_before_dropout(x) for each in node.op.body.nodes() if each.op == "add" for x in each.args)
        return {x.value for x in terms if x.op == "input"}
    return set()


def _before_dropout(term: Expr) -> Expr:
    """A fused Dropout is as transparent as an unfused one."""
    match term:
        case Expr(
            op="where",
            args=(Expr(op="greater_equal", args=(_, ratio)), Expr(op="multiply", args=(x, scale)), _),
        ) if ratio.op == scale.op == "literal":
            if math.isclose(scale.value * (1 - ratio.value), 1, rel_tol=0.01):
                return _before_dropout(x)
    return term

"""SGD without momentum: collect the gradient, then w <- wdsf0 * w - slr0 * gradient."""

from ipusim import ops
from ipusim.ir import Graph
from ipusim.passes.training.decomposition import Saved, decompositions


def sgd0_decompose(graph: Graph, saved: Saved) -> None:
    for parts in decompositions(graph, ops.SGD0Combo, saved, "SGD0Decompose"):
        gradient = parts.collect()
        parts.emit(
            ops.SGD0VarUpdate, "_var_update", parts.weight, gradient, to=parts.node.output, **parts.scalars
        )

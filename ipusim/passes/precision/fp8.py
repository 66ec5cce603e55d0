"""Run a half graph's matmuls and convolutions on FP8 operands."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ipusim import kernels, ops
from ipusim.dtypes import F143, FLOAT, HALF, Array
from ipusim.ir import Builder, Data, Graph, Node, Role, Type, Value
from ipusim.passes.prune import prune

# A weight is scaled by a power of two, to a largest magnitude between 2 and 4. That leaves it eight binades
# of normal numbers, and its sums far from the end of half's range.
_LARGEST_EXPONENT = 2


def use_fp8(graph: Graph, kept: Collection[Node]) -> None:
    """Weights are stored in FP8, each with a scale. Activations are cast unscaled, and results are half."""
    narrowed: dict[object, tuple[Value, Value | None]] = {}
    for node in graph:
        if not isinstance(node.op, ops.MatMul | ops.Conv) or node in kept:
            continue
        if node.inputs[0].dtype != HALF or node.op.to:  # a quantised product has to stay exact
            continue
        b = Builder(graph, added_by="UseFP8").like(node)
        node.op, result = replace(node.op, to=HALF), node.output
        for index, x in enumerate(node.inputs):
            if (key := (x, node.settings)) not in narrowed:
                narrowed[key] = _narrowed(b, x)
            operand, scale = narrowed[key]
            graph.set_input(node, index, operand)
            if scale:
                graph.replace(result, result := b(ops.Mul(), result, scale))
    prune(graph)


def _narrowed(b: Builder, x: Value) -> tuple[Value, Value | None]:
    if x.role is not Role.CONSTANT or x.data is None:
        return b(ops.Cast(F143), x, output=f"{x.name}/fp8"), None
    scale = Data(_scale, x.data, deferred=True)
    weights = Data(
        lambda w, scale: kernels.cast(w.astype(FLOAT) / scale, F143, overflow="saturate"), x.data, scale
    )
    return (
        b.graph.add_value(f"{x.name}/fp8", x.type.with_dtype(F143), Role.CONSTANT, weights),
        b.graph.add_value(f"{x.name}/scale", Type(HALF, ()), Role.CONSTANT, scale),
    )


def _scale(weights: Array) -> Array:
    _, exponent = np.frexp(np.abs(weights.astype(FLOAT)).max(initial=0))
    return np.array(2.0 ** max(int(exponent) - _LARGEST_EXPONENT, -14), HALF)

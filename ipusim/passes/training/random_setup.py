"""Derive every random key from one seed for each micro-batch."""

from functools import partial
from typing import Any

from ipusim import ops
from ipusim.dtypes import UINT32
from ipusim.ir import Builder, Graph, Kind, Tag, Type
from ipusim.kernels.trace import trace
from ipusim.passes.training.state import state_variable

RANDOM_COUNT = Tag(Kind.STATE, prefix="Step___", suffix="randomSeed")

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread evenly


def set_up_randomness(graph: Graph, seed: int) -> None:
    """The seed is an ordinary tensor, so it is copied, stashed and kept for recomputation like any other.

    The count of micro-batches behind it is optimiser state, so a resumed training draws the same masks.
    """
    keys = [node for node in graph.sorted() if isinstance(node.op, ops.RandomKey)]
    if not keys:
        return
    first = min(keys, key=lambda node: node.settings.stage or 0)
    b = Builder(graph, added_by="RandomSetup").like(first, "RandomSetup")
    count = state_variable(b, RANDOM_COUNT, Type(UINT32, ()))
    drawn = b.node(ops.NextRandomSeed(seed), count, outputs=[Tag(Kind.UPDATED, count), "randomSeed"])
    for node in keys:
        assert isinstance(node.op, ops.RandomKey)
        salted = ops.Map(trace(partial(_salted, node.op.salt), [UINT32]))
        graph.move_constraints(node, b.like(node).node(salted, drawn.outputs[1], outputs=node.outputs))
        graph.erase(node)


def _salted(salt: int, seed: Any) -> Any:
    return seed ^ (salt * _GOLDEN % 2**32)

"""Weights that a file gives as one number repeated, so that it stays small."""

from functools import partial

import numpy as np

from ipusim import ops
from ipusim.dtypes import Array, Shape
from ipusim.ir import Data, Graph, Role, Value
from ipusim.ops.views import source_of

_MOST_ELEMENTS = 2**31  # 16 GiB of double


def store_filled_weights(graph: Graph) -> None:
    """Turn a filled weight into a stored one: a broadcast takes no memory, but real weights would."""
    for node in list(graph):
        if not isinstance(node.op, ops.MatMul | ops.Conv):
            continue
        w = source_of(node.inputs[1], ops.Identity | ops.Reshape | ops.Transpose | ops.Cast)
        if number := _repeated(w):
            assert w.producer and number.data
            graph.erase(w.producer)
            w.role, w.producer = Role.CONSTANT, None
            w.data = Data(partial(_filled, w.shape), number.data, deferred=True)
            graph.values[w.name] = w


def _filled(shape: Shape, number: Array) -> Array:
    return np.broadcast_to(number.reshape(()), shape)


def _repeated(x: Value) -> Value | None:
    """The constant scalar that fills x. Folding refuses a larger fill, by its node's name."""
    if not x.producer or not isinstance(x.producer.op, ops.Broadcast) or x.type.size > _MOST_ELEMENTS:
        return None
    number = source_of(x.producer.inputs[0], ops.Reshape)
    return number if number.role is Role.CONSTANT and number.type.size == 1 else None

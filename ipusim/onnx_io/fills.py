"""Weights that a file gives as one number repeated, so that it stays small."""

from functools import partial

import numpy as np

from ipusim import ops
from ipusim.dtypes import Array, Shape
from ipusim.ir import Data, Graph, Role, Value

_MOST_ELEMENTS = 2**31  # 16 GiB of double


def store_filled_weights(graph: Graph) -> None:
    """A broadcast takes no memory, but the matrix units need every weight on a tile."""
    for node in list(graph):
        if isinstance(node.op, ops.MatMul | ops.Conv) and (number := _repeated(w := _source(node.inputs[1]))):
            assert w.producer and number.data
            graph.erase(w.producer)
            w.role, w.producer = Role.CONSTANT, None
            w.data = Data(partial(_filled, w.shape), number.data, deferred=True)
            graph.values[w.name] = w


def _filled(shape: Shape, number: Array) -> Array:
    return np.broadcast_to(number.reshape(()), shape)


def _source(x: Value) -> Value:
    while x.producer and isinstance(x.producer.op, ops.Identity | ops.Reshape | ops.Transpose | ops.Cast):
        x = x.producer.inputs[0]
    return x


def _repeated(x: Value) -> Value | None:
    """The constant scalar that fills x. Folding refuses a larger fill, by its node's name."""
    if not x.producer or not isinstance(x.producer.op, ops.Broadcast) or x.type.size > _MOST_ELEMENTS:
        return None
    number = x.producer.inputs[0]
    while number.producer and isinstance(number.producer.op, ops.Reshape):
        number = number.producer.inputs[0]
    return number if number.role is Role.CONSTANT and number.type.size == 1 else None

"""The stored tensors that a pass may look at, to tell a mask or a constant out of range from a weight."""

from ipusim import ops
from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.ir import Value

_MOST_INSPECTED = 2**24  # elements of a large tensor; that is a mask of 4,096 by 4,096


def is_inspected(x: Value) -> bool:
    """A small tensor is, and a large one that is applied element by element, as a mask is.

    The large weights of products and look-ups are never read, nor are remote ones. They count as ordinary.
    """
    assert x.data
    if not x.data.deferred:
        return True
    return not x.data.remote and x.type.size <= _MOST_INSPECTED and _is_read_elementwise(x)


def contents(x: Value) -> Array | None:
    assert x.data
    try:
        return x.data.load() if is_inspected(x) else None
    except Error:  # a profile needs no weights, and a run will say that they are missing
        return None


def _is_read_elementwise(x: Value) -> bool:
    seen, stack = set(), [x]
    while stack:
        for node in stack.pop().consumers:
            if node.op.is_view:
                stack += () if node in seen else node.outputs
                seen.add(node)
            elif not isinstance(node.op, ops.Elementwise | ops.LayerNormalization | ops.Assign):
                return False
    return True

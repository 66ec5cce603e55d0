"""The axes along which an op treats each index apart from the others.

Two passes ask for more, and have rules of their own. Attention in pieces follows queries that share an axis
with heads (passes/attention/axes.py), and tensor parallelism also divides the axes that an op sums or cuts
(passes/parallel/ways.py).
"""

import math
from collections.abc import Sequence

from ipusim import ops
from ipusim.dtypes import Shape
from ipusim.ir import Op


def carried_axes(op: Op, shapes: Sequence[Shape]) -> list[dict[int, int]]:
    """For each input: those axes, with the axis of the outputs that each becomes. An unknown op has none.

    An axis of 1 counts, though it may be broadcast. So does one that a slice cuts short.
    """
    ranks = [len(shape) for shape in shapes]

    def aligned(rank: int, mixed: Sequence[int] = ()) -> list[dict[int, int]]:
        return [{i: i + rank - own for i in range(own) if i + rank - own not in mixed} for own in ranks]

    match op:
        case ops.Elementwise() | ops.Identity() | ops.Detach() | ops.CheckIndices() | ops.Bitcast():
            return aligned(max(ranks))
        case ops.Broadcast(shape):
            return aligned(len(shape))
        case ops.Transpose(perm):
            return [{old: new for new, old in enumerate(perm)}]
        case ops.Slice(ranges):
            return aligned(ranks[0], [i for i, kept in enumerate(ranges) if kept != range(len(kept))])
        case ops.Reshape(shape):
            pairs = ((i, leading_axis(shapes[0], i, shape)) for i in range(ranks[0]))
            return [{i: j for i, j in pairs if j is not None and shapes[0][i] == shape[j]}]
        case ops.Concat(axis) | ops.Softmax(axis) | ops.LogSoftmax(axis):
            return aligned(ranks[0], [axis])
        case ops.Reduce() | ops.LayerNormalization():
            return aligned(ranks[0], op.axes)
        case ops.TopK() | ops.GatherInRows() | ops.ScatterInRows():
            return aligned(ranks[0], [ranks[0] - 1])
        case ops.MatMul():
            rank = max(ranks)
            return [aligned(rank, [rank - 1])[0], aligned(rank, [rank - 2])[1]]
        case ops.QuantizedMatMul():
            return [{i: i for i in range(ranks[0] - 1)}, *({} for _ in ranks[1:])]
        case ops.Gather(axis):
            table = {i: i if i < axis else i + ranks[1] - 1 for i in range(ranks[0]) if i != axis}
            return [table, {i: axis + i for i in range(ranks[1])}]
    return [{} for _ in ranks]


def leading_axis(shape: Shape, axis: int, reshaped: Shape) -> int | None:
    """The axis of `reshaped` with as many elements before it as `axis` has in `shape`, if there is one."""
    before = math.prod(shape[:axis])
    return next((i for i, n in enumerate(reshaped) if n > 1 and math.prod(reshaped[:i]) == before), None)

"""Cut a product whose weight is too large to load at once into products with slices of that weight.

Each gives its own columns of the result, so nothing is summed in another order.
"""

import math
from typing import NamedTuple

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Value
from ipusim.passes.remote.regions import lend_to_regions
from ipusim.passes.remote.room import Room, remote_source

_GRAIN = 16  # columns; the AMP works on such groups
_MOST_PREFETCHED = 16  # pieces of one weight. With more, their code outweighs what overlapping them saves


class _Cut(NamedTuple):
    operands: range
    axis: int  # of each of those
    result_axis: int


def cut_large_weights(graph: Graph, room: Room) -> None:
    lend_to_regions(graph, room)
    for each in (*graph.subgraphs(), graph):
        for node in each:
            for cut in _cuts(node):
                weights = [node.inputs[index] for index in cut.operands]
                size, extent = sum(x.type.bytes for x in weights), weights[0].shape[cut.axis]
                if remote_source(weights[0]) and (width := _width(size, extent, room)) < extent:
                    _replace(each, node, cut, [range(extent)[i : i + width] for i in range(0, extent, width)])
                    break


def _cuts(node: Node) -> list[_Cut]:
    match node.op:
        case ops.MatMul():
            return [_Cut(range(1, 2), -1, -1), _Cut(range(1), -2, -2)]
        case ops.QuantizedMatMul(backward=backward):
            return [_Cut(range(1, len(node.inputs)), int(backward), -1)]
        case ops.Conv(groups=1):
            return [_Cut(range(1, 2), 0, 1)]
    return []


def _width(size: int, extent: int, room: Room) -> int:
    """Of each piece but the last, which is no wider."""
    most = min(room) if size <= _MOST_PREFETCHED * room.prefetched else room.loaded
    if size <= most:
        return extent
    fitting = max(extent * most // size, 1)
    grain = _GRAIN if fitting >= _GRAIN else 1
    count = math.ceil(extent / (fitting - fitting % grain))
    return math.ceil(extent / count / grain) * grain


def _replace(graph: Graph, node: Node, cut: _Cut, spans: list[range]) -> None:
    b, pieces = Builder(graph, added_by=node.origin.added_by).like(node), []
    for span in spans:
        inputs = (
            _sliced(b, x, cut.axis, span) if i in cut.operands else x for i, x in enumerate(node.inputs)
        )
        pieces.append(b(node.op, *inputs))
    joined = b.node(ops.Concat(cut.result_axis % node.output.type.rank), *pieces, outputs=node.outputs)
    graph.move_constraints(node, joined)
    graph.erase(node)


def _sliced(b: Builder, x: Value, axis: int, span: range) -> Value:
    """Before any transpose, so that a piece is loaded in the order in which it is stored."""
    if x.producer and isinstance(turn := x.producer.op, ops.Transpose):
        return b(turn, _sliced(b, x.producer.inputs[0], turn.perm[axis], span))
    return b(ops.Slice.along(x.shape, axis % x.type.rank, span), x)

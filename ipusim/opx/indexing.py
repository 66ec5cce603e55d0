"""The Opxs of the ops that check indices, write at them and find them, the bitcast and the FFT."""

from ipusim import ops
from ipusim.ir import Node
from ipusim.opx.core import scatter_target
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Tensor
from ipusim.tilelib import recode, rows
from ipusim.tilelib.gather import scatter
from ipusim.tilelib.top_k import top_k


@opx(ops.Bitcast)
def bitcast(g: Lowering, node: Node, op: ops.Bitcast, x: Tensor) -> Tensor:
    return recode.bitcast(g, x, op.to, node.name)


@opx(ops.CheckIndices)
def check_indices(g: Lowering, node: Node, op: ops.CheckIndices, indices: Tensor) -> Tensor:
    return recode.check_indices(g, indices, op.reference, node.name)


@opx(ops.Fft)
def fft(g: Lowering, node: Node, op: ops.Fft, x: Tensor) -> Tensor:
    return rows.fft(g, x, op.inverse, node.name)


@opx(ops.GatherInRows)
def gather_in_rows(g: Lowering, node: Node, op: ops.GatherInRows, table: Tensor, indices: Tensor) -> Tensor:
    return rows.gather_in_rows(g, table, indices, node.name)


@opx(ops.Scatter)
def scatter_(
    g: Lowering, node: Node, op: ops.Scatter, table: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    table = scatter_target(g, node, table)
    write = rows.scatter_in_rows if isinstance(op, ops.ScatterInRows) else scatter
    write(g, table, indices, updates, op.combiner, node.name)
    return table


@opx(ops.TopK)
def top_k_(g: Lowering, node: Node, op: ops.TopK, x: Tensor) -> tuple[Tensor, Tensor]:
    return top_k(g, x, op.k, op.largest, node.name)

"""Run the chosen products and look-ups in pieces, with their gradients and recomputations.

A weight's gradient is as large as the weight. Where it only goes into an accumulator, each piece is added
there as it is made, so the whole never exists. It still does if it is anchored, if automatic loss scaling
inspects it, or if the optimiser accumulates into its velocity.

A matmul is divided along the longest of M, K and N, and a gather along the table's rows. Pieces of K are
summed in float and rounded once. From about eight pieces, LAMB's norm has to rearrange the whole table.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ipusim import ops
from ipusim.errors import Error, listed
from ipusim.ir import Builder, Graph, Kind, Node, Op, Value, aliases
from ipusim.ops.projected_loss import AccumulateProjectedNllGrad, ProjectedLoss, ProjectedNllGrad
from ipusim.ops.serial import AccumulateProduct, AccumulateRows, SerialGather, SerialMatMul, SerialScatterAdd
from ipusim.ops.state import Accumulation
from ipusim.ops.views import reshaped
from ipusim.passes.globs import matches_node
from ipusim.passes.prune import erase_dead

_PLAIN_SUM = ops.Accumulate(Accumulation.ADD)


def serialize(graph: Graph, pieces: Mapping[str, int], anchored: Collection[str] = ()) -> None:
    """Of the globs that match a node, the last counts."""
    if not pieces:
        return
    nodes = [node for each in (graph, *graph.subgraphs()) for node in each if extent(node)]
    chosen: dict[Node, int] = {}
    for glob, count in pieces.items():
        found = [node for node in nodes if matches_node(node, glob)]
        if not found:
            known = {node.name: None for node in nodes if not node.settings.backward}
            raise Error(f"serialize {glob!r} matches no matmul or gather; the model has {listed(known)}")
        if count > (longest := max(map(extent, found))):
            raise Error(f"serialize {glob!r} asks for {count} pieces, but the longest axis has {longest}")
        chosen |= {node: min(int(count), extent(node)) for node in found}
    for node, count in chosen.items():
        if count > 1 and not isinstance(node.op, ProjectedLoss):  # which has its pieces already
            node.op = _serial(node, count)
    kept = {*graph.outputs.values(), *(graph.values[name] for name in anchored if name in graph.values)}
    for node in graph:
        if node.op == _PLAIN_SUM and aliases.owner(node.inputs[0]).kind is Kind.ACCUMULATOR:
            _accumulate_piecewise(graph, node, kept)


def extent(node: Node) -> int:
    """Of the axis that would be divided; 0 if there is none."""
    match node.op:
        case ops.MatMul():
            return max(*node.inputs[0].shape[-2:], node.inputs[1].shape[-1])
        case ops.QuantizedMatMul(output_axis=axis):
            return node.inputs[1].shape[axis]
        case ProjectedLoss():
            return max(node.inputs[0].shape)
        case ops.Gather(axis=axis) | ops.ScatterAdd(axis=axis):
            return node.inputs[0].shape[axis]
    return 0


def _serial(node: Node, pieces: int) -> Op:
    if isinstance(node.op, ops.QuantizedMatMul):
        return replace(node.op, pieces=pieces)
    if isinstance(node.op, ops.MatMul):
        return SerialMatMul(node.op.to, pieces=pieces)
    assert isinstance(node.op, ops.Gather | ops.ScatterAdd)
    return (SerialGather if isinstance(node.op, ops.Gather) else SerialScatterAdd)(node.op.axis, pieces)


def _accumulate_piecewise(graph: Graph, accumulate: Node, kept: Collection[Value]) -> None:
    total, gradient = accumulate.inputs
    found = _Terms(accumulate, kept)
    found.add(gradient)
    if not any(isinstance(term, Node) for term in found.terms):
        return
    b, made = Builder(graph, added_by="Serialize"), []
    for count, term in enumerate(found.terms, 1):
        output = accumulate.output if count == len(found.terms) else graph.temporary_name(total)
        if isinstance(term, Value):
            own = b.like(accumulate).with_settings(priority=0.0)
            made.append(own.node(_PLAIN_SUM, total, reshaped(own, term, total.shape), outputs=[output]))
        else:
            made.append(_accumulating(b.like(term), term, total, output))
        total = made[-1].output
    # What waited for a part of the gradient, as a recomputation does, now waits for its accumulation.
    for node, count in (*found.replaced.items(), (accumulate, len(made))):
        for later in node.before if count else ():
            graph.constrain(made[count - 1], later)
    graph.erase(accumulate)
    for node in reversed(found.replaced):
        graph.erase(node)
    erase_dead(graph, (x.producer for node in found.replaced for x in node.inputs if x.producer))


def _accumulating(b: Builder, term: Node, total: Value, output: str | Value) -> Node:
    """The node that does the work of `term`, and adds the result to the total."""
    if isinstance(term.op, SerialMatMul):
        node = b.node(AccumulateProduct(term.op.pieces), total, *term.inputs, outputs=[output])
    elif isinstance(term.op, ProjectedNllGrad):
        op = AccumulateProjectedNllGrad(**vars(term.op))
        node = b.node(op, total, *term.inputs, outputs=[output, *term.outputs[1:]])
    else:
        assert isinstance(term.op, SerialScatterAdd)
        _, indices, rows = term.inputs
        rows = rows if rows.dtype == total.dtype else b(ops.Cast(total.dtype), rows)
        node = b.node(AccumulateRows(term.op.axis, term.op.pieces), total, indices, rows, outputs=[output])
    node.origin = term.origin
    return node


class _Terms:
    """What a gradient is the sum of: nodes that can add to the accumulator themselves, and other values."""

    def __init__(self, accumulate: Node, kept: Collection[Value]) -> None:
        self._accumulate, self._kept = accumulate, kept
        self.terms: list[Node | Value] = []
        self.replaced: dict[Node, int] = {}  # each with the number of terms up to its last

    def add(self, x: Value) -> None:
        node = x.producer
        if node and isinstance(node.op, ops.Broadcast) and node.inputs[0].scalar() == 0:
            return
        if not node or x is not node.outputs[0] or not self._can_replace(node):
            self.terms.append(x)
            return
        if not isinstance(node.op, SerialMatMul | ProjectedNllGrad):
            for operand in node.inputs[: 1 + isinstance(node.op, ops.Add)]:
                self.add(operand)
        if isinstance(node.op, SerialMatMul | SerialScatterAdd | ProjectedNllGrad):
            self.terms.append(node)
        self.replaced[node] = len(self.terms)

    def _can_replace(self, node: Node) -> bool:
        y, own, theirs = node.output, node.settings, self._accumulate.settings
        if y in self._kept or len(y.consumers) > 1 or (own.ipu, own.stage) != (theirs.ipu, theirs.stage):
            return False
        if isinstance(node.op, SerialScatterAdd):
            return y.shape == self._accumulate.output.shape
        if isinstance(node.op, ProjectedNllGrad):  # the other terms may wait for its gradient of x
            return type(node.op) is ProjectedNllGrad and node.op.wanted[0] and not self.terms
        if isinstance(node.op, ops.Add):
            return node.inputs[0] is not node.inputs[1] and all(x.type == y.type for x in node.inputs)
        return isinstance(node.op, SerialMatMul | ops.Identity | ops.Reshape)

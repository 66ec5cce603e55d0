"""Accumulate each part of a tied weight's gradient in the stage that makes it.

Otherwise the early part, as large as the weight, would wait in a stash for the late one. It still does if
the whole gradient is needed, by an anchor or by automatic loss scaling.
"""

from collections.abc import Collection

from ipusim import ops
from ipusim.ir import Builder, Graph, Node
from ipusim.ops.state import Accumulation
from ipusim.ops.views import zeros
from ipusim.passes.multi.stages import stage_of


def accumulate_tied_gradients(graph: Graph, anchored: Collection[str]) -> None:
    returned = graph.returned(anchored)
    waiting = [node for node in graph if _adds_gradient(node)]
    while waiting:
        late = waiting.pop()
        total = late.inputs[1]
        while (adder := total.producer) and len(total.consumers) == 1 and total not in returned:
            if not isinstance(adder.op, ops.Add | ops.ScatterAdd | ops.Identity) or not _beside(adder, late):
                break
            if any(x.type != total.type for x in adder.inputs[: 1 + isinstance(adder.op, ops.Add)]):
                break
            total = adder.inputs[0]
            if (maker := total.producer) and not _beside(maker, late):
                if maker.settings.ipu == late.settings.ipu and not isinstance(adder.op, ops.Identity):
                    waiting.append(_split(graph, late, adder, maker))
                break


def _adds_gradient(node: Node) -> bool:
    op = node.op
    return isinstance(op, ops.Accumulate) and op.kind is Accumulation.ADD


def _beside(a: Node, b: Node) -> bool:
    return (stage_of(a), a.settings.context) == (stage_of(b), b.settings.context)


def _split(graph: Graph, late: Node, adder: Node, maker: Node) -> Node:
    """Take the first operand out of the sum, and accumulate it where `maker` runs."""
    b = Builder(graph, added_by="AccumulateTiedGradients")
    accumulator, _, *scalars = late.inputs
    early = b.like(late).with_settings(stage=maker.settings.stage)
    done = early(late.op, accumulator, adder.inputs[0], *scalars, output=graph.temporary_name(accumulator))
    graph.set_input(late, 0, done)
    if isinstance(adder.op, ops.ScatterAdd):
        graph.set_input(adder, 0, zeros(b.like(adder), done.type.with_dtype(adder.output.dtype)))
    else:
        rest = b.like(adder).node(ops.Identity(), adder.inputs[1], outputs=adder.outputs)
        graph.move_constraints(adder, rest)
        graph.erase(adder)
    assert done.producer
    return done.producer

"""Fuse the gradients of Nll and of the softmax before it, and then the loss itself.

    p = Softmax(x)                                 p = Softmax(x)
    loss = Nll(p, y)                        ->     dx, loss = NlllWithSoftmaxGradDirect(p, y, dloss)
    dx = SoftmaxGrad(p, NllGrad(p, y, dloss))

The fused gradient is p - one_hot(y). It divides by nothing, so it stays right when p underflows.
An Nll of logits holds its own softmax. Its gradient has LogSoftmaxGrad, and fuses in the same two steps.
"""

from collections.abc import Sequence

from ipusim import ops
from ipusim.ir import Builder, Graph, Node, Op, Value, joint_sources
from ipusim.ir.walks import downstream
from ipusim.passes.matching import same_place


def softmax_grad_direct(graph: Graph) -> None:
    for node in _sweep(graph, "SoftmaxGradDirect"):
        op = node.op
        if not isinstance(op, ops.NllGrad) or op.log_probability or graph.is_output(node.output):
            continue
        p = node.inputs[0]
        match list(node.output.consumers):
            case [user] if (
                user.op == (ops.LogSoftmaxGrad if op.logits else ops.SoftmaxGrad)(p.type.rank - 1)
                and user.inputs == [p, node.output]
                and same_place(node, user)
                and user not in downstream(later for later in node.before if later is not user)
            ):
                direct = ops.SoftmaxGradDirect(op.reduction, op.ignore_index, op.logits)
                _fuse(graph, direct, node, user, user.outputs)


def nlll_with_softmax_grad_direct(graph: Graph) -> None:
    for node in _sweep(graph, "NlllWithSoftmaxGradDirect"):
        if isinstance(op := node.op, ops.SoftmaxGradDirect) and (forward := _loss_beside(node, op)):
            fused = ops.NlllWithSoftmaxGradDirect(op.reduction, op.ignore_index, op.logits)
            _fuse(graph, fused, node, forward, [node.output, forward.output])


def _loss_beside(gradient: Node, op: ops.SoftmaxGradDirect) -> Node | None:
    """The Nll of which this is the gradient, if the two can run as one."""
    for forward in gradient.inputs[0].consumers:
        if (
            forward.op == ops.Nll(op.reduction, op.ignore_index, logits=op.logits)
            and forward.inputs == gradient.inputs[:2]
            and same_place(gradient, forward)
            and downstream([forward]).isdisjoint(gradient.predecessors())
            and downstream([gradient]).isdisjoint(forward.predecessors())
        ):
            return forward
    return None


def _sweep(graph: Graph, pattern: str) -> list[Node]:
    return [node for node in graph if pattern not in node.settings.excluded_patterns]


def _fuse(graph: Graph, op: Op, kept: Node, other: Node, outputs: Sequence[Value]) -> None:
    """The new node has the inputs and settings of `kept`, and the constraints of both."""
    b = Builder(graph, added_by=op.type).like(kept).but(sources=joint_sources([kept, other]))
    fused = b.node(op, *kept.inputs, outputs=outputs)
    for node in (other, kept):
        graph.move_constraints(node, fused)
        graph.erase(node)

"""Choose what lives in streaming memory.

Step counts, small biases, masks that many nodes read and a model's state stay on the tiles.
"""

import math
from collections.abc import Collection, Iterable

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Builder, Context, Graph, Kind, Role, Tag, Value, aliases
from ipusim.ir.walks import downstream
from ipusim.ops.projected_loss import ProjectedLoss
from ipusim.ops.remote import RemoteStore
from ipusim.passes.training.state import state_variable
from ipusim.target import Target

_LAYERS = (*ops.PRODUCTS, ops.Gather, ProjectedLoss, ops.Loop, ops.If)
_MOST_LOADS = 2  # of a constant that is no layer's weight. One with more readers is a mask or a table for all


def offload_state(state: Iterable[Value], accumulates: bool, anchored: Collection[str]) -> None:
    for x in state:
        writers = aliases.writers(x)
        if kept := [y.name for y in (x, *(node.output for node in writers)) if y.name in anchored]:
            raise Error(f"cannot anchor {kept[0]!r}: with offload_state it leaves the tiles; use read()")
        if accumulates and writers[0].settings.context is Context.NORMAL:
            raise Error(
                "offload_state cannot move a velocity that also accumulates every micro-batch's gradient; "
                "it takes no more memory than an accumulator would, so leave offload_state off"
            )
        x.is_remote = True


def offload_weights(graph: Graph, target: Target, anchored: Collection[str]) -> None:
    """Their accumulators go too. A weight that is returned stays, since the tiles must send it."""
    staying = {x for y in graph.returned(anchored) for x in aliases.owners(y)}
    weights = [x for x in graph.values.values() if _is_weight(x) and x not in staying]
    if not weights:
        raise Error(
            "offload_weights has nothing to work on: the model has no weights that it does not return"
        )
    least_bytes = target.streaming_latency_seconds * target.streaming_ipu_bytes_per_second
    for x in [x for x in weights if _is_worth_loading(x, least_bytes)] or weights:
        x.is_remote = True
    for x in graph.with_kind(Kind.ACCUMULATOR):
        x.is_remote = bool(x.of and x.of.is_remote) and x not in staying


def offload_waiting_gradients(graph: Graph) -> None:
    """Those that have no accumulator, and whose updates wait for the joint norm of them all."""
    gradients = (x for x in graph.with_kind(Kind.GRADIENT, Kind.WHOLE_GRADIENT) if x.of and x.of.is_remote)
    norms = [node for x in gradients for node in x.consumers if isinstance(node.op, ops.SquaredNorm)]
    late = downstream(norms).difference(norms)
    for norm in {node.inputs[0]: node for node in norms}.values():
        [gradient] = norm.inputs
        b = Builder(graph, added_by="OffloadWeights").like(norm, f"{gradient.name}_store")
        remote = state_variable(b, Tag(Kind.WHOLE_GRADIENT, gradient.of, "Waiting___"), gradient.type)
        remote.is_remote = True
        stored = b.with_settings(priority=math.inf)(RemoteStore(), remote, gradient)
        graph.redirect([node for node in gradient.consumers if node in late], gradient, stored)


def _is_weight(x: Value) -> bool:
    is_stored = x.role in (Role.CONSTANT, Role.VARIABLE) and x.kind is Kind.PLAIN and not x.is_state
    return is_stored and x.type.size > 1 and bool(x.consumers)


def _is_worth_loading(x: Value, least_bytes: float) -> bool:
    """A layer's matrix always is. A bias is not, if starting its transfer takes longer than its bytes."""
    readers = aliases.readers(aliases.views(x))
    if sum(extent > 1 for extent in x.shape) > 1 and any(isinstance(node.op, _LAYERS) for node in readers):
        return True
    return x.type.bytes >= least_bytes and (x.is_trained or len(readers) <= _MOST_LOADS)

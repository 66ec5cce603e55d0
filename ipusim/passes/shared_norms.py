"""Have each batch norm take its statistics over a group of replicas, as if their batches were one."""

from dataclasses import replace

from ipusim import ops
from ipusim.errors import Error
from ipusim.ir import Graph
from ipusim.ops.training_forms import unbiased_variance


def share_batch_norms(graph: Graph, replicas: int) -> None:
    norms = [node for node in graph.all_nodes() if isinstance(node.op, ops.BatchNormalization)]
    if not norms:
        raise Error("norm_replicas is for batch normalisation in training mode, and the model has none")
    for node in norms:
        assert isinstance(node.op, ops.BatchNormalization)
        x, inverse_std = node.inputs[0].type, node.outputs[2]
        own, shared = (unbiased_variance(x, inverse_std.type, node.op.epsilon, n) for n in (1, replicas))
        node.op = replace(node.op, replicas=replicas)
        for reader in inverse_std.consumers:
            reader.op = shared if reader.op == own else reader.op

"""Whether what `forward` leaves in plain attributes changes its next call.

A table that it makes once, or a result that it keeps for display, does not. A hidden state or a cache does.
"""

from collections import Counter

from torch import fx
from torch.export import ExportedProgram

from ipusim.torch_io.obstacles import storage_of

EARLIER = "ipusim.earlier"  # annotates the nodes of the first of two calls


def computes_alike(once: ExportedProgram, twice: ExportedProgram) -> bool:
    """`twice` returns the results of a second call. Its first inputs are for that one."""
    stored = [storage_of(node) for node in twice.graph.find_nodes(op="placeholder")]
    left = [storage_of(node) for node in twice.graph.nodes if _is_earlier(node)]
    for node in twice.graph.nodes:
        writes = hasattr(node.target, "_schema") and node.target._schema.is_mutable and not _is_earlier(node)
        if writes and storage_of(node) in left and storage_of(node) not in stored:
            return False
    return _work(once) == _work(twice)


def _work(program: ExportedProgram) -> Counter[str]:
    """The calls that its results need, and the inputs, without the writes to buffers."""
    stored = [storage_of(node) for node in program.graph.find_nodes(op="placeholder")]
    work, needed = Counter[str](), {program.graph.output_node()}
    for node in reversed(program.graph.nodes):
        if node in needed and node.op != "output":
            if node.name in program.graph_signature.user_inputs:
                work[node.name] += 1
            elif node.op == "call_function" and storage_of(node) not in stored:
                work[f"{node.target}{fx.map_arg((node.args, node.kwargs), lambda _: None)}"] += 1
        if node in needed and not (_is_earlier(node) and storage_of(node) in stored):
            needed.update(node.all_input_nodes)
    return work


def _is_earlier(node: fx.Node) -> bool:
    return node.op == "call_function" and EARLIER in node.meta.get("custom", {})

"""The IR as PopART's JSON, with PopART's names for the ops that mean the same."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ipusim import ops
from ipusim.ir import Graph, Kind, Node, Value
from ipusim.popart.tensors import data_type

_TYPES = {"Broadcast": "Expand", "GeluTanh": "Gelu", "Gelu": "GeluErf", "Neg": "Negate", "Sub": "Subtract"}


def serialize(graph: Graph, name: str, operators: Mapping[str, str], in_place: bool) -> str:
    """`operators` has the ONNX operator that made each tensor, which names what is only a formula to us."""
    graphs = {name: graph} | {each.name: each for each in graph.subgraphs()}
    return json.dumps(
        {name: [_op(node, operators, in_place) for node in each] for name, each in graphs.items()}, indent=1
    )


def _op(node: Node, operators: Mapping[str, str], in_place: bool) -> dict[str, Any]:
    placement = {"__ipu_number": node.settings.ipu, "__pipeline_stage": node.settings.stage}
    attributes = {key: str(value) for key, value in placement.items() if value is not None}
    attributes["recompute"] = "YES" if node.output.kind is Kind.RECOMPUTED else "NO"
    return {
        "name": node.name,
        "type": _type(node, operators, in_place),
        "inputs": _tensors(node.inputs),
        "outputs": _tensors(node.outputs),
        "attributes": attributes | {"schedulePriority": str(node.settings.priority)},
    }


def _type(node: Node, operators: Mapping[str, str], in_place: bool) -> str:
    """A view never copies, so it is what PopART calls in place."""
    own = node.op.type
    stem = operators.get(node.output.name, own) if isinstance(node.op, ops.Map) else _TYPES.get(own, own)
    return stem + ("Inplace" if node.op.is_view and in_place else node.type.removeprefix(own))


def _tensors(values: Sequence[Value]) -> list[dict[str, str]]:
    return [
        {
            "index": str(index),
            "name": x.name,
            "shape": f"[{' '.join(map(str, x.shape))}]",
            "data_type": data_type(x.dtype).name,
        }
        for index, x in enumerate(values)
    ]

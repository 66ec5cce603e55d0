"""The IR as text. Equal graphs, attributes and settings print alike."""

from __future__ import annotations

from dataclasses import MISSING, fields
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from ipusim.dtypes import short_name
from ipusim.ir.kinds import Role

if TYPE_CHECKING:
    from ipusim.ir.graph import Graph, Node, Value

_LARGEST_SHOWN = 8  # elements of a constant


def changed_fields(record: Any) -> list[str]:
    values = ((field, getattr(record, field.name)) for field in fields(record) if field.repr)
    return [
        f"{field.name}={attribute(value)}"
        for field, value in values
        if field.default is MISSING or repr(value) != repr(field.default)
    ]


def attribute(value: Any) -> str:
    match value:
        case tuple() | list():
            return f"({','.join(map(attribute, value))})"
        case frozenset():
            return attribute(sorted(value))
        case range():
            return f"{value.start}:{value.stop}" + (f":{value.step}" if value.step != 1 else "")
        case np.dtype():
            return short_name(value)
        case Enum():
            return str(value.value)
        case float():
            return f"{value:.6g}"
        case str() | np.generic():
            return str(value)
    return repr(value)


def graph_lines(graph: Graph) -> list[str]:
    lines = [f"graph {graph.name}({', '.join(map(repr, graph.inputs))}):"]
    stored = (value for value in graph.values.values() if value.role in (Role.VARIABLE, Role.CONSTANT))
    lines += [f"  {value} = {value.role.value}{_contents(value)}" for value in stored if not _inline(value)]
    lines += [f"  {_line(node)}" for node in graph.sorted()]
    outputs = (_use(y) if y.name == name else f"{_use(y)} as {name}" for name, y in graph.outputs.items())
    lines.append(f"  return {', '.join(outputs)}".rstrip())
    return lines


def _line(node: Node) -> str:
    arguments = [*map(_use, node.inputs), *changed_fields(node.op)]
    notes = changed_fields(node.settings)
    if node.overwrites is not None and node.op.updates is None:
        notes.append(f"overwrites={_use(node.inputs[node.overwrites])}")
    if node.after:
        notes.append(f"after={attribute(tuple(earlier.name for earlier in node.after))}")
    if node.spans:
        notes.append(f"call={'/'.join(span.function for span in node.spans)}")
    if node.name != node.op.type:
        notes.insert(0, node.name)
    comment = f"  # {' '.join(notes)}" if notes else ""
    return f"{', '.join(map(repr, node.outputs))} = {node.type}({', '.join(arguments)}){comment}"


def _inline(value: Value) -> bool:
    return not value.shape and value.scalar() is not None


def _use(value: Value) -> str:
    return attribute(value.scalar()) if _inline(value) else f"%{value.name}"


def _contents(value: Value) -> str:
    array = value.known() if value.type.size <= _LARGEST_SHOWN else None
    return "" if array is None else attribute(array.ravel().tolist())

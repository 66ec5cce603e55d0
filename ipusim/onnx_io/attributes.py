"""A node's attributes as Python values, and those that PopART reserves as `Settings`."""

import keyword
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto

from ipusim.dtypes import FLOAT, HALF, DType
from ipusim.errors import Error, SimulationWarning, unknown
from ipusim.ir import Settings, Value

PARTIALS = {"float": FLOAT, "half": HALF}
_RESERVED = {
    "__ipu_number": ("ipu", AttributeProto.INT),
    "__pipeline_stage": ("stage", AttributeProto.INT),
    "__partials_type": ("partials", AttributeProto.STRING),
    "__available_memory": ("memory_proportion", AttributeProto.FLOAT),
    "__schedule_priority": ("priority", AttributeProto.FLOAT),
    "__exclude_patterns": ("excluded_patterns", AttributeProto.STRINGS),
    "__recompute_output_in_backward_pass": ("recompute", AttributeProto.INT),
    "__inplace_op_names": ("inplace_names", AttributeProto.STRINGS),
    "__inplace_op_priorities": ("inplace_priorities", AttributeProto.FLOATS),
}
# They say nothing about the computation: a debugger's id, and hints for opsets before 6 and for outlining.
_IDLE = ("__debug_info_id", "__outline", "consumed_inputs")


def read_attributes(node: onnx.NodeProto, schema: Any, outer: Settings) -> tuple[dict[str, Any], Settings]:
    """A name that Python reserves, such as `lambda`, gets an underscore."""
    attributes: dict[str, Any] = {}
    changes: dict[str, Any] = {}
    declared = _declared_types(schema) if schema else {}
    for attribute in node.attribute:
        name = attribute.name
        field, expected = _RESERVED.get(name, (None, declared.get(name)))
        if expected not in (None, attribute.type):
            kind = AttributeProto.AttributeType.Name(expected).lower()
            raise Error(f"the attribute {name!r} must be of type {kind}")
        if field:
            changes[field] = _setting(field, _value(attribute))
        elif name.startswith(_IDLE):
            continue
        elif name.startswith("__"):
            warnings.warn(f"the node attribute {name} has no effect", SimulationWarning, 1)
        elif expected is None and schema:
            raise unknown("attribute", name, declared)
        else:
            attributes[f"{name}_" if keyword.iskeyword(name) else name] = _value(attribute)
    if not changes:
        return attributes, outer
    names, priorities = changes.pop("inplace_names", []), changes.pop("inplace_priorities", [])
    if len(names) != len(priorities):
        raise Error("__inplace_op_names and __inplace_op_priorities must be of one length")
    if names:
        changes["inplace_priorities"] = tuple(zip(names, priorities, strict=True))
    return attributes, replace(outer, **changes)


def check_input_types(schema: Any, inputs: Sequence[object]) -> None:
    """Leniently: a dtype passes if the operator's newest version takes it for any input."""
    for x in inputs:
        if schema and isinstance(x, Value) and x.dtype not in _dtypes(schema.domain, schema.name):
            raise Error(f"the operator takes no tensors of {x.dtype}, such as {x.name!r}")


@cache
def _dtypes(domain: str, operator: str) -> set[DType]:
    schema: Any = onnx.defs.get_schema(operator, domain)
    allowed = " ".join(name for each in schema.inputs for name in each.types)
    allowed += "(int32) (uint32)" * ("(int64)" in allowed)  # as PopART allows
    return {
        onnx.helper.tensor_dtype_to_np_dtype(code)
        for code in onnx.helper.get_all_tensor_dtypes()
        if f"({TensorProto.DataType.Name(code).lower()})" in allowed
    }


@cache
def _declared_types(schema: Any) -> dict[str, Any]:
    return {name: attribute.type.value for name, attribute in schema.attributes.items()}


def _value(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [each.decode(errors="replace") for each in attribute.strings]
    if attribute.ref_attr_name or attribute.type == AttributeProto.UNDEFINED:
        raise Error(f"the attribute {attribute.name!r} has no value")
    return onnx.helper.get_attribute_value(attribute)


def _setting(field: str, value: Any) -> Any:
    match field:
        case "partials" if value.lower() not in PARTIALS:
            raise unknown("partials type", value, PARTIALS)
        case "partials":
            return PARTIALS[value.lower()]
        case "recompute" if value not in (0, 1, 2):
            raise Error(f"its recomputation must be 0 (open), 1 (checkpoint) or 2 (recompute), not {value}")
        case "recompute":
            return (None, False, True)[value]
        case "excluded_patterns":
            return frozenset(value)
        case "ipu" | "stage" if value < 0:
            raise Error(f"its {field} cannot be {value}")
        case "priority" if math.isnan(value):
            raise Error("its schedule priority cannot be NaN")
        case "inplace_priorities" if any(map(math.isnan, value)):
            raise Error("its in-place priorities cannot be NaN")
        case "memory_proportion" if not 0 < value <= 1:
            raise Error(f"its available memory must be above 0 and at most 1, not {value:g}")
    return value

"""Operators that are defined by other operators: a model's own functions, and those of the ONNX standard."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx

from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.limits import MOST_NESTING, check_nodes
from ipusim.onnx_io.nodes import at_any_depth, subgraphs


class LocalFunctions:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._sizes: dict[int, int] = {}
        if self._functions:
            check_nodes(self._size(model.graph.node, 0))

    def find(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload)) if self._functions else None

    def _size(self, nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        """The count of nodes after inlining, which doubles with each function that calls the next twice."""
        total = 0
        for node in at_any_depth(nodes):
            if (function := self.find(node)) and id(function) not in self._sizes:
                if depth > MOST_NESTING:
                    raise Error(
                        f"the function {function.name!r} calls itself, or lies {MOST_NESTING} calls deep"
                    )
                self._sizes[id(function)] = self._size(function.node, depth + 1)
            total += 1 + self._sizes.get(id(function), 0)
        return total


@cache
def schema_of(domain: str, operator: str, opset: int) -> Any:
    """The operator's `OpSchema`, or None. An operator that is newer than the opset gets its newest schema."""
    if not onnx.defs.has(operator, domain):
        return None
    if 0 <= opset < 2**31 and onnx.defs.has(operator, opset, domain):
        return onnx.defs.get_schema(operator, opset, domain)
    return onnx.defs.get_schema(operator, domain)


def has_standard_body(domain: str, operator: str, opset: int) -> bool:
    schema = schema_of(domain, operator, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def standard_body(
    schema: Any, node: onnx.NodeProto, inputs: Sequence[object], opset: int
) -> onnx.FunctionProto:
    """Some bodies depend on the node's attributes and on the types of its inputs."""
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Error(f"it takes {schema.min_input} to {schema.max_input} inputs, not {len(inputs)}")
    given = {each.name for each in node.attribute}
    if missing := [name for name, each in schema.attributes.items() if each.required and name not in given]:
        raise Error(f"it needs the attribute {missing[0]!r}")
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    try:
        if schema.has_context_dependent_function:
            types = [_type_proto(x).SerializeToString() for x in inputs]
            types += [b""] * (len(node.input) - len(types))
            body = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        else:
            body = schema.get_function_with_opset_version(version)
    except Exception as error:  # whatever the C++ of the `onnx` package throws
        raise Error(f"its inputs and attributes do not fit the operator: {error}") from None
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise Error("its inputs and attributes do not fit the operator")
    function.attribute_proto.extend(
        x.default_value for x in schema.attributes.values() if x.default_value.name
    )
    return function


def _type_proto(x: object) -> onnx.TypeProto:
    if not isinstance(x, Value):
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)


def bound_nodes(function: onnx.FunctionProto, call: onnx.NodeProto) -> Sequence[onnx.NodeProto]:
    """The function's nodes, with the call's attributes in place of the references to them."""
    if not any(each.ref_attr_name for node in at_any_depth(function.node) for each in node.attribute):
        return list(function.node)
    body = onnx.GraphProto(node=function.node)
    _bind(body, {each.name: each for each in (*function.attribute_proto, *call.attribute)})
    return list(body.node)


def _bind(graph: onnx.GraphProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for node in graph.node:
        for inner in subgraphs(node):
            _bind(inner, given)
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]

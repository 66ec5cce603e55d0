"""`builder.aiOnnx.add([x, y])`: the functions that write nodes.

Those of ONNX come from its schemas, by PopART's rule for the order of arguments: the inputs, the number of
outputs if that varies, the required attributes, then the optional ones, each lot in alphabetical order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx
from onnx import AttributeProto

from ipusim.errors import Error
from ipusim.ir import registered_ops
from ipusim.onnx_io.functions import has_standard_body
from ipusim.onnx_io.registry import CONVERTERS, find_converter
from ipusim.popart.tensors import data_type

MANY = 2**31 - 1
_RESERVED_WORDS = ("And", "If", "Not", "Or", "Xor")
_SPARSE = "is_value_sparse"


class NodeWriter(Protocol):
    """What an operator needs of a `Builder`."""

    @property
    def aiOnnx(self) -> Opset: ...

    def add_node(
        self,
        domain: str,
        type: str,
        inputs: Sequence[str],
        outputs: int,
        attributes: Sequence[AttributeProto],
        name: str,
    ) -> list[str]: ...


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: int | None  # the attribute's type; None makes no attribute
    required: bool = False
    default: Any = None


@dataclass(frozen=True)
class Operator:
    domain: str
    type: str
    inputs: range
    outputs: int | None  # None is the caller's `num_outputs`
    parameters: Sequence[Parameter] = ()
    by_keyword: Sequence[Parameter] = ()
    adapt: Callable[[dict[str, Any]], None] | None = field(default=None, compare=False)
    """Rewrites the arguments, where they are not simply the node's inputs and attributes."""

    def __call__(self, builder: NodeWriter, /, *positional: Any, **keywords: Any) -> Any:
        given = self._bind(list(positional), keywords)
        if self.adapt:
            self.adapt(given)
        args = given.pop("args", [])
        inputs = [args] if isinstance(args, str) else args
        if not isinstance(inputs, Sequence) or not all(isinstance(each, str) for each in inputs):
            raise TypeError(f"the inputs of {self.type} are a list of tensor ids, not {args!r}")
        if len(inputs) not in self.inputs:
            least, most = self.inputs[0], self.inputs[-1]
            wanted = least if least == most else f"{least} or more" if most == MANY else f"{least} to {most}"
            raise Error(f"{self.type} takes {wanted} inputs, not {len(inputs)}")
        name = given.get("debugContext") or ""
        if self.type.startswith("Reduce") and np.size(given.get("axes", 0)) == 0:
            # To ONNX no axes mean all, but here they mean none. So reduce over a new one.
            inputs, given = [builder.aiOnnx.unsqueeze(inputs, [0], name)], {"axes": [0], "keepdims": 0}
        attributes = [
            attribute(each.name, value, each.kind, len(inputs))
            for each in (*self.parameters, *self.by_keyword)
            if each.kind and _is_given(value := given.get(each.name, each.default), each)
        ]
        count = self.outputs or int(given["num_outputs"])
        outputs = builder.add_node(self.domain, self.type, inputs, count, attributes, name)
        return outputs[0] if self.outputs == 1 else outputs

    def _bind(self, positional: list[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        order = [Parameter("args", None, True)] if self.inputs[-1] else []
        order += [] if self.outputs or self.adapt else [Parameter("num_outputs", None, True)]
        order += [*self.parameters, Parameter("debugContext", None)]
        if len(positional) > len(order):
            raise TypeError(f"{self.type} takes at most {len(order)} arguments, not {len(positional)}")
        given = {each.name: value for each, value in zip(order, positional, strict=False)}
        if positional and isinstance(positional[-1], str):
            last = order[len(positional) - 1]
            if last.kind != AttributeProto.STRING and not last.required:  # a name may come early
                given["debugContext"] = given.pop(last.name)
        known = [each.name for each in (*order, *self.by_keyword)]
        for name, value in keywords.items():
            if name not in known or name in given:
                raise TypeError(f"{self.type} takes each of {', '.join(known)} once, so not {name!r}")
            given[name] = value
        if missing := [each.name for each in order if each.required and each.name not in given]:
            raise TypeError(f"{self.type} needs the argument {missing[0]!r}")
        return given


class Opset:
    """The operators of one domain and version, as methods."""

    def __init__(
        self, builder: NodeWriter, name: str, version: int, operators: Mapping[str, Operator]
    ) -> None:
        self._builder, self._name, self.version, self._operators = builder, name, version, operators

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in self._operators:
            raise AttributeError(f"{self} has no operator {name!r}")
        return partial(self._operators[name], self._builder)

    def __repr__(self) -> str:
        return f"{self._name}{self.version}"

    def __dir__(self) -> list[str]:
        return list(self._operators)


class OperatorIdentifier(NamedTuple):
    domain: str
    type: str
    version: int  # of the opset from which it has this form


def getSupportedOperations(includeInternal: bool = False) -> list[OperatorIdentifier]:
    """What a model may hold. The internal ones are the ops of our own IR."""
    schemas: Any = onnx.defs.get_all_schemas_with_history()
    standard = {(each.domain, each.name, each.since_version) for each in schemas}
    found = {each for each in standard if find_converter(*each) or has_standard_body(*each)}
    for (domain, type), converters in CONVERTERS.items():
        found |= set() if onnx.defs.has(type, domain) else {(domain, type, each.since) for each in converters}
    if includeInternal:
        found |= {("ipusim", each.__name__, 1) for each in registered_ops()}
    return sorted(OperatorIdentifier(domain or "ai.onnx", type, version) for domain, type, version in found)


@cache
def onnx_operators(version: int) -> dict[str, Operator]:
    schemas: Any = onnx.defs.get_all_schemas_with_history()
    types = {each.name for each in schemas if not each.domain and each.since_version <= version}
    return {
        ("logical_" if type in _RESERVED_WORDS else "") + type.lower(): _from_schema(type, version)
        for type in sorted(types)
    }


def _from_schema(type: str, version: int) -> Operator:
    schema: Any = onnx.defs.get_schema(type, version)
    parameters = [Parameter(name, int(each.type), each.required) for name, each in schema.attributes.items()]
    parameters.sort(key=lambda each: (not each.required, each.name))
    late = [each for each in parameters if each.name == "auto_pad" and "Pool" not in type]
    if type == "Constant":
        parameters = [Parameter("value", AttributeProto.TENSOR, True), Parameter(_SPARSE, None)]
    inputs = range(schema.min_input, schema.max_input + 1)
    outputs = schema.min_output if schema.min_output == schema.max_output else None
    return Operator("", type, inputs, outputs, [each for each in parameters if each not in late], late)


def _is_given(value: Any, parameter: Parameter) -> bool:
    """An empty list leaves an optional attribute out."""
    is_empty = isinstance(value, list | tuple | np.ndarray) and not np.size(value)
    return value is not None and (parameter.required or not is_empty)


def attribute(name: str, value: Any, kind: Any, arguments: int = 0) -> AttributeProto:
    """`arguments` is the number of the node's inputs, which a subgraph may take."""
    if name == "to":
        value = data_type(value)
    value = value.value if isinstance(value, Enum) else value
    try:
        match kind:
            case AttributeProto.GRAPH:
                value = value.subgraph(0 if name.endswith("_branch") else arguments)
            case AttributeProto.TENSOR:
                value = onnx.numpy_helper.from_array(np.asarray(value))
            case AttributeProto.INT | AttributeProto.INTS:
                value = np.asarray(value, np.int64).tolist()
            case AttributeProto.FLOAT | AttributeProto.FLOATS:
                value = np.asarray(value, np.float64).tolist()
        return onnx.helper.make_attribute(name, value, attr_type=kind)
    except (AttributeError, TypeError, ValueError):
        wanted = (
            "a Builder" if kind == AttributeProto.GRAPH else AttributeProto.AttributeType.Name(kind).lower()
        )
        raise TypeError(f"the attribute {name!r} takes {wanted}, not {value!r}") from None

"""The builder's scopes, and the attributes that it puts on nodes afterwards."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto

from ipusim.errors import Error, listed, unknown
from ipusim.popart.enums import RecomputeType
from ipusim.popart.operators import attribute
from ipusim.popart.patterns import check_pattern

Outputs: TypeAlias = str | Collection[str]
"""A node is known by its outputs."""

IPU, STAGE, PHASE = "__ipu_number", "__pipeline_stage", "__execution_phase"
PARTIALS, MEMORY = "__partials_type", "__available_memory"
SERIALIZE = "__serialize_matmul_"  # and mode, factor or precision
PRODUCTS = ("MatMul", "Gemm")
CONVOLUTIONS = ("Conv", "ConvTranspose", "MultiConv")
_RECOMPUTE = "__recompute_output_in_backward_pass"
_SERIALIZATIONS = ("none", "input_channels", "reducing_dim", "output_channels")
_KINDS = {
    "i": (AttributeProto.INT, AttributeProto.INTS),
    "f": (AttributeProto.FLOAT, AttributeProto.FLOATS),
    "U": (AttributeProto.STRING, AttributeProto.STRINGS),
}


def inferred_attribute(name: str, value: Any) -> AttributeProto:
    kind = np.asarray(value).dtype.kind.replace("b", "i").replace("u", "i")
    if kind not in _KINDS or np.ndim(value) > 1:
        raise TypeError(f"the attribute {name!r} takes numbers or strings, not {value!r}")
    return attribute(name, value, _KINDS[kind][np.ndim(value)])


class Annotating:
    def __init__(self) -> None:
        self._producers: dict[str, onnx.NodeProto] = {}
        self._scoped: dict[str, Any] = {}  # the attributes that each new node gets
        self._name_scope = ""

    def virtualGraph(self, nodeOutputNames: Outputs | int | None = None, value: int = 0) -> Any:
        """`with virtualGraph(ipu)`, or `virtualGraph(outputs, ipu)` for a node that exists."""
        return self._scope_or_set(IPU, nodeOutputNames, value)

    def pipelineStage(self, nodeOutputNames: Outputs | int | None = None, value: int = 0) -> Any:
        return self._scope_or_set(STAGE, nodeOutputNames, value)

    def executionPhase(self, nodeOutputNames: Outputs | int | None = None, value: int = 0) -> Any:
        return self._scope_or_set(PHASE, nodeOutputNames, value)

    def schedulePriority(self, value: float = 0.0) -> AbstractContextManager[None]:
        return self._scope("__schedule_priority", float(value))

    def recomputeOutput(self, value: RecomputeType = RecomputeType.Undefined) -> AbstractContextManager[None]:
        return self._scope(_RECOMPUTE, value.value)

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        outer, self._name_scope = self._name_scope, f"{self._name_scope}{name}/"
        try:
            yield
        finally:
            self._name_scope = outer

    def getNameScope(self, name: str = "") -> str:
        return self._name_scope + name

    def hasVirtualGraph(self) -> bool:
        return IPU in self._scoped

    def hasPipelineStage(self) -> bool:
        return STAGE in self._scoped

    def hasExecutionPhase(self) -> bool:
        return PHASE in self._scoped

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        """That of a node, or of the open scope."""
        return self._placement(IPU, "virtualGraph", nodeOutputNames)

    def getPipelineStage(self, nodeOutputNames: Outputs | None = None) -> int:
        return self._placement(STAGE, "pipelineStage", nodeOutputNames)

    def getExecutionPhase(self, nodeOutputNames: Outputs | None = None) -> int:
        return self._placement(PHASE, "executionPhase", nodeOutputNames)

    def recomputeOutputInBackwardPass(
        self, nodeOutputNames: Outputs, value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        self._set(nodeOutputNames, _RECOMPUTE, value.value)

    def getRecomputeOutputInBackwardPass(self, nodeOutputNames: Outputs) -> bool:
        marked = self.nodeHasAttribute(_RECOMPUTE, nodeOutputNames)
        return (
            marked
            and self.getInt64NodeAttribute(_RECOMPUTE, nodeOutputNames) == RecomputeType.Recompute.value
        )

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        if prefs:
            self._set(nodeOutputName, "__inplace_op_names", list(prefs))
            self._set(nodeOutputName, "__inplace_op_priorities", list(map(float, prefs.values())))

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Collection[str]) -> None:
        if patternNames:
            self._set(nodeOutputName, "__exclude_patterns", list(map(check_pattern, patternNames)))

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        if partialsType.lower() not in ("float", "half"):
            raise unknown("partials type", partialsType, ("float", "half"))
        if (type := self._node(nodeOutputName).op_type) not in (*PRODUCTS, *CONVOLUTIONS):
            raise Error(f"only matmuls and convolutions have partials, and this node is a {type}")
        self._set(nodeOutputName, PARTIALS, partialsType)

    def getPartialsType(self, nodeOutputName: Outputs) -> str:
        given = self.nodeHasAttribute(PARTIALS, nodeOutputName)
        return self.getStringNodeAttribute(PARTIALS, nodeOutputName) if given else "FLOAT"

    def setAvailableMemoryProportion(self, nodeOutputName: Outputs, availableMemoryProportion: float) -> None:
        if not 0 < availableMemoryProportion <= 1:
            raise Error(
                f"the available memory must be above 0 and at most 1, not {availableMemoryProportion}"
            )
        self._set(nodeOutputName, MEMORY, float(availableMemoryProportion))

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        """The factor counts. Whatever the mode, the compiler splits the product's longest axis."""
        if mode not in _SERIALIZATIONS:
            raise unknown("serialisation mode", mode, _SERIALIZATIONS)
        for suffix, value in {"mode": mode, "factor": factor, "precision": keep_precision}.items():
            self._set(nodeOutputName, SERIALIZE + suffix, value)

    def addNodeAttribute(self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise Error(f"the node has {attributeName!r} already; remove that attribute first")
        self._set(nodeOutputNames, attributeName, attributeValue)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        self._node(nodeOutputNames).attribute.remove(self._attribute(attributeName, nodeOutputNames))

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [each.name for each in self._node(nodeOutputNames).attribute]

    def getInt64NodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> int:
        return int(self._attribute(attributeName, nodeOutputNames, AttributeProto.INT).i)

    def getInt64VectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[int]:
        return list(self._attribute(attributeName, nodeOutputNames, AttributeProto.INTS).ints)

    def getFloatNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> float:
        return float(self._attribute(attributeName, nodeOutputNames, AttributeProto.FLOAT).f)

    def getFloatVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[float]:
        return list(self._attribute(attributeName, nodeOutputNames, AttributeProto.FLOATS).floats)

    def getStringNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> str:
        return str(self._attribute(attributeName, nodeOutputNames, AttributeProto.STRING).s.decode())

    def getStringVectorNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> list[str]:
        found = self._attribute(attributeName, nodeOutputNames, AttributeProto.STRINGS)
        return [each.decode() for each in found.strings]

    def _scope_or_set(self, name: str, first: Outputs | int | None, value: int) -> Any:
        if isinstance(first, Collection):
            return self._set(first, name, int(value))
        return self._scope(name, int(value if first is None else first))

    @contextmanager
    def _scope(self, name: str, value: Any) -> Iterator[None]:
        outer, self._scoped = self._scoped, self._scoped | {name: value}
        try:
            yield
        finally:
            self._scoped = outer

    def _placement(self, name: str, scope: str, outputs: Outputs | None) -> int:
        if outputs is not None:
            return self.getInt64NodeAttribute(name, outputs)
        if name not in self._scoped:
            raise Error(f"no {scope} scope is open")
        return int(self._scoped[name])

    def _node(self, outputs: Outputs) -> onnx.NodeProto:
        names = [outputs] if isinstance(outputs, str) else sorted(outputs)
        node = self._producers.get(names[0]) if names else None
        if node is None or not set(names) <= set(node.output):
            raise Error(f"no node of this builder makes {listed(map(repr, names))}")
        return node

    def _attribute(self, name: str, outputs: Outputs, kind: Any = None) -> AttributeProto:
        attributes: dict[str, AttributeProto] = {each.name: each for each in self._node(outputs).attribute}
        if name not in attributes:
            raise unknown("attribute", name, attributes)
        if kind not in (None, attributes[name].type):
            held, wanted = (AttributeProto.AttributeType.Name(each) for each in (attributes[name].type, kind))
            raise Error(f"the attribute {name!r} is of type {held.lower()}, not {wanted.lower()}")
        return attributes[name]

    def _set(self, outputs: Outputs, name: str, value: Any) -> None:
        if self.nodeHasAttribute(name, outputs):
            self.removeNodeAttribute(name, outputs)
        self._node(outputs).attribute.append(inferred_attribute(name, value))

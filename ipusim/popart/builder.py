"""Write an ONNX model node by node."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from ipusim.dtypes import INT64
from ipusim.errors import Error, unknown
from ipusim.files import replacing
from ipusim.onnx_io.incremental import GrowingTypes
from ipusim.popart import graphcore
from ipusim.popart.enums import RecomputeType, ReplicatedStreamMode
from ipusim.popart.models import Model, encode, mark_broadcast, open_model
from ipusim.popart.operators import Opset, onnx_operators
from ipusim.popart.scopes import Annotating, inferred_attribute
from ipusim.popart.tensors import InputSettings, TensorInfo

DEFAULT_OPSETS = {"ai.onnx": 10, graphcore.DOMAIN: 1}
_VERSIONS = {"ai.onnx": range(6, 12), "ai.onnx.ml": range(1, 2), graphcore.DOMAIN: range(1, 2)}
_IR_VERSION = 6  # that of opset 11


def _onnx_opset(version: int) -> property:
    return property(lambda builder: builder._opset(version))


class Builder(Annotating):
    """Tensors are known by their ids. A subgraph's builder shares the ids and the opsets of its parent."""

    def __init__(
        self,
        modelProtoOrFilename: Model | None = None,
        opsets: Mapping[str, int] | None = None,
        parent: Builder | None = None,
    ) -> None:
        super().__init__()
        self._parent = parent
        self._model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="ipusim")
        if modelProtoOrFilename is not None:
            self._model = open_model(modelProtoOrFilename)
        self._graph = self._model.graph
        self._graph.name = self._graph.name or ("subgraph" if parent else "maingraph")
        self._borrowed: set[str] = set()  # the inputs that are tensors of an outer graph
        self._root: Builder = parent._root if parent else self
        if not parent:
            self._start(opsets or {})

    def _start(self, opsets: Mapping[str, int]) -> None:
        for domain, version in opsets.items():
            if domain not in _VERSIONS:
                raise unknown("opset", domain, _VERSIONS)
            if version not in (versions := _VERSIONS[domain]):
                raise Error(f"the builder has {domain} {versions[0]} to {versions[-1]}, not {version}")
        own = {each.domain or "ai.onnx": each.version for each in self._model.opset_import}
        self._chosen = "ai.onnx" in {**opsets, **own}
        self._versions = {**DEFAULT_OPSETS, **opsets, **own}
        self._versions[""] = self._versions.pop("ai.onnx")
        self._types = GrowingTypes(self._versions)
        self._repeats: Counter[str] = Counter()
        graph = self._graph
        stored = {each.name for each in graph.initializer}
        for part in (*graph.initializer, *(x for x in graph.input if x.name not in stored), *graph.node):
            self._types.add(part)
        self._producers = {name: node for node in graph.node for name in node.output}
        self._ids = {*stored, *self._producers, *(x.name for x in graph.input)}

    @property
    def aiOnnx(self) -> Opset:
        version = self._root._versions[""]
        return Opset(self, "AiOnnx", version, onnx_operators(version))

    aiOnnxOpset6, aiOnnxOpset7, aiOnnxOpset8 = _onnx_opset(6), _onnx_opset(7), _onnx_opset(8)
    aiOnnxOpset9, aiOnnxOpset10, aiOnnxOpset11 = _onnx_opset(9), _onnx_opset(10), _onnx_opset(11)

    @property
    def aiGraphcore(self) -> Opset:
        return Opset(self, "AiGraphcore", 1, graphcore.OPERATORS)

    aiGraphcoreOpset1 = aiGraphcore

    def addInputTensor(
        self, *description: Any, settings: InputSettings | None = None, debugContext: str = "", **named: Any
    ) -> str:
        """Of a `TensorInfo`, or a data type and a shape; then `InputSettings` and a name, if any."""
        rest = [
            *description,
            *(named.pop(key) for key in ("tensorInfo", "dataType", "shape") if key in named),
        ]
        if named or not rest:
            raise TypeError("addInputTensor takes a TensorInfo, or a data type and a shape")
        info = rest.pop(0)
        info = info if isinstance(info, TensorInfo) else TensorInfo(info, rest.pop(0) if rest else None)
        if rest and isinstance(rest[0], InputSettings):
            settings = rest.pop(0)
        name = self._new_id((rest[0] if rest else debugContext) or "input")
        self._graph.input.append(info.value_info(name))
        self._root._types.add(self._graph.input[-1])
        if settings and settings.replicatedStreamMode() is ReplicatedStreamMode.Broadcast:
            mark_broadcast(self._model, name)
        return name

    def addInitializedInputTensor(self, initVal: ArrayLike, debugContext: str = "") -> str:
        array = np.asarray(initVal)
        info, name = TensorInfo(array), self._new_id(debugContext or "init_input")
        if not self._parent:
            self._graph.input.append(info.value_info(name))
        self._graph.initializer.append(encode(array, name))
        self._root._types.add(self._graph.initializer[-1])
        return name

    def addUntypedInputTensor(self, debugContext: str = "") -> str:
        if not self._parent:
            raise Error("only a subgraph may have an untyped input, which takes its type from the caller")
        return str(self._graph.input.add(name=self._new_id(debugContext or "input")).name)

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        if not self._parent:
            raise Error("only a subgraph has a parent graph; make one with createSubgraphBuilder()")
        self._borrowed.add(self._graph.input.add(name=self._known(tensorId)).name)

    def addOutputTensor(self, outputName: str) -> None:
        self._graph.output.add(name=self._known(outputName))

    def createSubgraphBuilder(self) -> Builder:
        return Builder(parent=self)

    def setGraphName(self, name: str) -> None:
        self._graph.name = name

    def reshape_const(
        self, aiOnnx: Opset, args: Sequence[str], shape: Sequence[int], debugContext: str = ""
    ) -> str:
        extents = aiOnnx.constant(
            np.array(shape, INT64), debugContext=debugContext and f"{debugContext}_const"
        )
        return str(aiOnnx.reshape([*args, extents], debugContext=debugContext))

    def checkpointOutput(self, nodeOutputNames: Sequence[str]) -> list[str]:
        """The same tensors under new ids, which are kept for the backward pass and not recomputed."""
        with self.recomputeOutput(RecomputeType.Checkpoint):
            return [self.aiGraphcore.nop([name]) for name in nodeOutputNames]

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        """A node for a converter that `ipusim.extend` has registered."""
        self._root._versions.setdefault(domain, opVersion)
        made = [inferred_attribute(key, value) for key, value in attributes.items()]
        return self.add_node(domain, opName, inputs, numOutputs, made, name)

    def getInputTensorIds(self) -> list[str]:
        return [x.name for x in self._graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [y.name for y in self._graph.output]

    def getValueTensorIds(self) -> list[str]:
        return list(self._producers)

    def getTrainableTensorIds(self) -> list[str]:
        return [each.name for each in self._graph.initializer]

    def isInitializer(self, id: str) -> bool:
        return id in self.getTrainableTensorIds()

    def getTensorShape(self, id: str) -> list[int]:
        return self._info(id).shape()

    def getTensorDtypeString(self, id: str) -> str:
        return self._info(id).data_type_lcase()

    def getModelProto(self) -> bytes:
        for y in self._graph.output:
            with suppress(Error):  # a session will report what is wrong, if it needs that output
                if not y.HasField("type"):
                    y.CopyFrom(self._info(y.name).value_info(y.name))
        del self._model.opset_import[:]
        for domain, version in sorted(self._root._versions.items()):
            self._model.opset_import.add(domain=domain, version=version)
        return bytes(self._model.SerializeToString())

    def saveModelProto(self, filename: str | os.PathLike[str]) -> None:
        with replacing(filename) as scratch:
            scratch.write_bytes(self.getModelProto())

    def add_node(
        self,
        domain: str,
        type: str,
        inputs: Sequence[str],
        outputs: int,
        attributes: Sequence[onnx.AttributeProto],
        name: str,
    ) -> list[str]:
        """What every operator's function comes down to."""
        inputs = [each and self._known(each) for each in inputs]
        ids = [self._new_id(f"{type}:{index}") for index in range(outputs)]
        node = self._graph.node.add(op_type=type, input=inputs, output=ids, attribute=attributes)
        node.domain, node.name = domain, name and self.getNameScope(name)
        node.attribute.extend(inferred_attribute(*each) for each in self._scoped.items())
        self._producers.update(dict.fromkeys(ids, node))
        self._root._types.add(node)
        self._root._chosen |= not domain
        return ids

    def subgraph(self, arguments: int) -> onnx.GraphProto:
        """For a node that passes this many. ONNX reads the other borrowed tensors straight from outside."""
        graph = onnx.GraphProto()
        graph.CopyFrom(self._graph)
        for x in reversed(list(graph.input)):
            if len(graph.input) > arguments and x.name in self._borrowed:
                graph.input.remove(x)
        return graph

    def _opset(self, version: int) -> Opset:
        """A model has one version. If none was asked for, the first that is used decides."""
        root = self._root
        if not root._chosen:
            root._versions[""], root._chosen = version, True
        if version != root._versions[""]:
            raise Error(
                f"this model is of opset {root._versions['']}, so it cannot hold operators of {version}; "
                f"use Builder(opsets={{'ai.onnx': {version}}})"
            )
        return self.aiOnnx

    def _info(self, id: str) -> TensorInfo:
        return TensorInfo.of(self._root._types.of(self._known(id)))

    def _known(self, id: str) -> str:
        if id not in self._root._ids:
            raise unknown("tensor", id, sorted(self._root._ids))
        return id

    def _new_id(self, name: str) -> str:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a string, not {name!r}")
        root = self._root
        id = stem = self.getNameScope(name)
        while id in root._ids:
            root._repeats[stem] += 1
            id = f"{stem}/{root._repeats[stem]}"
        root._ids.add(id)
        return id

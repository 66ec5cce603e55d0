"""The importer for varying shapes. Two imports of one file give their weights and nodes the same names."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import onnx

from ipusim.ir import Graph, Settings, Value
from ipusim.onnx_io.importer import Frame, Importer, opsets_of
from ipusim.onnx_io.reader import OnnxModel
from ipusim.onnx_io.registry import Conversion, Item
from ipusim.onnx_io.tensors import contents_digest
from ipusim.onnx_io.varying.builder import VaryingBuilder
from ipusim.onnx_io.varying.lengths import MOST_TABULATED, Lengths
from ipusim.onnx_io.varying.operators import OVERRIDES


class VaryingImporter(Importer):
    def __init__(self, file: OnnxModel, graph: Graph, lengths: Lengths, names: dict[bytes, str]) -> None:
        """`names` is shared by all imports of the file. It names the tensors of subgraphs, by contents."""
        super().__init__(file.proto, file.storage, training=False, graph=graph)
        self._model, self._lengths, self._names = file.proto, lengths, names
        self._top_level = {tensor.name for tensor in file.proto.graph.initializer}
        self._deep: dict[str, Value] = {}
        self._builder = partial(VaryingBuilder, lengths=lengths)

    def outputs(self, inputs: Mapping[str, Value]) -> dict[str, Item | None]:
        graph, frame = self._model.graph, Frame(opsets_of(self._model.opset_import))
        self.refuse_unsupported(self._model, frame.opsets, inputs)
        frame.scope.update(inputs)
        results = self.walk(graph, frame, replaced=inputs)
        for name, x in self._deep.items():
            if not x.producer:  # it has taken the name of its Constant's output
                self.graph.rename(x, name)
                x.initializer = True
        return {y.name: result for y, result in zip(graph.output, results, strict=True)}

    def _converter(
        self, domain: str, operator: str, opset: int, inputs: Sequence[Item | None]
    ) -> Conversion | None:
        # The branches of an If also read tensors that are not among its inputs.
        may_vary = operator == "If" or any(map(self._lengths.varies, inputs))
        override = OVERRIDES.get((domain, operator)) if may_vary else None
        return override or super()._converter(domain, operator, opset, inputs)

    def _attribute(self, value: Any, key: str, frame: Frame) -> Any:
        """A merged file has the same model in both branches of an If, so their nodes get the same names."""
        return super()._attribute(value, re.sub(r":(then|else)_branch$", ":branch", key), frame)

    def _constant(self, name: str, tensor: onnx.TensorProto, settings: Settings) -> Value:
        """Each branch may have its own copy of a weight, under any name, so those are known by contents."""
        if name in self._top_level:
            return super()._constant(name, tensor, settings)
        digest = contents_digest(tensor)
        if math.prod(tensor.dims) <= MOST_TABULATED:
            literal = super()._constant(f"{name}/{digest.hex()}", tensor, settings)
            literal.initializer = False
            return literal
        name = self._names.setdefault(digest, f"{name}/{len(self._names)}")
        self._deep[name] = super()._constant(name, tensor, settings)
        return self._deep[name]

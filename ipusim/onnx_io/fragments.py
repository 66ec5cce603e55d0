"""A few ONNX nodes, imported into a graph that another front end is building."""

from collections import ChainMap
from dataclasses import dataclass

import onnx

from ipusim.ir import Value
from ipusim.onnx_io.importer import Frame, Importer
from ipusim.onnx_io.registry import Item, OnnxBuilder
from ipusim.onnx_io.storage import Storage


@dataclass(frozen=True)
class Fragment:
    model: onnx.ModelProto

    def inline(self, b: OnnxBuilder, *arguments: Value) -> list[Value | None]:
        """Its outputs, with a sequence's tensors among them. Its ops get the builder's name and settings."""
        importer = Importer(self.model, Storage(), b.training, b.graph, b.evaluator)
        opsets = {each.domain: each.version for each in self.model.opset_import}
        scope = dict[str, Item | None](zip((x.name for x in self.model.graph.input), arguments, strict=True))
        frame = Frame(opsets, ChainMap(scope), b.settings, f"{b.name}/", b.name, depth=1)
        outputs = importer.walk(self.model.graph, frame)
        return [x for y in outputs for x in getattr(y, "tensors", [y])]

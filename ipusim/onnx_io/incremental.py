"""The types of a model that is still being written, from the converters that will import it."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import onnx

from ipusim.errors import Error
from ipusim.ir import Role, Type
from ipusim.onnx_io.importer import Frame, Importer
from ipusim.onnx_io.inputs import input_types
from ipusim.onnx_io.registry import as_tensor
from ipusim.onnx_io.storage import Storage

Part = onnx.ValueInfoProto | onnx.TensorProto | onnx.NodeProto


class GrowingTypes:
    """Takes inputs, initialisers and nodes in order. Each is converted once, and only if somebody asks."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._importer = Importer(onnx.ModelProto(), Storage(), training=False)
        self._frame = Frame(opsets)
        self._pending: list[Part] = []
        self._failures: dict[str, str] = {}

    def add(self, part: Part) -> None:
        self._pending.append(part)

    def of(self, name: str) -> Type:
        pending, self._pending = self._pending, []
        for part in pending:
            try:
                with warnings.catch_warnings(action="ignore"):  # they are for the import of the whole
                    self._convert(part)
            except Error as error:
                made = part.output if isinstance(part, onnx.NodeProto) else [part.name]
                self._failures.update(dict.fromkeys(made, str(error)))
        if (item := self._frame.scope.get(name)) is None:
            raise Error(f"the type of {name!r} is unknown: {self._failures.get(name, 'nothing makes it')}")
        return as_tensor(item).type

    def _convert(self, part: Part) -> None:
        if isinstance(part, onnx.ValueInfoProto):
            type = input_types([part], {}, {}, {})[part.name]
            self._frame.scope[part.name] = self._importer.graph.add_value(part.name, type, Role.INPUT)
        elif isinstance(part, onnx.TensorProto):
            self._importer.walk(onnx.GraphProto(initializer=[part]), self._frame)
        elif causes := [self._failures[name] for name in part.input if name in self._failures]:
            raise Error(causes[0])
        else:  # the importer keeps constants by their node's name, which need not be unique
            self._importer.walk(onnx.GraphProto(node=[part]), replace(self._frame, path=f"{part.output[0]}/"))

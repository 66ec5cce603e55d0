"""A captured program as a graph, whose inputs, weights, nodes and outputs have the module's names."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ipusim.dtypes import is_float
from ipusim.errors import Error
from ipusim.ir import Graph, Role, Stored, Value
from ipusim.origin import Place
from ipusim.torch_io import link
from ipusim.torch_io.capture import HELD, SETTING, Capture
from ipusim.torch_io.functional import functionalized
from ipusim.torch_io.operators import Call, Operators
from ipusim.torch_io.places import line_of, module_of
from ipusim.torch_io.registry import TorchBuilder, aten
from ipusim.torch_io.tensors import type_of

_OPSET = 20  # for the ONNX converters that rules call


@dataclass
class Translated:
    graph: Graph
    link: link.Link
    parameters: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    state: dict[str, str] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    untrainable: list[str] = field(default_factory=list)


class Translator:
    def __init__(self, captured: Capture, load: link.Loader | None = None) -> None:
        self._captured, self._load = captured, load
        self._prefix = "" if isinstance(captured.source, ExportedProgram) else HELD
        self._graph, self._operators = Graph(), Operators()
        self._stored: dict[str, Value] = {}  # by every path that leads to it
        self._places: dict[str, Place] = {}
        self._repeats: Counter[str] = Counter()

    def translated(self) -> Translated:
        captured, graph = self._captured, self._graph
        program, obstacles = functionalized(captured.program)
        inputs = [
            graph.add_value(name, type_of(x), Role.INPUT) for name, x in captured.arguments.tensors.items()
        ]
        result = Translated(graph, self._add_weights(), places=self._places)
        result.untrainable += [*captured.untrainable, *obstacles]
        arguments = self._arguments(program, inputs)

        # Weights and buffers are variables meanwhile, so that no converter decides by what they hold.
        b = TorchBuilder(graph, opset=_OPSET, wanted=(True,))
        returned = self._operators.run(b, program.graph_module, arguments, self._step)
        self._add_outputs(program, returned, result)

        for name, tensor in result.link.tensors.items():
            x = graph.values[name]
            is_parameter = (
                isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad and is_float(x.dtype)
            )
            (result.parameters if is_parameter else result.buffers).append(name)
            x.stored_as = Stored.PARAMETER if is_parameter else Stored.BUFFER
            if is_parameter and name in result.state:
                result.untrainable.append(f"forward changes the parameter {name!r} in place")
        for x in self._stored.values():
            x.role, x.initializer = Role.CONSTANT, x.name in result.link.tensors or x.name in result.state
        if pair := link.overlapping(result.link.tensors):
            reason = (
                f"{pair[0]!r} and {pair[1]!r} share memory; to tie them, give both modules the same Parameter"
            )
            if not result.state.keys().isdisjoint(pair):
                raise Error(reason)
            result.untrainable += [reason] * any(name in result.parameters for name in pair)
        return result

    def _add_weights(self) -> link.Link:
        """One initialiser for each tensor, under the first of its names."""
        source, by_identity, tensors = self._captured.source, dict[int, Value](), {}
        for path, x in link.named_tensors(source).items():
            if id(x) not in by_identity:
                by_identity[id(x)] = self._graph.add_value(path, *self._variable(path, x))
                tensors[by_identity[id(x)].name] = x
            self._stored[path] = by_identity[id(x)]
        keys = {
            key: by_identity[id(x)].name for key, x in link.state_dict(source).items() if id(x) in by_identity
        }
        return link.Link(self._captured.arguments, tensors, keys)

    def _variable(self, path: str, tensor: torch.Tensor) -> tuple[Any, Role, Any]:
        type, data = link.contents(path, tensor, self._load)
        return type, Role.VARIABLE, data

    def _arguments(self, program: ExportedProgram, inputs: list[Value]) -> list[Any]:
        arguments, fed = [], iter(inputs)
        nodes = program.graph.find_nodes(op="placeholder")
        for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
            path, example = (spec.target or "").removeprefix(self._prefix), node.meta.get("val")
            if spec.kind is InputKind.USER_INPUT:
                arguments.append(next(fed) if isinstance(example, torch.Tensor) else example)
                continue
            if spec.kind not in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
                raise Error(f"the program takes a {spec.kind.name.lower()}, which is not supported")
            if path not in self._stored:
                tensor: Any = program.constants.get(
                    spec.target or "", program.state_dict.get(spec.target or "")
                )
                self._stored[path] = self._graph.add_value(path, *self._variable(path, tensor))
                self._stored[path].stored_as = Stored.LITERAL
            arguments.append(self._stored[path])
        return arguments

    def _add_outputs(self, program: ExportedProgram, returned: list[Any], result: Translated) -> None:
        names, outputs = iter(self._captured.outputs), self._graph.outputs
        for spec, y in zip(program.graph_signature.output_specs, returned, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT and isinstance(y, Value):
                outputs[next(names)] = y
            elif spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                old = self._stored[(spec.target or "").removeprefix(self._prefix)]
                if y.type != old.type:
                    raise Error(f"forward changes the buffer {old.name!r} from {old.type} to {y.type}")
                result.state[old.name] = f"{old.name}/next"
                outputs[result.state[old.name]] = y

    def _step(self, b: TorchBuilder, node: fx.Node, call: Call) -> Any:
        """One of the module's own operators. All that it becomes bears its name."""
        path = f"{module_of(node)}.".removeprefix(self._prefix)[:-1]
        kind = call.operator.__name__.partition(".")[0].strip("_")
        name = stem = f"{path}/{kind}" if path else kind
        while name in self._places:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        place = self._places[name] = Place(path, line_of(node))
        notes = node.meta.get("custom", {})
        settings = {key.removeprefix(SETTING): x for key, x in notes.items() if key.startswith(SETTING)}
        first_new = self._graph.next_id
        try:
            _check_strides(node)
            own = b.but(name=name, sources=(name,), notes=notes).with_settings(**settings)
            results = self._operators.translate(own, node, call)
        except Error as error:
            error.args = (f"{name}{place.line and f' ({place.line})'}: {error}",)
            raise
        for index, y in enumerate(results if isinstance(results, list) else [results]):
            if y and y.producer and y.producer.id >= first_new:
                self._graph.rename(y, f"{name}:{index}" if index else name)
        return results


def _check_strides(node: fx.Node) -> None:
    """Our tensors have no strides, so only those of a plain one can be told from its shape."""
    if node.target in (
        aten.as_strided.default,
        aten.as_strided_scatter.default,
        aten.as_strided_copy.default,
    ):
        x = node.all_input_nodes[0].meta["val"]
        if not x.is_contiguous() or x.storage_offset():
            raise Error("as_strided of a view is not supported; clone it with contiguous_format first")

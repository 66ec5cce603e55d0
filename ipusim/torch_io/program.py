"""A captured program as a graph, whose inputs, weights, nodes and outputs have the module's names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ipusim.errors import Error, concerning
from ipusim.ir import Graph, Stored, Value
from ipusim.origin import Place
from ipusim.torch_io.calls import Call
from ipusim.torch_io.capture import SETTING, Capture
from ipusim.torch_io.functional import functionalized
from ipusim.torch_io.link import Link
from ipusim.torch_io.operators import Operators
from ipusim.torch_io.places import line_of, module_in_region, module_of
from ipusim.torch_io.registry import TorchBuilder
from ipusim.torch_io.tensors import type_of
from ipusim.torch_io.weights import Loader, Weights

_OPSET = 20  # for the ONNX converters that rules call
_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass(frozen=True)
class Translated:
    """The fields are a `Model`'s."""

    graph: Graph
    parameters: list[str]
    buffers: list[str]
    state: dict[str, str]
    module: Link
    untrainable: str


def translated(captured: Capture, load: Loader | None = None) -> Translated:
    program, obstacles = functionalized(captured.program)
    b = TorchBuilder(opset=_OPSET, wanted=(True,))
    inputs = [b.input(name, type_of(x)) for name, x in captured.arguments.tensors.items()]
    specs = program.graph_signature.output_specs
    written = {index: captured.path(spec.target) for index, spec in enumerate(specs) if spec.kind in _WRITES}
    weights = Weights(b.graph, captured.source, [*written.values(), *captured.rebound], load)
    nodes = _Nodes(captured, b.graph.places)

    results = nodes.added(b, program.graph_module, list(_arguments(captured, program, inputs, weights)))

    returned = (
        y
        for index, y in enumerate(results)
        if specs[index].kind is OutputKind.USER_OUTPUT and isinstance(y, Value)
    )
    b.graph.outputs.update({name: next(returned) for name in captured.outputs})
    nexts = {path: results[index] for index, path in written.items()}
    state = {}
    for path, new in (nexts | dict(zip(captured.rebound, returned, strict=True))).items():
        old = weights.by_path[path]
        if new.type != old.type:
            raise Error(f"forward changes the buffer {old.name!r} from {old.type} to {new.type}")
        state[old.name] = f"{old.name}/next"
        b.graph.outputs[state[old.name]] = new
    untrainable = "; ".join(dict.fromkeys([*captured.untrainable, *obstacles, *weights.finish()]))
    parameters, buffers = weights.named(Stored.PARAMETER), weights.named(Stored.BUFFER)
    link = Link(captured.arguments, weights.own, weights.keys, captured.source, weights.paths)
    return Translated(b.graph, parameters, buffers, state, link, untrainable)


def _arguments(
    captured: Capture, program: ExportedProgram, inputs: list[Value], weights: Weights
) -> Iterator[Any]:
    fed, nodes = iter(inputs), program.graph.find_nodes(op="placeholder")
    constants: dict[Any, Any] = {**program.state_dict, **program.constants}
    for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
        path, example = captured.path(spec.target), node.meta.get("val")
        if spec.kind is InputKind.USER_INPUT:
            yield next(fed) if isinstance(example, torch.Tensor) else example
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            yield weights.by_path.get(path) or weights.constant(path, constants[spec.target])
        elif isinstance(constants.get(spec.target), torch.Generator):
            raise Error("forward draws from a torch.Generator; leave it out, and give the option seed")
        else:
            raise Error(f"the program takes a {spec.kind.name.lower()}, which is not supported")


class _Nodes:
    """All that one of the module's operators becomes bears one name, such as `encoder.0/linear`."""

    def __init__(self, captured: Capture, places: dict[str, Place]) -> None:
        self._captured, self._places, self._operators = captured, places, Operators()
        self._repeats: Counter[str] = Counter()

    def added(self, b: TorchBuilder, module: fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        return list(self._operators.run(b, module, arguments, self._add))

    def _add(self, b: TorchBuilder, node: fx.Node, call: Call) -> Any:
        if b.name:
            path = module_in_region(node, self._places[b.name].module, self._captured.modules)
        else:
            path = self._captured.path(module_of(node))
        name = self._name(path, call.operator.__name__.partition(".")[0].strip("_"))
        place = self._places[name] = Place(path, line_of(node))
        notes = node.meta.get("custom", {})
        settings = {key.removeprefix(SETTING): x for key, x in notes.items() if key.startswith(SETTING)}
        own = b.but(name=name, sources=(name,), notes=notes).with_settings(**settings)
        first_new = b.graph.next_id
        with concerning(f"{name} ({place.line})" if place.line else name):
            results = self._operators.translate(own, node, call)
        for index, y in enumerate(results if isinstance(results, list) else [results]):
            if y and y.producer and y.producer.id >= first_new:
                b.graph.rename(y, f"{name}:{index}" if index else name)
        return results

    def _name(self, path: str, kind: str) -> str:
        name = stem = f"{path}/{kind}" if path else kind
        while name in self._places:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        return name

"""Walk an ONNX graph, and hand each node to its converter. Functions are inlined."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx

from ipusim.dtypes import Array
from ipusim.errors import Error, listed
from ipusim.ir import Builder, Graph, Role, Settings, Type, Value
from ipusim.onnx_io import converters  # noqa: F401  (importing them registers them)
from ipusim.onnx_io.attributes import check_input_types, read_attributes
from ipusim.onnx_io.evaluate import Evaluator, NotConstant
from ipusim.onnx_io.fills import store_filled_weights
from ipusim.onnx_io.functions import LocalFunctions, bound_nodes, has_standard_body, schema_of, standard_body
from ipusim.onnx_io.inputs import input_types, output_extents
from ipusim.onnx_io.limits import MOST_NESTING, OLDEST_OPSET, check_nodes
from ipusim.onnx_io.nodes import at_any_depth, in_order, outside_reads, shaped_by_data, uniquely_named
from ipusim.onnx_io.parameters import kinds_of_initializers
from ipusim.onnx_io.places import ExportedPlaces
from ipusim.onnx_io.registry import (
    Conversion,
    Item,
    OnnxBuilder,
    Subgraph,
    as_tensor,
    canonical_domain,
    find_converter,
)
from ipusim.onnx_io.storage import Storage
from ipusim.onnx_io.tensors import add_tensor
from ipusim.ops import Identity
from ipusim.ops.scopes import End
from ipusim.origin import Place
from ipusim.passes.fixed_inputs import fix_inputs


def import_model(
    model: onnx.ModelProto,
    storage: Storage,
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int]],
    fixed: Mapping[str, Array],
    state: Mapping[str, str],
    training: bool,
) -> Graph:
    if not model.graph.output:
        raise Error("the model has no outputs")
    if not model.opset_import:
        raise Error("the model names no opset; the file may be cut short")
    importer, frame = Importer(model, storage, training), Frame(opsets_of(model.opset_import))
    importer.refuse_unsupported(model, frame.opsets, fixed)

    initialised = {tensor.name for tensor in model.graph.initializer} - fixed.keys()
    types = input_types([x for x in model.graph.input if x.name not in initialised], dims, shapes, fixed)
    kept = {output: types[name].shape for name, output in state.items() if name in types}
    graph, importer.declared = importer.graph, {**output_extents(model.graph, types), **kept}
    frame.scope.update({name: graph.add_value(name, type, Role.INPUT) for name, type in types.items()})
    fix_inputs(graph, fixed)
    try:
        results = importer.walk(model.graph, frame, replaced=fixed)
    except NotConstant as error:
        if error.input in types:
            error.args = (
                f"{error}; make that a constant with --fix {error.input}=VALUE (in Python, fixed=)",
            )
        raise
    for output, y in zip(model.graph.output, results, strict=True):
        if not isinstance(y, Value):
            raise Error(f"output {output.name!r} is not a tensor; sequences and optionals cannot be returned")
        graph.outputs[output.name] = y
    store_filled_weights(graph)
    return graph


@dataclass(frozen=True)
class Frame:
    """The graph or the function that is being walked."""

    opsets: Mapping[str, int]
    scope: ChainMap[str, Item | None] = field(default_factory=ChainMap)  # by ONNX name
    settings: Settings = field(default_factory=Settings)
    path: str = ""  # leads the names of its nodes; the same in every iteration of a loop
    owner: str | None = None  # the node that its nodes are charged to, in an operator's standard body
    place: Place | None = None  # of the node that it belongs to, for those of its own that record none
    depth: int = 0

    def inner(self, name: str, settings: Settings, scope: ChainMap[str, Item | None]) -> Frame:
        if self.depth == MOST_NESTING:
            raise Error(f"functions and subgraphs are nested beyond the limit of {MOST_NESTING}")
        return replace(self, scope=scope, settings=settings, path=f"{self.path}{name}/", depth=self.depth + 1)


class Importer:
    def __init__(
        self,
        model: onnx.ModelProto,
        storage: Storage,
        training: bool,
        graph: Graph | None = None,
        evaluator: Evaluator | None = None,
    ) -> None:
        self.graph = Graph() if graph is None else graph
        self.declared: Mapping[str, Sequence[int | None]] = {}  # the extents of the model's outputs
        self._functions = LocalFunctions(model)
        self._exported, self._places = ExportedPlaces(model), self.graph.places
        self._storage = storage
        self._producer = model.producer_name
        self._training = training
        self._evaluator = evaluator or Evaluator(training)
        self._named: set[Value] = set()  # those that bear an ONNX name already
        self._constants: dict[str, Value] = {}  # by path, so that the iterations of a loop share them
        self._callees: dict[object, Graph] = {}
        self._converted = 0
        self._builder: Callable[..., OnnxBuilder] = OnnxBuilder

    def refuse_unsupported(
        self, model: onnx.ModelProto, opsets: Mapping[str, int], fixed: Collection[str]
    ) -> None:
        missing: dict[str, list[str]] = {}
        bodies = [(each.node, {**opsets, **opsets_of(each.opset_import)}) for each in model.functions]
        for nodes, versions in [(model.graph.node, opsets), *bodies]:
            for name, node in uniquely_named(list(at_any_depth(nodes))):
                domain = canonical_domain(node.domain)
                key = domain, node.op_type, versions.get(domain, 0)
                if not (find_converter(*key) or self._functions.find(node) or has_standard_body(*key)):
                    missing.setdefault(f"{node.domain}.{node.op_type}".lstrip("."), []).append(repr(name))
        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = (x.name for x in model.graph.input if x.name not in stored and x.name not in fixed)
        dynamic = shaped_by_data(list(uniquely_named(model.graph.node)), inputs)
        if missing or len(dynamic) > 1:  # one alone is refused as it is converted, with the input to blame
            for name, node in dynamic:
                operator = f"{node.op_type}, whose shape depends on an input's values"
                missing.setdefault(operator, []).append(repr(name))
            lines = (f"\n  {operator}: {listed(names, 5)}" for operator, names in missing.items())
            raise Error(f"these operators are not supported (each with its nodes):{''.join(lines)}")

    def walk(self, graph: onnx.GraphProto, frame: Frame, replaced: Collection[str] = ()) -> list[Item | None]:
        """The outputs of a graph whose inputs are in the frame's scope. `replaced` ones have no default."""
        if graph.sparse_initializer:
            raise Error(f"{graph.sparse_initializer[0].values.name!r} is sparse; store it as a dense tensor")
        kinds = kinds_of_initializers(graph, self._producer) if self._training and graph.initializer else {}
        for tensor in (each for each in graph.initializer if each.name not in replaced):
            if tensor.name in frame.scope.maps[0]:
                raise Error(f"two initialisers are named {tensor.name!r}")
            x = frame.scope[tensor.name] = self._constant(frame.path + tensor.name, tensor, frame.settings)
            x.stored_as = kinds.get(tensor.name, x.stored_as)
            if place := self._exported.of_weight(tensor.name):
                self._places[x.name] = place
        return self._walk_nodes(graph.node, [y.name for y in graph.output], frame)

    def _walk_nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], frame: Frame
    ) -> list[Item | None]:
        scope = frame.scope
        self._named.update(x for x in scope.maps[0].values() if isinstance(x, Value))
        for name, node in in_order(list(uniquely_named(nodes)), scope.maps[0], scope):
            try:
                self._convert(name, node, frame)
            except Error as error:
                # The builder has named the op that it was making; the user knows the ONNX operator.
                own = re.escape(repr(frame.owner or frame.path + name))
                cause = re.sub(rf"^node {own}( \(\w+\))?: ", "", str(error))
                place = f"in its {node.op_type}" if frame.owner else f"node {name!r} ({node.op_type})"
                error.args = (f"{place}: {cause}",)
                raise
        if missing := [name for name in outputs if name not in scope]:
            raise Error(f"no node makes the output {missing[0]!r}")
        return [scope[name] for name in outputs]

    def _convert(self, name: str, node: onnx.NodeProto, frame: Frame) -> None:
        self._converted += 1
        check_nodes(self._converted)
        domain, path = canonical_domain(node.domain), frame.path + name
        opset = frame.opsets.get(domain, 0)
        schema = schema_of(domain, node.op_type, opset)
        attributes, settings = read_attributes(node, schema, frame.settings)
        if place := self._exported.of_node(node) or frame.place:
            self._places.setdefault(frame.owner or path, place)
            frame = replace(frame, place=place)
        b = self._builder(
            self.graph,
            frame.owner or path,
            sources=(frame.owner or path,),
            settings=settings,
            opset=opset,
            wanted=tuple(map(bool, node.output)),
            declared=tuple(self.declared.get(each, ()) for each in node.output),
            training=self._training,
            evaluator=self._evaluator,
        )
        inputs = [frame.scope[each] if each else None for each in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        check_input_types(schema, inputs)
        results: Sequence[Item | None]
        if converter := self._converter(domain, node.op_type, opset, inputs):
            for key, value in attributes.items():
                attributes[key] = self._attribute(value, f"{name}:{key}", replace(frame, settings=settings))
            results = converter(b, inputs, attributes)
        elif function := self._functions.find(node):
            results = self._call(function, node, inputs, frame.inner(name, settings, ChainMap()))
        elif has_standard_body(domain, node.op_type, opset):
            inner = replace(frame.inner(name, settings, ChainMap()), owner=b.name)
            results = self._call(standard_body(schema, node, inputs, opset), node, inputs, inner)
        else:
            raise Error("this operator is not supported")
        for index, output in enumerate(node.output):
            if output and index >= len(results):
                raise Error(f"its output {index} ({output!r}) is not supported")
            if output:
                frame.scope[output] = self._christen(b, results[index], output, frame)

    def _converter(
        self, domain: str, operator: str, opset: int, inputs: Sequence[Item | None]
    ) -> Conversion | None:
        return find_converter(domain, operator, opset)

    def _attribute(self, value: Any, key: str, frame: Frame) -> Any:
        if isinstance(value, onnx.TensorProto):
            return self._constant(frame.path + key, value, frame.settings)
        if isinstance(value, onnx.GraphProto):
            size = sum(1 for _ in at_any_depth(value.node))
            inline, apart = partial(self._inline, value, key, frame), partial(self._apart, value, key, frame)
            return Subgraph(inline, apart, len(value.output), size)
        return value

    def _inline(
        self, graph: onnx.GraphProto, name: str, frame: Frame, b: Builder, *arguments: Item
    ) -> list[Item]:
        stored = {each.name for each in graph.initializer}
        names = [x.name for x in graph.input if x.name not in stored]
        for borrowed in [name for name in reversed(names) if name in frame.scope]:
            if len(names) > len(arguments):  # PopART lists what a subgraph reads from outside as inputs too
                names.remove(borrowed)
        if len(names) != len(arguments):
            raise Error(f"its subgraph takes {len(names)} inputs, but would be given {len(arguments)}")
        scope = frame.scope.new_child(dict(zip(names, arguments, strict=True)))
        results = self.walk(graph, frame.inner(name, b.settings, scope))
        if None in results:
            raise Error("its subgraph returns an input that was left out")
        return [y for y in results if y is not None]

    def _apart(self, graph: onnx.GraphProto, name: str, frame: Frame, *types: Type) -> Graph | None:
        if graph.initializer or outside_reads(graph) or len(graph.input) != len(types):
            return None
        frame = replace(frame, settings=replace(frame.settings, scope=None))
        if (key := (graph.SerializeToString(), frame.settings, types)) not in self._callees:
            outer, callee = (self.graph, self._constants), Graph(graph.name or name)
            self.graph, self._constants = callee, {}
            arguments = [callee.add_value(f"arg{i}", type, Role.INPUT) for i, type in enumerate(types)]
            try:
                results = self._inline(
                    graph, name, frame, Builder(callee, settings=frame.settings), *arguments
                )
            finally:  # PopART's builder carries on after a node that fails
                self.graph, self._constants = outer
            callee.outputs.update({f"result{i}": as_tensor(y) for i, y in enumerate(results)})
            self._callees[key] = callee
        return None if any(isinstance(node.op, End) for node in self._callees[key]) else self._callees[key]

    def _call(
        self, function: onnx.FunctionProto, node: onnx.NodeProto, inputs: Sequence[Item | None], frame: Frame
    ) -> list[Item | None]:
        if len(inputs) > len(function.input):
            raise Error(f"it takes {len(function.input)} inputs, not {len(inputs)}")
        frame.scope.update(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)))
        frame = replace(frame, opsets={**frame.opsets, **opsets_of(function.opset_import)})
        wanted = [name for name, output in zip(function.output, node.output, strict=False) if output]
        made = dict(zip(wanted, self._walk_nodes(bound_nodes(function, node), wanted, frame), strict=True))
        return [made.get(name) for name in function.output]

    def _constant(self, name: str, tensor: onnx.TensorProto, settings: Settings) -> Value:
        if name not in self._constants:
            b = Builder(self.graph, name, settings=replace(settings, scope=None))
            self._constants[name] = add_tensor(b, name, tensor, self._storage)
        return self._constants[name]

    def _christen(self, b: OnnxBuilder, value: Item | None, name: str, frame: Frame) -> Item | None:
        """Give a result its ONNX name, so that anchors and losses can find it."""
        if not isinstance(value, Value) or (frame.depth and value in self._named):
            return value
        if frame.depth:  # it stays free to take the name of an output of the node outside
            self.graph.rename(value, frame.path + name)
            return value
        if value in self._named:
            value = b(Identity(), value)
        if (holder := self.graph.values.get(name)) and holder is not value:
            self.graph.rename(holder, f"{name}'")
        self.graph.rename(value, name)
        self._named.add(value)
        return value


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {"com.microsoft": 1}  # onnxruntime's optimiser may leave it out
    opsets |= {canonical_domain(each.domain): each.version for each in imports}
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise Error(
            f"opset {opsets['']} is not supported; export the model with one from {OLDEST_OPSET} to {newest}"
        )
    return opsets

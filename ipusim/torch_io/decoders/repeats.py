"""Trace each distinct layer once, since tracing takes a hundred times as long as copying the nodes.

Two layers are alike if they have the same classes, attributes and types of weights, and get the same types of
arguments. Only their indices may differ, so a traced layer has an index that nothing but the cache can read.

    traced      enter -> layer 0 -> leave -> repeat -> repeat
    expanded             layer 0     ->      layer 1 -> layer 2
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import NoneType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers.modeling_layers import GradientCheckpointingLayer

from ipusim.errors import Error
from ipusim.ir import Node, Op, Role, Type, Value
from ipusim.passes.prune import erase_dead
from ipusim.torch_io.decoders.caches import FixedCache, LayerIndex
from ipusim.torch_io.program import Translated
from ipusim.torch_io.registry import TorchBuilder, translates
from ipusim.torch_io.weights import named_tensors

_INDICES = ("layer_idx", "layer_id")
_PLAIN = (NoneType, bool, int, float, str)
_ENTER, _LEAVE, _REPEAT = "enter", "leave", "repeat"


class Unlike(Error):
    """The layers turn out to differ, or to act on more than their results."""


@dataclass(frozen=True)
class _Layer:
    path: str
    index: int
    module: nn.Module


@dataclass(frozen=True)
class _Call:
    signature: object
    results: Any
    """What the layer returned, and what it wrote to the cache."""


class Repeats:
    def __init__(self, module: nn.Module) -> None:
        alike: dict[object, list[_Layer]] = {}
        for layer in _layers(module):
            alike.setdefault(_form(layer.module, layer.index), []).append(layer)
        self._groups = [group for group in alike.values() if len(group) > 1]
        self._calls: dict[str, _Call] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    @contextmanager
    def skipped(self) -> Iterator[None]:
        """While the module is captured. The repeats hide their parts, on which PyTorch would spend time."""
        with ExitStack() as stack:

            def change(part: nn.Module, **attributes: Any) -> None:
                stack.enter_context(patch.dict(vars(part), attributes))

            for first, *others in self._groups:
                for part in first.module.modules():
                    change(part, **dict.fromkeys(_indices(part, first.index), LayerIndex(first.index)))
                change(first.module, forward=partial(self._traced, first, first.module.forward))
                for layer in others:
                    forward = partial(self._repeated, layer, first)
                    change(layer.module, forward=forward, _modules={}, _parameters={}, _buffers={})
            yield

    def expand(self, program: Translated) -> None:
        """Put each repeat's nodes in, as tracing it would have."""
        graph, nodes = program.graph, list(program.graph)
        places = {(x.op.kind, x.op.path): at for at, x in enumerate(nodes) if isinstance(x.op, _Mark)}
        firsts = {layer.path: first for first, *others in self._groups for layer in others}
        order = []
        for node in nodes:
            if not isinstance(node.op, _Mark):
                order.append(node)
            elif node.op.kind == _REPEAT:
                first = firsts[node.op.path]
                traced = nodes[places[_ENTER, first.path] : places[_LEAVE, first.path] + 1]
                order += _copy(program, traced, first, node, node.op.path)
        for mark in (nodes[at] for at in places.values()):
            for y, x in zip(mark.outputs, mark.inputs[-len(mark.outputs) :], strict=True):
                graph.replace(y, x)
            graph.erase(mark)
            del program.graph.places[mark.name]
        graph.arrange(order)
        erase_dead(graph, order)  # the arguments that no layer reads

    def _traced(self, layer: _Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        cache = _cache_among(args, kwargs)
        given = _marked(_ENTER, layer, (), (args, kwargs, cache.old.get(layer.index, ())))
        args, kwargs, cache.old[layer.index] = given

        def surroundings() -> object:
            attributes = [_described(vars(part)) for part in layer.module.modules()]
            return _described(given), attributes, cache.written.keys() - {layer.index}

        signature, before = _signature(given), surroundings()
        returned = forward(*args, **kwargs)
        if surroundings() != before or layer.index not in cache.written:
            raise Unlike(layer.path)
        results = _marked(_LEAVE, layer, (), (returned, cache.written[layer.index]))
        self._calls[layer.path] = _Call(signature, results)
        returned, cache.written[layer.index] = results
        return returned

    def _repeated(self, layer: _Layer, first: _Layer, /, *args: Any, **kwargs: Any) -> Any:
        cache, call = _cache_among(args, kwargs), self._calls.get(first.path)
        given = args, kwargs, cache.old.get(layer.index, ())
        if not call or call.signature != _signature(given) or layer.index in cache.written:
            raise Unlike(layer.path)
        returned, cache.written[layer.index] = _marked(_REPEAT, layer, given, call.results)
        return returned


def _layers(module: nn.Module) -> Iterator[_Layer]:
    for path, stack in module.named_modules():
        for index, part in enumerate(stack if isinstance(stack, nn.ModuleList) else ()):
            if isinstance(part, GradientCheckpointingLayer):
                yield _Layer(f"{path}.{index}", index, part)


def _indices(part: nn.Module, index: int) -> list[str]:
    return [name for name in _INDICES if vars(part).get(name) == index]


def _form(layer: nn.Module, index: int) -> object:
    """Equal for layers that are alike.

    Float tensors need only have the same type. Others must be the same tensor, since a rule may read them.
    """
    parts = []
    for path, part in layer.named_modules(remove_duplicate=False):
        apart = dict.fromkeys(["_modules", "_parameters", "_buffers", *_indices(part, index)], ...)
        parts.append((path, type(part), _described(vars(part) | apart)))
    ties: dict[int, str] = {}
    tensors = [
        (path, ties.setdefault(id(x), path), x.shape, x.dtype if x.is_floating_point() else id(x))
        for path, x in named_tensors(layer).items()
    ]
    return *parts, *tensors


def _described(x: object) -> object:
    """Equal for equal plain data. Any other object equals only itself, and a tensor until it is written."""
    if isinstance(x, _PLAIN):
        return repr(x)
    if isinstance(x, dict):
        return dict, *((key, _described(each)) for key, each in x.items())
    if isinstance(x, list | tuple | set):
        return type(x), *map(_described, x)
    if isinstance(x, partial):
        return partial, _described((x.func, x.args, x.keywords))
    if isinstance(x, nn.Module) and not x._modules:  # transformers wraps some functions in one
        return type(x), _described(vars(x))
    return (id(x), x._version) if isinstance(x, Tensor) else id(x)


def _signature(tree: object) -> object:
    leaves, structure = _flattened(tree)
    return structure, *((x.shape, x.dtype) if isinstance(x, Tensor) else _described(x) for x in leaves)


def _flattened(tree: object) -> tuple[list[Any], pytree.TreeSpec]:
    """An object of another kind could hide tensors."""
    leaves, structure = pytree.tree_flatten(tree)
    if others := [x for x in leaves if not isinstance(x, (Tensor, FixedCache, *_PLAIN))]:
        raise Unlike(type(others[0]).__name__)
    return leaves, structure


def _cache_among(args: Sequence[Any], kwargs: dict[str, Any]) -> FixedCache:
    for x in (*args, *kwargs.values()):
        if isinstance(x, FixedCache):
            return x
    raise Unlike("no cache")


def _marked(kind: str, layer: _Layer, given: object, results: object) -> Any:
    """`results`, with its tensors replaced by those of a mark."""
    inputs, tensors = ([x for x in _flattened(tree)[0] if isinstance(x, Tensor)] for tree in (given, results))
    marked = iter(_mark(kind, layer.path, inputs, tensors))
    return pytree.tree_map_only(Tensor, lambda _: next(marked), results)


@torch.library.custom_op("ipusim::layer_mark", mutates_args=())
def _mark(kind: str, path: str, given: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    return [y.clone() for y in results]


_mark.register_fake(lambda kind, path, given, results: [torch.empty_like(y) for y in results])


@dataclass(frozen=True)
class _Mark(Op):
    """It hands its last inputs on. A repeat's first inputs are the layer's arguments."""

    kind: str
    path: str
    results: int

    def infer(self, *inputs: Type) -> Sequence[Type]:
        return inputs[-self.results :]


@translates(torch.ops.ipusim.layer_mark)
def _translate(
    b: TorchBuilder, kind: str, path: str, given: list[Value], results: list[Value]
) -> list[Value]:
    return b.node(_Mark(kind, path, len(results)), *given, *results).outputs


def _copy(program: Translated, traced: Sequence[Node], first: _Layer, repeat: Node, path: str) -> list[Node]:
    """Copies of the nodes between two marks, whose results `repeat` then hands on."""
    graph, weights, (enter, *body, leave) = program.graph, program.module.paths, traced

    def moved(name: str) -> str:
        return path + name.removeprefix(first.path) if name.startswith(first.path) else name

    values = dict(zip(enter.outputs, repeat.inputs, strict=False))
    for name in named_tensors(first.module):
        old, new = (graph.values[weights[f"{each}.{name}"]] for each in (first.path, path))
        values[old] = new
    copies = []
    for node in body:
        if node.settings.scope:
            raise Unlike(node.name)
        for x in node.inputs:
            if x.role is Role.CONSTANT and not x.initializer and x not in values:
                values[x] = graph.add_value(moved(x.name), x.type, x.role, x.data)
                values[x].initializer, values[x].stored_as = False, x.stored_as
        values |= {y: graph.add_value(moved(y.name), y.type, y.role) for y in node.outputs}
        name, place = moved(node.name), graph.places[node.name]
        graph.places[name] = replace(place, module=moved(place.module))
        inputs, outputs = [values.get(x, x) for x in node.inputs], [values[y] for y in node.outputs]
        origin = replace(node.origin, name=name, sources=(name,))
        copies.append(graph.add_node(node.op, inputs, outputs, origin, node.settings))
    for index, y in enumerate(leave.inputs, len(enter.outputs)):
        graph.set_input(repeat, index, values.get(y, y))
    return copies

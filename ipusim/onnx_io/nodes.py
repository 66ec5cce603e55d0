"""Name an ONNX graph's nodes, and put them in order."""

import heapq
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TypeAlias

import onnx

from ipusim.errors import Error, listed

Named: TypeAlias = tuple[str, onnx.NodeProto]

_DECIDING = {"NonZero": slice(1), "Compress": slice(1, 2)}  # the inputs whose values decide the shape
_VALUES_READ = {"Shape": slice(0), "Size": slice(0), "EyeLike": slice(0), "CastLike": slice(1)}  # else all

# The operators that pass on the elements of their first input.
REARRANGERS = {
    "Identity",
    "Cast",
    "Transpose",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "Split",
}


def uniquely_named(nodes: Sequence[onnx.NodeProto]) -> Iterator[Named]:
    """The first node to bear a name keeps it. Others, and the nameless, get a number."""
    taken = {node.name for node in nodes}
    claimed = {""}
    numbers: Counter[str] = Counter()
    for node in nodes:
        name, stem = node.name, node.name or node.op_type
        while name in claimed or (name != node.name and name in taken):
            name = f"{stem}_{numbers[stem]}"
            numbers[stem] += 1
        claimed.add(name)
        yield name, node


def nested_initializers(graph: onnx.GraphProto, path: str = "") -> Iterator[tuple[str, onnx.TensorProto]]:
    """Those of its subgraphs, under the names that the importer gives them."""
    for name, node in uniquely_named(graph.node):
        for each in (each for each in node.attribute if each.HasField("g")):
            inner = f"{path}{name}:{each.name}/"
            yield from ((inner + tensor.name, tensor) for tensor in each.g.initializer)
            yield from nested_initializers(each.g, inner)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def at_any_depth(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from at_any_depth(graph.node)


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The initialisers, and the tensors of attributes and of subgraphs, in functions too."""
    yield from model.graph.initializer
    nodes = at_any_depth(node for body in (model.graph, *model.functions) for node in body.node)
    defaults = (each for function in model.functions for each in function.attribute_proto)
    for attribute in (*(each for node in nodes for each in node.attribute), *defaults):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from attribute.g.initializer


def in_order(nodes: Sequence[Named], own: Container[str], visible: Container[str]) -> Iterator[Named]:
    """The file's order, except that a node waits for those that make its inputs.

    The graph's `own` inputs and initialisers may not be made again. Those of outer graphs are `visible` too.
    """
    makers: dict[str, int] = {}
    for index, (name, node) in enumerate(nodes):
        for output in filter(None, node.output):
            if output in makers or output in own:
                raise Error(f"node {name!r} makes {output!r}, which the model already has")
            makers[output] = index
    waiting = [0] * len(nodes)
    readers: list[list[int]] = [[] for _ in nodes]
    for index, (name, node) in enumerate(nodes):
        for each in _reads(node):
            if each in makers:
                waiting[index] += 1
                readers[makers[each]].append(index)
            elif each not in visible:
                raise Error(f"node {name!r} reads {each!r}, which nothing makes")
    ready = [index for index, count in enumerate(waiting) if not count]
    while ready:
        index = heapq.heappop(ready)
        yield nodes[index]
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if blocked := [name for (name, _), count in zip(nodes, waiting, strict=True) if count]:
        raise Error(f"the graph has a cycle, which blocks {listed(blocked)}")


def shaped_by_data(nodes: Sequence[Named], inputs: Iterable[str]) -> list[Named]:
    """The nodes whose results have a shape that the values of these inputs decide."""
    readers: dict[str, list[onnx.NodeProto]] = {}
    for _, node in nodes:
        for name in _reads(node)[_VALUES_READ.get(node.op_type, slice(None))]:
            readers.setdefault(name, []).append(node)
    varying, stack = set(), list(inputs)
    while stack:
        if (name := stack.pop()) not in varying:
            varying.add(name)
            stack += (output for node in readers.get(name, ()) for output in node.output if output)
    deciding = ((each, each[1].input[_DECIDING.get(each[1].op_type, slice(0))]) for each in nodes)
    return [each for each, names in deciding if not varying.isdisjoint(names)]


def outside_reads(graph: onnx.GraphProto) -> list[str]:
    """What a subgraph takes from the graphs round it."""
    own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
    own.update(output for node in graph.node for output in node.output)
    used = [*(name for node in graph.node for name in _reads(node)), *(y.name for y in graph.output)]
    return [name for name in used if name not in own]


def _reads(node: onnx.NodeProto) -> list[str]:
    return [*filter(None, node.input), *(name for graph in subgraphs(node) for name in outside_reads(graph))]

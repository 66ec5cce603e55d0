"""Constant folding. It computes nothing: a folded constant is a recipe over the data of its operands."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ipusim import ops
from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.ir import Data, Graph, Node, Op, Role, Value, aliases
from ipusim.passes.prune import prune

SMALL = 4096  # elements; a constant of this size is always cheaper than the step that would make it
_MOST_INTERMEDIATE = 2**28  # bytes that a recipe may pass through, beyond those it starts from
_MOST_BYTES = 2**34  # of a tensor computed from constants alone

_PURE = (
    ops.Bitcast,
    ops.CheckIndices,
    ops.Conv,
    ops.Elementwise,
    ops.Fft,
    ops.Gather,
    ops.GatherInRows,
    ops.LayerNormalization,
    ops.LogSoftmax,
    ops.MatMul,
    ops.Pool,
    ops.Reduce,
    ops.Scatter,
    ops.ScatterAdd,
    ops.Softmax,
    ops.TopK,
    ops.View,
)


def is_pure(node: Node) -> bool:
    """Whether the node is just a function of its inputs, so that it may be moved, merged or replaced."""
    if not isinstance(node.op, _PURE) or node.overwrites is not None or node.after or node.before:
        return False
    return not any(_is_overwritten(y) for y in node.outputs)


def _is_overwritten(value: Value) -> bool:
    return any(aliases.written(node) is value for node in value.consumers)


class _Recipe(NamedTuple):
    data: Data
    stored: int  # the bytes that are kept in memory if the value is not folded
    shared: bool  # they stay there even if it is, because something else reads them


def fold_constants(graph: Graph) -> None:
    """Replace what depends only on constants, unless the result would take more memory than they do."""
    prune(graph)
    constants = graph.with_role(Role.CONSTANT)
    recipes = {x: _recipe(x) for x in constants if not (x.sharding or _is_overwritten(x))}
    twins = _Twins() if len(graph.programs) > 1 else None
    for node in graph.sorted():
        if not (node.inputs and all(x in recipes for x in node.inputs) and is_pure(node)):
            continue
        operands = [recipes[x] for x in node.inputs]
        stored, size = sum(each.stored for each in operands), node.output.type.bytes
        if size > stored and size > _MOST_BYTES:
            raise Error(
                f"node {node.name!r} makes a constant of {node.output.type}, "
                f"beyond the limit of {_MOST_BYTES >> 30} GiB"
            )
        if size > stored + _MOST_INTERMEDIATE:
            continue
        results = _results(node.op, [each.data for each in operands], len(node.outputs))
        shared = any(each.shared for each in operands)
        if twins:
            twins.note(node)
        if _is_worth_folding(node, stored, shared):
            graph.erase(node)
            for y, data in zip(node.outputs, results, strict=True):
                y.role, y.producer, y.data = Role.CONSTANT, None, data
                graph.values[y.name] = y
                recipes[y] = _recipe(y)
                for source in graph.places.keys() & node.origin.sources[-1:]:  # it has no origin of its own
                    graph.places.setdefault(y.name, graph.places[source])
                if twins and (first := twins.first(y, node.settings.program)) is not y:
                    graph.replace(y, first)
        else:  # what is made from it may still be small
            recipes.update(
                {y: _Recipe(data, stored, shared) for y, data in zip(node.outputs, results, strict=True)}
            )
    prune(graph)


class _Twins:
    """What several programs derive alike from a weight is stored once."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._derivations: dict[Value, int] = {}
        self._made: dict[int, tuple[Value, str]] = {}
        self._from_weights: set[Value] = set()

    def note(self, node: Node) -> None:
        operands = [self._derivations.get(x, identity(x)) for x in node.inputs]
        if any(x in self._from_weights or (x.initializer and x.type.size > 1) for x in node.inputs):
            self._from_weights.update(node.outputs)
        for index, y in enumerate(node.outputs):
            self._derivations[y] = self._numbers.setdefault((node.op, index, *operands), len(self._numbers))

    def first(self, y: Value, program: str) -> Value:
        first, its_program = self._made.setdefault(self._derivations[y], (y, program))
        is_worth_sharing = y.type.size > SMALL or y in self._from_weights
        return first if its_program != program and is_worth_sharing else y


def identity(x: Value) -> Hashable:
    """A small constant goes by its contents, since each program has its own copy."""
    array = x.known() if x.type.size <= SMALL else None
    return x if array is None else (x.type, array.tobytes())


def folded(graph: Graph, name: str, op: Op, *constants: Value) -> Value:
    """The constant that a one-output op makes of others."""
    [type] = op.output_types([x.type for x in constants])
    [data] = _results(op, [_recipe(x).data for x in constants], 1)
    return graph.add_value(name, type, Role.CONSTANT, data)


def _recipe(constant: Value) -> _Recipe:
    assert constant.data
    return _Recipe(constant.data, constant.type.bytes, constant.type.size > SMALL and _is_shared(constant))


def _is_shared(constant: Value) -> bool:
    """Several programs that take the same view of it count as one reader."""
    if len(readers := constant.consumers) < 2:
        return False
    if len({node.settings.program for node in readers}) < len(readers):
        return True
    return len({(node.op, *node.inputs) for node in readers}) > 1


def _is_worth_folding(node: Node, stored: int, shared: bool) -> bool:
    """By bytes, so that a quantised weight stays as narrow as it is stored."""
    no_larger, small = node.output.type.bytes <= stored, node.output.type.size <= SMALL
    if node.op.is_view:  # free as it stands, so it must not cost memory: tied weights stay one tensor
        return no_larger and (small or not shared)
    return no_larger or small


def _results(op: Op, operands: Sequence[Data], count: int) -> list[Data]:
    def result(index: int) -> Data:
        def make(*arrays: Array) -> Array:
            results = op.reference(*arrays)
            return results[index] if isinstance(results, Sequence) else results

        return Data(make, *operands)

    return [result(index) for index in range(count)]

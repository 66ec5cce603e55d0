"""Sequences and optionals. Their lengths are static, so nothing of them reaches the program."""

from itertools import accumulate, pairwise

from ipusim import ops
from ipusim.dtypes import INT64
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.limits import check_nodes
from ipusim.onnx_io.registry import EmptyOptional, Item, OnnxBuilder, TensorList, as_tensor, converts


def _tensors(x: Item) -> list[Value]:
    if not isinstance(x, TensorList):
        raise Error("expected a sequence")
    return list(x.tensors)


def _position(b: OnnxBuilder, given: Item, length: int, last: int) -> int:
    if not -length <= (position := b.integer(as_tensor(given), least=-(2**63))) <= last:
        raise Error(f"the position {position} is out of range for a sequence of {length}")
    return position


@converts("SequenceEmpty")
def sequence_empty(b: OnnxBuilder, *, dtype: int = 1) -> TensorList:
    return TensorList()


@converts("SequenceConstruct")
def sequence_construct(b: OnnxBuilder, *tensors: Value) -> TensorList:
    return TensorList(tensors)


@converts("SequenceLength", containers=True)
def sequence_length(b: OnnxBuilder, sequence: Item) -> Value:
    return b.constant(len(_tensors(sequence)), INT64)


@converts("SequenceAt", containers=True)
def sequence_at(b: OnnxBuilder, sequence: Item, position: Item) -> Value:
    tensors = _tensors(sequence)
    return tensors[_position(b, position, len(tensors), len(tensors) - 1)]


@converts("SequenceInsert", containers=True)
def sequence_insert(b: OnnxBuilder, sequence: Item, x: Item, position: Item | None = None) -> TensorList:
    tensors = _tensors(sequence)
    tensors.insert(
        _position(b, position, len(tensors), len(tensors)) if position else len(tensors), as_tensor(x)
    )
    return TensorList(tuple(tensors))


@converts("SequenceErase", containers=True)
def sequence_erase(b: OnnxBuilder, sequence: Item, position: Item | None = None) -> TensorList:
    tensors = _tensors(sequence)
    del tensors[_position(b, position or b.constant(-1), len(tensors), len(tensors) - 1)]
    return TensorList(tuple(tensors))


@converts("SplitToSequence")
def split_to_sequence(
    b: OnnxBuilder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorList:
    extent = x.shape[axis := b.axis(axis, x)]
    if split and split.shape:
        edges = list(accumulate(b.ints(split), initial=0))
    else:
        starts = range(0, extent, b.integer(split, least=1) if split else 1)
        check_nodes(len(starts))
        edges = [*starts, extent]
    if edges[-1] != extent or edges != sorted(edges):
        raise Error(f"cannot split axis {axis} of {x.type} at {edges[1:]}")
    if not (split or keepdims):
        return TensorList(tuple(b.pick(x, axis, index) for index in range(extent)))
    return TensorList(tuple(b.slice(x, axis, range(*ends)) for ends in pairwise(edges)))


@converts("ConcatFromSequence", containers=True)
def concat_from_sequence(b: OnnxBuilder, sequence: Item, *, axis: int, new_axis: int = 0) -> Value:
    if not (tensors := _tensors(sequence)):
        raise Error("the sequence is empty")
    [axis] = b.axes(axis, tensors[0].type.rank + bool(new_axis))
    return b.stack(tensors, axis) if new_axis else b(ops.Concat(axis), *tensors)


@converts("Optional", containers=True)
def optional(b: OnnxBuilder, x: Item | None = None, *, type: object = None) -> Item:
    return x or EmptyOptional()


@converts("OptionalHasElement", containers=True)
def optional_has_element(b: OnnxBuilder, x: Item | None = None) -> Value:
    return b.constant(isinstance(x, Value | TensorList))


@converts("OptionalGetElement", containers=True)
def optional_get_element(b: OnnxBuilder, x: Item) -> Item:
    if isinstance(x, EmptyOptional):
        raise Error("the optional is empty")
    return x

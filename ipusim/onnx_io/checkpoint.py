"""Write a model out again, with new contents for its initialisers."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import TypeAlias

import onnx
from onnx import numpy_helper

from ipusim.dtypes import Array
from ipusim.errors import concerning
from ipusim.files import replacing
from ipusim.ir import Data, Type
from ipusim.onnx_io import Source, opened
from ipusim.onnx_io.nodes import nested_initializers, stored_tensors
from ipusim.onnx_io.reader import LARGE_BYTES, point_to
from ipusim.onnx_io.storage import Storage
from ipusim.onnx_io.tensors import bits, raw_bytes, read_tensor, refill

MOST_INLINE_BYTES = 2**31 - 2**26  # protobuf stops at 2 GiB; the rest is room for the nodes
_ALIGNMENT = 64  # bytes, of each tensor in an external file
_FREE_INITIALIZERS = 4  # the IR version from which an initialiser need not be an input

Filling: TypeAlias = tuple[onnx.TensorProto, Array]


def save_checkpoint(
    source: Source,
    path: str | os.PathLike[str],
    tensors: Mapping[str, Array],
    stale: Callable[[str], bool],
    encode: Callable[[Array, str], onnx.TensorProto] = numpy_helper.from_array,
) -> None:
    """`tensors` replace or join the initialisers, and the `stale` ones go.

    The file holds everything, unless that is too much for protobuf; then the data goes to `<path>.data`.
    """
    source = opened(source)
    model = deepcopy(source.proto)
    model.ir_version = max(model.ir_version, _FREE_INITIALIZERS)
    initializers = model.graph.initializer
    for index, tensor in reversed(list(enumerate(initializers))):
        if stale(tensor.name) and tensor.name not in tensors:
            del initializers[index]
    nested = {name: x for name, x in nested_initializers(model.graph) if name in tensors}
    present = {tensor.name for tensor in initializers} | nested.keys()
    initializers.extend(onnx.TensorProto(name=name) for name in tensors if name not in present)
    inner = list(stored_tensors(model))[len(initializers) :]
    fillings = [(x, tensors[x.name] if x.name in tensors else _load(x, source.storage)) for x in initializers]
    fillings += [(x, tensors[name]) for name, x in nested.items()]
    replaced = set(map(id, nested.values()))
    fillings += [(x, _load(x, source.storage)) for x in inner if _is_external(x) and id(x) not in replaced]
    with ExitStack() as files:  # neither replaces an older file until both are written
        scratch = files.enter_context(replacing(path))
        if sum(array.size * bits(array.dtype) // 8 for _, array in fillings) <= MOST_INLINE_BYTES:
            for tensor, array in fillings:
                refill(tensor, encode(array, tensor.name))
        else:
            _fill_externally(fillings, files.enter_context(replacing(f"{os.fspath(path)}.data")))
        scratch.write_bytes(model.SerializeToString())


def whole_model(source: str | os.PathLike[str] | bytes) -> onnx.ModelProto:
    """With the contents of every tensor, wherever they are stored."""
    model = opened(source)
    with concerning(model.path or "the model"):
        for tensor in filter(_is_external, stored_tensors(model.proto)):
            refill(tensor, numpy_helper.from_array(_load(tensor, model.storage)))
    return model.proto


def empty_model(name: str, producer: str) -> onnx.ModelProto:
    """A model without nodes, to carry tensors."""
    graph = onnx.helper.make_graph([], name, [], [])
    opsets = [onnx.helper.make_opsetid("", 17)]
    return onnx.helper.make_model(graph, producer_name=producer, ir_version=8, opset_imports=opsets)


def read_tensors(source: Source) -> dict[str, tuple[Type, Data]]:
    """The initialisers, by name."""
    model = opened(source)
    return {each.name: read_tensor(each, model.storage) for each in model.proto.graph.initializer}


def _is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def _load(tensor: onnx.TensorProto, storage: Storage) -> Array:
    return read_tensor(tensor, storage)[1].load()


def _fill_externally(fillings: Sequence[Filling], data: Path) -> None:
    with data.open("wb") as file:
        for tensor, array in fillings:
            if len(contents := raw_bytes(array)) <= LARGE_BYTES:
                refill(tensor, numpy_helper.from_array(array))
                continue
            file.write(bytes(-file.tell() % _ALIGNMENT))
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            refill(tensor, onnx.TensorProto(dims=array.shape, data_type=code))
            point_to(tensor, data.name, file.tell(), len(contents))
            file.write(contents)

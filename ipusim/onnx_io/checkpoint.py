"""Write a model out again, with new contents for its initialisers."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.files import replacing
from ipusim.ir import Data, Type
from ipusim.onnx_io.nodes import at_any_depth
from ipusim.onnx_io.reader import LARGE_BYTES, Storage, read_model
from ipusim.onnx_io.tensors import read_tensor

MOST_INLINE_BYTES = 2**31 - 2**26  # protobuf stops at 2 GiB; the rest is room for the nodes
_ALIGNMENT = 64  # bytes, of each tensor in an external file
_FREE_INITIALIZERS = 4  # the IR version from which an initialiser need not be an input


def save_checkpoint(
    source: str | os.PathLike[str] | onnx.ModelProto,
    path: str | os.PathLike[str],
    tensors: Mapping[str, Array],
    stale: Callable[[str], bool],
    encode: Callable[[Array, str], onnx.TensorProto] = numpy_helper.from_array,
) -> None:
    """`tensors` replace or join the initialisers, and the `stale` ones go.

    The file holds everything, unless that is too much for protobuf; then the data goes to `<path>.data`.
    """
    model, storage = _structure(source)
    kept = [each for each in model.graph.initializer if each.name in tensors or not stale(each.name)]
    arrays = {x.name: tensors[x.name] if x.name in tensors else _load(x, storage) for x in kept}
    arrays.update(tensors)
    del model.graph.initializer[:]
    model.ir_version = max(model.ir_version, _FREE_INITIALIZERS)
    _embed_inner_tensors(model, storage)
    with replacing(path) as scratch:
        if sum(array.nbytes for array in arrays.values()) <= MOST_INLINE_BYTES:
            model.graph.initializer.extend(encode(x, name) for name, x in arrays.items())
        else:
            with replacing(f"{os.fspath(path)}.data") as data:
                _add_external(model.graph, arrays, data)
        scratch.write_bytes(model.SerializeToString())


def whole_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """With the contents of every tensor, wherever they are stored."""
    try:
        model, storage = read_model(path)
        for each in model.graph.initializer:
            if each.name in storage.left_in_file or each.data_location == onnx.TensorProto.EXTERNAL:
                _embed(each, storage)
        _embed_inner_tensors(model, storage)
    except Error as error:
        raise Error(f"{os.fspath(path)}: {error}") from None
    return model


def empty_model(name: str, producer: str) -> onnx.ModelProto:
    """A model without nodes, to carry tensors."""
    graph = onnx.helper.make_graph([], name, [], [])
    opsets = [onnx.helper.make_opsetid("", 17)]
    return onnx.helper.make_model(graph, producer_name=producer, ir_version=8, opset_imports=opsets)


def read_tensors(
    source: str | os.PathLike[str] | onnx.ModelProto,
) -> tuple[str, dict[str, tuple[Type, Data]]]:
    """The graph's name and its initialisers."""
    if isinstance(source, onnx.ModelProto):
        model, storage = source, Storage(os.getcwd())
    else:
        try:
            model, storage = read_model(source)
        except Error as error:
            raise Error(f"{os.fspath(source)}: {error}") from None
    return model.graph.name, {each.name: read_tensor(each, storage) for each in model.graph.initializer}


def _structure(source: str | os.PathLike[str] | onnx.ModelProto) -> tuple[onnx.ModelProto, Storage]:
    if isinstance(source, onnx.ModelProto):
        model = onnx.ModelProto()
        model.CopyFrom(source)
        return model, Storage(os.getcwd())
    try:
        return read_model(source)
    except Error as error:
        raise Error(
            f"a checkpoint is a copy of {os.fspath(source)}, which is needed again: {error}"
        ) from None


def _load(tensor: onnx.TensorProto, storage: Storage) -> Array:
    return read_tensor(tensor, storage)[1].load()


def _embed(tensor: onnx.TensorProto, storage: Storage) -> None:
    tensor.CopyFrom(numpy_helper.from_array(_load(tensor, storage), tensor.name))


def _embed_inner_tensors(model: onnx.ModelProto, storage: Storage) -> None:
    """Those of attributes and of subgraphs, in functions too."""
    for node in at_any_depth([*model.graph.node, *(node for each in model.functions for node in each.node)]):
        for attribute in node.attribute:
            for tensor in (attribute.t, *attribute.g.initializer):
                if tensor.data_location == onnx.TensorProto.EXTERNAL:
                    _embed(tensor, storage)


def _add_external(graph: onnx.GraphProto, arrays: Mapping[str, Array], data: Path) -> None:
    with data.open("wb") as file:
        for name, array in arrays.items():
            if array.nbytes <= LARGE_BYTES:
                graph.initializer.append(numpy_helper.from_array(array, name))
                continue
            file.write(bytes(-file.tell() % _ALIGNMENT))
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = graph.initializer.add(name=name, dims=array.shape, data_type=code)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": data.name, "offset": file.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

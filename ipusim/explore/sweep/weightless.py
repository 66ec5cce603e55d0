"""Take the weights out of an ONNX model, and leave it with the same profile.

The compiler reads a large tensor for two reasons only: integers may decide a shape, and what is applied
element by element may be a mask, or outside half's range. So the other large tensors are left behind.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy

import onnx
from onnx import TensorProto

from ipusim.compiler.checkpoints import is_state
from ipusim.errors import Error
from ipusim.onnx_io import importer  # noqa: F401  (imported once here, rather than by every forked worker)
from ipusim.onnx_io.nodes import REARRANGERS, at_any_depth, subgraphs
from ipusim.onnx_io.reader import LARGE_BYTES, OnnxModel
from ipusim.onnx_io.storage import Storage
from ipusim.onnx_io.tensors import bits, contents_digest, element_type, raw_bytes, read_tensor

DATA_FILE = "tensors"
_NO_FILE = "the weights that a sweep does not send"

_SHAPE_TYPES = (TensorProto.INT32, TensorProto.INT64)
_MASK_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_PRODUCTS = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN"}


def without_weights(source: OnnxModel, decodes: bool = False) -> tuple[onnx.ModelProto, bytes]:
    """The model, and the contents of `DATA_FILE`, which goes beside it.

    A decoder's branches share the weights that are equal, so those that differ get different places.
    """
    places: dict[bytes, int] = {}
    model, storage = deepcopy(source.proto), source.storage
    weights, data = _weights(model), bytearray()
    stored = {tensor.name for tensor in model.graph.initializer}
    for name, tensor in _tensors(model):
        try:
            size = math.prod(tensor.dims) * bits(element_type(tensor.data_type)) // 8
        except Error:  # the importer will say what is wrong
            continue
        may_be_mask = tensor.data_type in _MASK_TYPES and name not in weights and model.graph.node
        may_matter = (may_be_mask or tensor.data_type in _SHAPE_TYPES) and not is_state(name, stored)
        if size > LARGE_BYTES and not may_matter:
            _move(tensor, _NO_FILE, places.setdefault(contents_digest(tensor), len(places)) if decodes else 0)
        elif tensor.data_location == TensorProto.EXTERNAL:
            if (contents := _contents(tensor, storage)) is None:
                _move(tensor, _NO_FILE)
            else:
                _move(tensor, DATA_FILE, len(data))
                data += contents
    return model, bytes(data)


def _tensors(model: onnx.ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """Each under the name by which nodes read it."""
    yield from ((each.name, each) for each in model.graph.initializer)
    for body in (model.graph, *model.functions):
        for node in at_any_depth(body.node):
            yield from ((each.name, each) for graph in subgraphs(node) for each in graph.initializer)
            if node.op_type == "Constant" and node.output:
                yield from ((node.output[0], each.t) for each in node.attribute if each.HasField("t"))


def _weights(model: onnx.ModelProto) -> set[str]:
    """The tensors that are multiplied or looked up, as a mask never is."""
    functions: dict[tuple[str, str], list[bool]] = {}
    for function in (*model.functions, *reversed(model.functions)):  # callers may come first or last
        inside = _multiplied(function.node, functions)
        functions[function.domain, function.name] = [name in inside for name in function.input]
    return _multiplied(model.graph.node, functions)


def _multiplied(nodes: Sequence[onnx.NodeProto], functions: Mapping[tuple[str, str], list[bool]]) -> set[str]:
    found: set[str] = set()
    for node in reversed(list(at_any_depth(nodes))):
        if (uses := functions.get((node.domain, node.op_type))) is not None:
            found.update(name for name, is_weight in zip(node.input, uses, strict=False) if is_weight)
        elif node.op_type in _PRODUCTS:
            found.update(node.input[:2] if node.op_type == "Gemm" else node.input)  # its third is added
        elif node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
            found.update(node.input[:4])  # up to the zero points
        elif node.op_type == "Gather" or (node.op_type in REARRANGERS and found.intersection(node.output)):
            found.update(node.input[:1])
    return found


def _contents(tensor: TensorProto, storage: Storage) -> bytes | None:
    """None if they are not there, which a profile does not mind."""
    try:
        return bytes(raw_bytes(read_tensor(tensor, storage)[1].load()))
    except Error:
        return None


def _move(tensor: TensorProto, file: str, offset: int = 0) -> None:
    empty = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    tensor.CopyFrom(empty)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=file)
    tensor.external_data.add(key="offset", value=str(offset))

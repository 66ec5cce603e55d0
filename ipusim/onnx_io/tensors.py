"""ONNX's tensors as types and lazy data, wherever their bytes are."""

import hashlib
import warnings
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ipusim import ops
from ipusim.dtypes import UINT8, Array, DType, is_float
from ipusim.errors import Error, SimulationWarning
from ipusim.ir import Builder, Data, Role, Type, Value
from ipusim.kernels.program import DTYPES
from ipusim.onnx_io.limits import check_type
from ipusim.onnx_io.reader import LARGE_BYTES, external_entries
from ipusim.onnx_io.storage import MODEL_FILE, Storage, WeightFile
from ipusim.ops.elementwise import mapped

_PER_BYTE = {"int2": 4, "uint2": 4, "int4": 2, "uint4": 2, "float4_e2m1fn": 2}


def element_type(code: int) -> DType:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise Error(f"{code} is not an ONNX element type")
    if (dtype := onnx.helper.tensor_dtype_to_np_dtype(code)) not in DTYPES:
        raise Error(f"tensors of {TensorProto.DataType.Name(code).lower()} are not supported")
    return dtype


def bits(dtype: DType) -> int:
    return 8 * dtype.itemsize // _PER_BYTE.get(dtype.name, 1)


def add_tensor(b: Builder, name: str, tensor: TensorProto, storage: Storage) -> Value:
    """A constant. Elements of less than a byte stay packed on the tiles, and the program unpacks them."""
    type = _type_of(tensor)
    if type.dtype.name not in _PER_BYTE or not type.size:
        return b.graph.add_value(name, type, Role.CONSTANT, read_tensor(tensor, storage)[1])
    count = _PER_BYTE[type.dtype.name]
    stored, data = _read_packed(tensor, type, storage)
    packed = b.graph.add_value(f"{name}/packed", stored, Role.CONSTANT, data)
    by_rows = type.rank and type.shape[-1] % count == 0
    packed = b(
        ops.Reshape((*type.shape[:-1], type.shape[-1] // count, 1) if by_rows else (stored.size, 1)), packed
    )

    def unpack(byte: Any, shift: Any) -> Any:
        code = (byte >> shift) & (2 ** (8 // count) - 1)
        return code if is_float(type.dtype) else code.astype(type.dtype)

    codes = mapped(b, unpack, packed, b.constant(range(0, 8, 8 // count), UINT8))
    codes = b(ops.Bitcast(type.dtype), codes) if is_float(type.dtype) else codes
    if not by_rows:
        codes = b(ops.Slice((range(type.size),)), b(ops.Reshape((codes.type.size,)), codes))
    return b(ops.Reshape(type.shape), codes, output=name)


def read_tensor(tensor: TensorProto, storage: Storage) -> tuple[Type, Data]:
    type = _type_of(tensor)
    if type.dtype.name not in _PER_BYTE:
        return type, _read(tensor, type, storage)

    def unpack(packed: Array) -> Array:
        return _decode(
            TensorProto(dims=type.shape, data_type=tensor.data_type, raw_data=packed.tobytes()), type
        )

    return type, Data(unpack, _read_packed(tensor, type, storage)[1])


def contents_digest(tensor: TensorProto) -> bytes:
    """A hash of the tensor without its name. For external data it covers the location, not the bytes."""
    nameless = TensorProto()
    nameless.CopyFrom(tensor)
    nameless.ClearField("name")
    return hashlib.blake2b(nameless.SerializeToString(), digest_size=16).digest()


def raw_bytes(array: Array) -> memoryview:
    """As ONNX stores them: elements of less than a byte are packed."""
    if array.dtype.name in _PER_BYTE:
        return memoryview(numpy_helper.from_array(array).raw_data)
    return np.ascontiguousarray(array).reshape(-1).view(UINT8).data


def refill(tensor: TensorProto, contents: TensorProto) -> None:
    """Give a tensor the type and data of another. It keeps its name, and what its exporter said of it."""
    for field in TensorProto.DESCRIPTOR.fields:
        if field.name not in ("name", "doc_string", "metadata_props"):
            tensor.ClearField(field.name)
    tensor.MergeFrom(contents)


def _type_of(tensor: TensorProto) -> Type:
    type = Type(element_type(tensor.data_type), tuple(tensor.dims))
    if min(type.shape, default=0) < 0:
        raise Error(f"tensor {tensor.name!r} has the impossible shape {list(type.shape)}")
    return check_type(f"tensor {tensor.name!r}", type)


def _read_packed(tensor: TensorProto, type: Type, storage: Storage) -> tuple[Type, Data]:
    stored, as_bytes = Type(UINT8, (-(-type.size // _PER_BYTE[type.dtype.name]),)), TensorProto()
    as_bytes.CopyFrom(tensor)
    as_bytes.data_type, as_bytes.dims[:] = TensorProto.UINT8, stored.shape
    return stored, _read(as_bytes, stored, storage)


def _read(tensor: TensorProto, type: Type, storage: Storage) -> Data:
    """Passes see a small tensor wherever it is stored, and never a large one."""
    if tensor.data_location == TensorProto.EXTERNAL:
        return _read_external(tensor, type, storage)
    if _bytes(type) > LARGE_BYTES:
        return Data(partial(_decode, tensor, type), deferred=True)
    return Data.of(_decode(tensor, type))


def _read_external(tensor: TensorProto, type: Type, storage: Storage) -> Data:
    entries, size = external_entries(tensor), _bytes(type)
    location, offset, length = entries.get("location", ""), entries.get("offset", "0"), entries.get("length")
    if not offset.isdecimal() or length not in (None, str(size)):
        place = "" if location == MODEL_FILE else f" at offset {offset} of {location}"
        raise Error(f"tensor {tensor.name!r} is {type}, but holds {length or size} bytes{place}")
    load = partial(_load, tensor.name, type, storage.file(tensor.name, location), int(offset))
    if size <= LARGE_BYTES:
        try:
            return Data.of(load())
        except Error:  # a profile can do without it, and a run will refuse
            if type.size == 1:
                message = "the profile may be off, as the model's scalar constants cannot be read"
                warnings.warn(message, SimulationWarning, stacklevel=1)
    return Data(load, deferred=True)


def _load(name: str, type: Type, file: WeightFile | Error, start: int) -> Array:
    if not type.size:
        return np.empty(type.shape, type.dtype)
    if isinstance(file, Error):
        raise Error(*file.args)
    if (end := start + _bytes(type)) > file.size:
        raise Error(
            f"{file.path} is cut short: it has {file.size:,} bytes, and tensor {name!r} ends at {end:,}"
        )
    try:
        contents = file.read(start, end)
    except OSError as error:
        raise Error(f"cannot read tensor {name!r} from {file.path}: {error.strerror}") from None
    return np.require(contents.view(type.dtype), requirements=["ALIGNED"]).reshape(type.shape)


def _bytes(type: Type) -> int:
    return type.size * type.dtype.itemsize


def _decode(tensor: TensorProto, type: Type) -> Array:
    if type.size > len(tensor.int32_data) == -(-_bytes(type) // 4) and type.dtype.name not in _PER_BYTE:
        # PopART writes narrow elements end to end, where ONNX gives each an integer of its own.
        return np.array(tensor.int32_data, np.int32).view(type.dtype)[: type.size].reshape(type.shape)
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError):
        raise Error(f"the data of tensor {tensor.name!r} does not make a {type}") from None

"""ONNX's tensors as types and lazy data, wherever their bytes are."""

import mmap
import os
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ipusim import ops
from ipusim.dtypes import Array, DType, is_float
from ipusim.errors import Error
from ipusim.ir import Builder, Data, Role, Type, Value
from ipusim.kernels.program import DTYPES
from ipusim.onnx_io.limits import check_type
from ipusim.onnx_io.reader import LARGE_BYTES, Storage
from ipusim.ops.elementwise import mapped

_BYTE: DType = np.dtype(np.uint8)
_PER_BYTE = {"int2": 4, "uint2": 4, "int4": 2, "uint4": 2, "float4_e2m1fn": 2}
# Tensors share the mapping of their file, since each mapping holds a file descriptor.
_MAPPED: WeakValueDictionary[object, mmap.mmap] = WeakValueDictionary()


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

    codes = mapped(b, unpack, packed, b.constant(range(0, 8, 8 // count), _BYTE))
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


def _type_of(tensor: TensorProto) -> Type:
    type = Type(element_type(tensor.data_type), tuple(tensor.dims))
    if min(type.shape, default=0) < 0:
        raise Error(f"tensor {tensor.name!r} has the impossible shape {list(type.shape)}")
    return check_type(f"tensor {tensor.name!r}", type)


def _read_packed(tensor: TensorProto, type: Type, storage: Storage) -> tuple[Type, Data]:
    stored, as_bytes = Type(_BYTE, (-(-type.size // _PER_BYTE[type.dtype.name]),)), TensorProto()
    as_bytes.CopyFrom(tensor)
    as_bytes.data_type, as_bytes.dims[:] = TensorProto.UINT8, stored.shape
    return stored, _read(as_bytes, stored, storage)


def _read(tensor: TensorProto, type: Type, storage: Storage) -> Data:
    if tensor.data_location == TensorProto.EXTERNAL:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = _external_path(tensor.name, entries.get("location", ""), storage.folder)
        return Data(partial(_map_external, tensor.name, type, entries, path), deferred=True)
    if (file := storage.file) and (span := storage.left_in_file.pop(tensor.name, None)):
        if span[1] - span[0] != _bytes(type):
            raise Error(f"tensor {tensor.name!r} is {type}, but holds {span[1] - span[0]:,} bytes")
        return Data(lambda: file.weights(*span).view(type.dtype).reshape(type.shape), deferred=True)
    if _bytes(type) > LARGE_BYTES:
        return Data(partial(_decode, tensor, type), deferred=True)
    return Data.of(_decode(tensor, type))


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


def _external_path(name: str, location: str, folder: str) -> Path:
    """Judged by name, without following links: model caches link each file to a blob elsewhere."""
    path = Path(os.path.normpath(Path(folder, location)))
    if "\0" in location or Path(os.path.normpath(folder)) not in path.parents:
        raise Error(f"tensor {name!r} is stored in {location!r}, which is outside the model's folder")
    return path


def _map_external(name: str, type: Type, entries: dict[str, str], path: Path) -> Array:
    size = _bytes(type)
    offset, length = entries.get("offset", "0"), entries.get("length", str(size))
    if not offset.isdecimal() or length != str(size):
        raise Error(f"tensor {name!r} is {type}, which cannot be {length} bytes at offset {offset} of {path}")
    if not size:
        return np.empty(type.shape, type.dtype)
    try:
        contents = _map_file(path, name, end=int(offset) + size)
        if int(offset) % type.dtype.itemsize:  # it must be copied, and mapped pages would then count twice
            return np.fromfile(path, _BYTE, size, offset=int(offset)).view(type.dtype).reshape(type.shape)
    except OSError as error:
        raise Error(f"cannot read tensor {name!r} from {path}: {error.strerror}") from None
    return np.frombuffer(contents, type.dtype, type.size, int(offset)).reshape(type.shape)


def _map_file(path: Path, name: str, end: int) -> mmap.mmap:
    status = path.stat()
    if status.st_size < end:
        raise Error(
            f"{path} is cut short: it has {status.st_size:,} bytes, and tensor {name!r} ends at {end:,}"
        )
    key = (path, status.st_ino, status.st_size)
    if (contents := _MAPPED.get(key)) is None:
        with path.open("rb") as file:
            contents = _MAPPED[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return contents

"""An ONNX model as PopART's API passes it round: bytes, or the name of a file."""

import os
import sys
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from ipusim.dtypes import FLOAT, HALF, Array
from ipusim.errors import Error
from ipusim.onnx_io.checkpoint import whole_model

Model: TypeAlias = bytes | str | os.PathLike[str]

_FLOAT_DATA_TAG = bytes([onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2])  # 2: of a stated length
_BROADCAST = "ipusim.broadcast:"  # and an input's name: a key in the model's metadata


def open_model(model: Model) -> onnx.ModelProto:
    """A copy of its own, with all its weights."""
    if not isinstance(model, bytes | str | os.PathLike):
        raise Error(f"a model is the bytes of getModelProto() or a file's name, not a {type(model).__name__}")
    return whole_model(model)


def encode(array: Array, name: str) -> onnx.TensorProto:
    """Floats go in `float_data`, where scripts read them.

    On the wire that field is the same bytes as `raw_data`, so changing the tag spares a loop in Python.
    """
    tensor = numpy_helper.from_array(array, name)
    if array.dtype == FLOAT:
        field = onnx.TensorProto(raw_data=tensor.raw_data).SerializeToString()
        tensor.ClearField("raw_data")
        tensor.MergeFromString(_FLOAT_DATA_TAG + field[1:])
    return tensor


def encode_saved(array: Array, name: str) -> onnx.TensorProto:
    """A script written for PopART itself may read halves from `int32_data`, packed in pairs.

    ONNX allows neither that packing nor a second copy, so only a program that says `import popart` gets them.
    """
    tensor = encode(array, name)
    if array.dtype == HALF and sys.modules.get("popart") is sys.modules["ipusim.popart"]:
        tensor.int32_data.extend(np.frombuffer(tensor.raw_data + bytes(array.nbytes % 4), "<i4").tolist())
    return tensor


def mark_broadcast(model: onnx.ModelProto, name: str) -> None:
    model.metadata_props.add(key=_BROADCAST + name, value="1")


def broadcast_inputs(model: onnx.ModelProto) -> set[str]:
    """Those that every replica receives alike."""
    keys = (each.key for each in model.metadata_props)
    return {key.removeprefix(_BROADCAST) for key in keys if key.startswith(_BROADCAST)}

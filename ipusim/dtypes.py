"""Element types. They are NumPy's, with ml_dtypes for the narrow floats."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[np.int64]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
HALF: DType = np.dtype(np.float16)
FLOAT: DType = np.dtype(np.float32)
DOUBLE: DType = np.dtype(np.float64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
F143: DType = np.dtype(ml_dtypes.float8_e4m3fnuz)  # the IPU's two FP8 formats
F152: DType = np.dtype(ml_dtypes.float8_e5m2fnuz)

_SHORT_NAMES = {BOOL: "bool", BFLOAT16: "bf16", F143: "f143", F152: "f152"}

LARGEST_HALF = 65504.0
SMALLEST_NORMAL_HALF = 2.0**-14


def is_float(dtype: DType) -> bool:
    return "float" in dtype.type.__name__


def is_fp8(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 1


def wide_dtype(dtype: DType) -> DType:
    """That of sums and statistics: float, unless the terms are double."""
    return DOUBLE if dtype == DOUBLE else FLOAT


def device_bytes(dtype: DType) -> int:
    """What an element takes on a tile. The IPU has no 64-bit types, so those are charged as 32-bit."""
    return min(dtype.itemsize, 4)


def short_name(dtype: DType) -> str:
    """The name in printed graphs and programs, such as f16 or i32."""
    if dtype in _SHORT_NAMES:
        return _SHORT_NAMES[dtype]
    return f"{dtype.kind}{8 * dtype.itemsize}" if issubclass(dtype.type, np.number) else dtype.name


def resized(shape: Shape, axis: int, extent: int) -> Shape:
    """The shape with another extent along one axis, which counts from the front."""
    return (*shape[:axis], extent, *shape[axis + 1 :])


def describe(dtype: DType, shape: Shape) -> str:
    return f"{short_name(dtype)}[{','.join(map(str, shape))}]"

"""PyTorch's tensors as types and arrays, and back."""

from collections.abc import Mapping

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from ipusim.dtypes import Array, DType
from ipusim.errors import Error
from ipusim.ir import Type
from ipusim.kernels.program import DTYPES
from ipusim.onnx_io.limits import check_type

# NumPy, ml_dtypes and PyTorch spell them alike.
_TORCH_DTYPES: dict[DType, torch.dtype] = {
    x: getattr(torch, x.name) for x in DTYPES if hasattr(torch, x.name)
}
_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Error(f"tensors of {dtype} are not supported")
    return _DTYPES[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    return _TORCH_DTYPES[dtype]


def type_of(tensor: torch.Tensor) -> Type:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Error("sparse and nested tensors are not supported; use dense ones")
    if not all(isinstance(extent, int) for extent in tensor.shape):
        raise Error(
            "the shape of its result depends on data, and an IPU's shapes are static; "
            "keep the shape, and mask the elements with torch.where"
        )
    return check_type("a tensor", Type(dtype_of(tensor.dtype), tuple(tensor.shape)))


def to_array(tensor: torch.Tensor) -> Array:
    """It may share the tensor's memory."""
    type = type_of(tensor)
    if not has_values(tensor):
        raise Error("a tensor on the meta device has no values")
    flat = tensor.detach().cpu().resolve_neg().reshape(-1).contiguous()
    if not type.size:
        return np.empty(type.shape, type.dtype)
    contents: Array = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()  # NumPy lacks bfloat16
    return contents.view(type.dtype).reshape(type.shape)


def to_tensor(array: Array) -> torch.Tensor:
    """A copy."""
    if not array.size:
        return torch.empty(array.shape, dtype=torch_dtype(array.dtype))
    contents = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return contents.view(torch_dtype(array.dtype)).reshape(array.shape)


def known_integers(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    """Copies of those that hold integers or bools."""
    real = {name: x for name, x in tensors.items() if has_values(x)}
    return {name: to_array(x).copy() for name, x in real.items() if not x.is_floating_point()}


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def empty_tensor(type: Type, device: str | None = None) -> torch.Tensor:
    """It takes no memory on the meta device, or under a `FakeTensorMode`."""
    return torch.empty(type.shape, dtype=torch_dtype(type.dtype), device=device)

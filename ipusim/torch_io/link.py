"""A captured module's tensors: their contents for the compiler, and the way back into the module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.ir import Data, Type
from ipusim.onnx_io.reader import LARGE_BYTES
from ipusim.torch_io.arguments import Arguments
from ipusim.torch_io.tensors import has_values, to_array, to_tensor, type_of

Loader: TypeAlias = Callable[[str], Array]
"""Gives the contents of a tensor on the meta device, by its name."""


@dataclass(frozen=True)
class Link:
    arguments: Arguments
    tensors: Mapping[str, torch.Tensor]
    """The parameters and buffers, by the names of their initialisers."""
    keys: Mapping[str, str]
    """The initialiser for each key of `state_dict()`."""

    def arrays(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self.arguments.arrays(inputs)

    def update(self, weights: Mapping[str, Array]) -> None:
        if any(x.is_meta for x in self.tensors.values()):
            raise Error("the module is on the meta device, so it holds no values; use weights() or save()")
        for name, x in self.tensors.items():
            if x.shape != weights[name].shape:
                raise Error(f"the module's {name!r} has changed its shape since it was compiled")
        with torch.no_grad():
            for name, x in self.tensors.items():
                x.copy_(to_tensor(weights[name]))


def named_tensors(source: torch.nn.Module | ExportedProgram) -> dict[str, torch.Tensor]:
    """Its parameters, and then its buffers. A tied one is there under each of its names."""
    if isinstance(source, ExportedProgram):
        return dict([*source.named_parameters(), *source.named_buffers()])
    every = {"remove_duplicate": False}
    return dict([*source.named_parameters(**every), *source.named_buffers(**every)])  # type: ignore[arg-type]


def state_dict(source: torch.nn.Module | ExportedProgram) -> Mapping[str, object]:
    return source.state_dict if isinstance(source, ExportedProgram) else source.state_dict(keep_vars=True)


def contents(name: str, tensor: torch.Tensor, load: Loader | None) -> tuple[Type, Data]:
    """As they are now, whatever becomes of the module. Passes see a small tensor, and never a large one."""
    try:
        type = type_of(tensor)
    except Error as error:
        raise Error(f"the module's {name!r}: {error}") from None
    if not has_values(tensor):
        return type, Data(partial(load or _missing, name), deferred=True, remote=True)
    array = to_array(tensor).copy()
    return type, Data(lambda: array, deferred=True) if array.nbytes > LARGE_BYTES else Data.of(array)


def overlapping(tensors: Mapping[str, torch.Tensor]) -> tuple[str, str] | None:
    """Two that share memory without being one tensor."""

    def extent(x: torch.Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr(), x.data_ptr() + last * x.element_size()

    spans = sorted((*extent(x), name) for name, x in tensors.items() if x.numel() and has_values(x))
    return next(((a[2], b[2]) for a, b in pairwise(spans) if b[0] <= a[1]), None)


def _missing(name: str) -> Array:
    raise Error(f"{name!r} is on the meta device, so the model can be profiled but not run; load its weights")

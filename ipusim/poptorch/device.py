"""How torch's own functions behave in a model that is being traced for the IPU."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ipusim.errors import Error
from ipusim.poptorch import structures
from ipusim.poptorch.trace import Trace
from ipusim.torch_io import capture

_OVER_CLASSES = {functional.cross_entropy, functional.nll_loss}
_LOSSES = _OVER_CLASSES | {
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.kl_div,
    *(function for name, function in vars(functional).items() if name.endswith("_loss")),
}
_LAYERS = re.compile(r"linear|bilinear|conv(_transpose)?\dd|(layer|group|rms)_norm|prelu")
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"}
_READS = {"item", "tolist", "__bool__", "__float__", "__index__", "__int__"}


class Device(TorchFunctionMode):
    """Puts each op in the current block, marks the losses, and takes "ipu" for the device being traced."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a body of torch.cond, which comes here again as one op
            return func(*args, **kwargs or {})
        trace, name = self._trace, getattr(func, "__name__", "")
        args, kwargs = [*map(_placed, args)], {key: _placed(x) for key, x in (kwargs or {}).items()}
        operands = list(structures.tensors([args, kwargs]).values())
        for body in trace.bodies:
            body |= {id(x): (x, x._version) for x in operands if id(x) not in body}
        if _is_for_host(name, operands):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        with capture.settings(**(trace.position or trace.placer.start)._asdict()):
            if func in _OVER_CLASSES and getattr(args[1], "dtype", None) is torch.int32:  # the IPU's labels
                args[1] = args[1].long()
            if dtype := _common_dtype(func, name, operands):
                args, kwargs = _cast([args, kwargs], dtype)
            result = (_bincount if name == "bincount" else func)(*args, **kwargs)
            if func in _LOSSES:
                result = trace.marked_as_loss(result)
        results = structures.tensors(result).values()
        if not trace.position and any(map(_is_traced, results)):
            raise Error(f"No active Block: {name} comes after one `with Block(...)` ends, and is in no other")
        for body in trace.bodies:
            body |= {id(y): (y, None) for y in results if id(y) not in body}
        return result


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Shapes are static, so `minlength` is the number of bins, and larger values are not counted."""
    if minlength < 1:
        raise Error("bincount needs a minlength, which on an IPU is also the largest length")
    terms = torch.ones_like(input, dtype=torch.long) if weights is None else weights
    return terms.new_zeros(minlength + 1).index_add(0, input.long().clamp(max=minlength), terms)[:-1]


def _placed(argument: Any) -> Any:
    if isinstance(argument, str | torch.device) and str(argument).partition(":")[0] == "ipu":
        return torch.device("cpu")
    return argument


def _common_dtype(func: object, name: str, operands: list[Tensor]) -> torch.dtype | None:
    """Where PyTorch would refuse mixed floats. Layers follow their input, and others promote."""
    dtypes = [x.dtype for x in operands if x.is_floating_point()]
    if len(set(dtypes)) < 2:
        return None
    if _LAYERS.fullmatch(name):
        return dtypes[0]
    return reduce(torch.promote_types, dtypes) if name.strip("_") in _PRODUCTS or func in _LOSSES else None


def _cast(arguments: Any, dtype: torch.dtype) -> Any:
    cast = {
        path: x.to(dtype) if x.is_floating_point() else x for path, x in structures.tensors(arguments).items()
    }
    return structures.replaced(arguments, "", cast)


def _is_traced(x: Tensor) -> bool:
    return isinstance(x, FakeTensor)


def _is_for_host(name: str, operands: list[Tensor]) -> bool:
    """Whether it is the script's own bookkeeping, on tensors that are not inputs, parameters or buffers.

    That is a write in place, a read into Python, or arithmetic on whole numbers, which may become a shape.
    """
    if not operands or any(_is_traced(x) or x.is_meta for x in operands):
        return False
    writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    counts = name in ("add", "sub", "mul") and all(
        x.numel() == 1 and not x.is_floating_point() for x in operands
    )
    return writes or counts or name in _READS

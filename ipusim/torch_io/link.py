"""What a compiled model keeps of its module: the way for inputs to come in, and for weights to go back."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.torch_io.arguments import Arguments
from ipusim.torch_io.tensors import to_tensor


@dataclass(frozen=True)
class Link:
    arguments: Arguments
    tensors: Mapping[str, torch.Tensor]
    """The parameters and buffers, by the names of their initialisers."""
    keys: Mapping[str, str]
    """The initialiser for each key of `state_dict()`."""

    def update(self, weights: Mapping[str, Array]) -> None:
        if any(x.is_meta for x in self.tensors.values()):
            raise Error("the module is on the meta device, so it holds no values; use weights() or save()")
        for name, x in self.tensors.items():
            if x.shape != weights[name].shape:
                raise Error(f"the module's {name!r} has changed its shape since it was compiled")
        with torch.no_grad():
            for name, x in self.tensors.items():
                x.copy_(to_tensor(weights[name]))

"""What a compiled model keeps of its module: the way for inputs to come in, and for weights to go back."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.torch_io.arguments import Arguments
from ipusim.torch_io.tensors import to_tensor
from ipusim.torch_io.weights import named_tensors


@dataclass(frozen=True)
class Link:
    arguments: Arguments
    tensors: Mapping[str, torch.Tensor]
    """The parameters and buffers, by the names of their initialisers."""
    keys: Mapping[str, str]
    """The initialiser for each key of `state_dict()`."""
    source: torch.nn.Module | ExportedProgram
    paths: Mapping[str, str]
    """The initialiser for each path to a parameter or a buffer."""

    def update(self, weights: Mapping[str, Array]) -> None:
        """By their paths, since the module may hold other tensors by now, as after `to()`."""
        tensors = named_tensors(self.source)
        for path, name in self.paths.items():
            if path not in tensors or tensors[path].shape != weights[name].shape:
                raise Error(f"the module's {path!r} is gone, or has changed its shape, since it was compiled")
            if tensors[path].is_meta:
                raise Error(
                    "the module is on the meta device, so it holds no values; use weights() or save()"
                )
        with torch.no_grad():
            for path, name in self.paths.items():
                tensors[path].copy_(to_tensor(weights[name]))

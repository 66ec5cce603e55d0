"""What the engine asks of a mode."""

from typing import Protocol

from ipusim.dtypes import Array
from ipusim.kernels.numerics import Launch
from ipusim.tile.compute import Site
from ipusim.tile.program import Copy, Execute
from ipusim.tile.tensor import Tensor


class Memory(Protocol):
    """The variables of one shard of one replica."""

    def bind(self, step: Execute | Copy, site: Site) -> Launch: ...
    def read(self, tensor: Tensor) -> Array: ...
    def write(self, tensor: Tensor, contents: Array) -> None: ...

"""Element-wise steps that no expression states: checking indices, and taking bits for another dtype."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import INT64, Array, DType
from ipusim.kernels.expr import Expr, placeholder
from ipusim.kernels.numerics import Launch
from ipusim.kernels.trace import trace
from ipusim.target import Target
from ipusim.tile.compute import Access, Codelet, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.tensor import Tensor
from ipusim.tilelib.elementwise import Map, execute_over

_WRAP = trace(lambda index: np.where(index < 0, index + 1, index), [INT64])


@dataclass(frozen=True)
class Recode(Codelet):
    label: str
    function: Callable[[Array], Array]
    like: Expr  # costs the same

    def bind(self, site: Site, *arrays: Array) -> Launch:
        out, x = arrays
        return lambda seed: np.copyto(out, self.function(x))

    def cycles(self, target: Target, work: Workload) -> Array:
        return Map(self.like, in_place=False, scalars=frozenset()).cycles(target, work)

    def describe(self) -> str:
        return self.label


def check_indices(g: Graph, indices: Tensor, check: Callable[[Array], Array], name: str) -> Tensor:
    """`check` returns the indices counted from the front, or refuses them."""
    return _recode(g, Recode("checkIndices", check, _WRAP), indices, INT64, name)


def bitcast(g: Graph, x: Tensor, dtype: DType, name: str = "bitcast") -> Tensor:
    """A copy within each tile, since a variable has one dtype."""
    return _recode(g, Recode("bitcast", _Viewer(dtype), placeholder(0, dtype)), x, dtype, name)


@dataclass(frozen=True)
class _Viewer:
    dtype: DType

    def __call__(self, x: Array) -> Array:
        return x.view(self.dtype)


def _recode(g: Graph, codelet: Recode, x: Tensor, dtype: DType, name: str) -> Tensor:
    out = g.variable(dtype, x.shape, name)
    execute_over(g, name, codelet, out, Access.OUTPUT, [x])
    return out

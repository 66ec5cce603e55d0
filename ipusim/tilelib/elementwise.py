"""Element-wise operations. They run where an operand lies, unless spreading them repays the exchange."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ipusim.dtypes import FLOAT, HALF, Array, Shape, is_float
from ipusim.errors import Error
from ipusim.kernels import expr
from ipusim.kernels.elementwise import bind_map, bind_scaled_add
from ipusim.kernels.expr import Expr
from ipusim.kernels.numerics import Launch
from ipusim.kernels.trace import trace
from ipusim.kernels.wide import watched
from ipusim.target import Target
from ipusim.tile import mapping
from ipusim.tile.boxes import holdings, projected
from ipusim.tile.compute import Access, Codelet, Operand, Site, Workload
from ipusim.tile.graph import Graph
from ipusim.tile.layout import Layout
from ipusim.tile.program import Copy
from ipusim.tile.tensor import Fill, Tensor
from ipusim.tilelib.elementwise_cycles import map_cycles, scaled_add_cycles
from ipusim.tilelib.spread import Share, cheapest_layout

Formula: TypeAlias = Expr | Callable[..., Any]
"""An expression, or a function to trace into one, as for `ipusim.kernels.map_in_place`."""

# In elements, where no operand has a layout:
_FEWEST_ON_A_TILE = 32  # Poplar's 128 bytes of floats
_SHORTEST_RUN = 16  # so that short rows stay whole, for the reductions that may follow


@dataclass(frozen=True)
class Map(Codelet):
    """The first operand is the output. In place, it is also the expression's first input."""

    expression: Expr
    in_place: bool
    scalars: frozenset[int]

    def bind(self, site: Site, *arrays: Array) -> Launch:
        inputs = arrays if self.in_place else arrays[1:]
        launch = bind_map(self.expression, arrays[0], inputs, site.numerics, site.position)
        return watched(launch, self.expression, arrays[0].shape, inputs)

    def cycles(self, target: Target, work: Workload) -> Array:
        elements, regions = work.total(work.boxes[0].sizes), work.total()
        return map_cycles(target, self.expression, self.scalars, elements, regions, self.in_place)

    def flops(self, work: Workload) -> int:
        arithmetic = (x for x in self.expression.nodes() if x.args and x.op != "cast" and is_float(x.dtype))
        return len(list(arithmetic)) * int(work.boxes[0].sizes.sum())

    def literals(self) -> list[float]:
        return [x.value for x in self.expression.nodes() if x.op == "literal"]

    def code(self, target: Target, work: Workload) -> tuple[Hashable, int]:
        """Literals are vertex state, so expressions that differ only in them share code."""
        shape = tuple((node.op, node.dtype) for node in self.expression.nodes())
        return (shape, self.in_place), target.map_code_bytes + target.operation_code_bytes * len(shape)

    def describe(self) -> str:
        if not self.in_place and self.expression.op == "cast" and self.expression.args[0].op == "input":
            return "cast"
        return f"{'mapInPlace' if self.in_place else 'map'} {self.expression}"


@dataclass(frozen=True)
class _Cost:
    vertex: Map

    def __call__(self, target: Target, share: Share) -> Array:
        x = self.vertex
        return map_cycles(target, x.expression, x.scalars, share.rows, np.array(1), x.in_place)


@dataclass(frozen=True)
class ScaledAdd(Codelet):
    """x <- a*x + b*y. A scale that is None is a further operand."""

    a: float | None
    b: float | None

    def bind(self, site: Site, *arrays: Array) -> Launch:
        x, y, *scales = arrays
        a, b = (scales.pop(0) if scale is None else scale for scale in (self.a, self.b))
        return bind_scaled_add(x, np.broadcast_to(y, x.shape), a, b, site.numerics, site.position)

    def cycles(self, target: Target, work: Workload) -> Array:
        return scaled_add_cycles(
            target, work.dtypes[0], work.dtypes[1], self.a != 1, work.total(work.boxes[0].sizes)
        )

    def flops(self, work: Workload) -> int:
        return (2 if self.a == 1 else 3) * int(work.boxes[0].sizes.sum())

    def describe(self) -> str:
        a, b = ("tensor" if scale is None else f"{scale:.6g}" for scale in (self.a, self.b))
        return f"scaledAddTo b={b}" if self.a == 1 else f"aXPlusbY a={a} b={b}"


def map(g: Graph, formula: Formula, *operands: Tensor, name: str = "map") -> Tensor:
    """A new tensor, on the tiles that compute it. The operands broadcast."""
    expression = _expression(formula, operands)
    try:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
    except ValueError:
        raise Error(f"{name}: {list(operands)} do not broadcast") from None
    codelet, inputs = _vertex(expression, operands, in_place=False)
    layout = _layout(g, codelet, shape, inputs, _best_spread(shape, operands))
    out = g.variable(expression.dtype, shape, name, layout=layout)
    execute_over(g, name, codelet, out, Access.OUTPUT, inputs)
    return out


def map_in_place(g: Graph, formula: Formula, x: Tensor, *others: Tensor, name: str = "map") -> None:
    """Overwrite x with the formula of x and the others, which broadcast to it."""
    expression = _expression(formula, (x, *others))
    if expression.dtype != x.dtype:
        raise Error(f"{name}: a result of {expression.dtype} cannot be written to {x}")
    codelet, inputs = _vertex(expression, (x, *others), in_place=True)
    usual = x.layout if x.layout.is_complete else _best_spread(x.shape, inputs[1:])
    layout = _layout(g, codelet, x.shape, inputs, usual, [x])
    execute_over(g, name, codelet, x, Access.INOUT, inputs[1:], layout)


def cast(g: Graph, x: Tensor, dtype: DTypeLike, name: str = "cast") -> Tensor:
    """A new tensor of that dtype."""
    return map(g, expr.cast(expr.placeholder(0, x.dtype), np.dtype(dtype)), x, name=name)


def copy(g: Graph, x: Tensor, name: str = "copy", reason: str = "") -> Tensor:
    """A new, writable tensor with the same contents."""
    out = g.clone(x, name)
    g.layout(x)
    g.append(Copy(x, out, reason))
    return out


def scaled_add_to(
    g: Graph, x: Tensor, y: Tensor, b: float | Tensor, a: float | Tensor = 1.0, name: str = "scaledAdd"
) -> None:
    """x <- a*x + b*y. A scale is a number, or a tensor of one element."""
    if others := [scale for scale in (a, b) if not isinstance(scale, Tensor | Real | np.generic)]:
        raise Error(f"{name}: a scale is a number or a tensor, unlike {others[0]!r}")
    scales = [scale for scale in (a, b) if isinstance(scale, Tensor)]
    if x.shape != y.shape or any(scale.size != 1 for scale in scales):
        raise Error(f"{name}: {x} and {y} must have one shape, and each scale one element")
    codelet = ScaledAdd(*(None if isinstance(scale, Tensor) else scale for scale in (a, b)))
    execute_over(g, name, codelet, x, Access.INOUT, [y, *(scale.reshape(()) for scale in scales)])


def execute_over(
    g: Graph,
    name: str,
    codelet: Codelet,
    out: Tensor,
    access: Access,
    inputs: Sequence[Tensor],
    layout: Layout | None = None,
) -> None:
    """Run a codelet on `layout`, or else where its first operand `out` lies. The inputs broadcast."""
    if not out.size:
        return
    g.suggest(out, lambda: layout or _best_spread(out.shape, inputs) or _even(g, out.shape))
    layout = layout or g.layout(out)
    operands = [Operand(out, holdings(layout), access)]
    for x in (x.broadcast(out.shape) for x in inputs):
        stored = x.reshape([1] * x.rank) if x.size == 1 else x.before_broadcast()
        repeated = tuple(axis for axis, extent in enumerate(stored.shape) if extent != out.shape[axis])
        g.suggest(stored, partial(mapping.collapsed, layout, repeated, g.grain(x.dtype), for_all=True))
        operands.append(Operand(stored, projected(holdings(layout), stored.shape)))
    g.execute(name, codelet, *operands)


def _vertex(expression: Expr, operands: Sequence[Tensor], *, in_place: bool) -> tuple[Map, list[Tensor]]:
    """With its inputs. Fills become literals, and operands that the expression ignores are not fetched."""
    used = {node.value for node in expression.nodes() if node.op == "input"} | ({0} if in_place else set())
    inputs: list[Tensor] = []
    leaves = []
    for index, x in enumerate(operands):
        if isinstance(x.source, Fill) and not (in_place and index == 0):
            leaves.append(expr.literal(x.source.value, x.dtype))
        else:
            leaves.append(expr.placeholder(len(inputs), x.dtype))
            inputs += [x] * (index in used)
    scalars = frozenset(index for index, x in enumerate(inputs) if x.before_broadcast().size == 1)
    return Map(expression.substitute(leaves), in_place, scalars), inputs


def _expression(formula: Formula, operands: Sequence[Tensor]) -> Expr:
    if others := [x for x in operands if not isinstance(x, Tensor)]:
        raise Error(f"the operands of a map are tensors, unlike {others[0]!r}; numbers go in its function")
    if isinstance(formula, Expr):
        return formula
    if not operands:
        raise Error("a map needs at least one operand; tile.full gives a tensor of one number")
    return trace(formula, [x.dtype for x in operands])


def _layout(
    g: Graph,
    vertex: Map,
    shape: Shape,
    read: Sequence[Tensor],
    usual: Layout | None,
    written: Sequence[Tensor] = (),
) -> Layout:
    """The first layout of a chain of steps is chosen as for floats, to be alike in every precision."""
    dtype = vertex.expression.dtype
    if usual is None:
        vertex, usual = replace(vertex, expression=_in_float(vertex.expression)), _even(g, shape)
    return cheapest_layout(g, _Cost(vertex), shape, dtype, (), usual, read, written)


@lru_cache(1024)
def _in_float(expression: Expr) -> Expr:
    wide: dict[Expr, Expr] = {}
    for x in expression.nodes():
        wide[x] = Expr(
            x.op, tuple(wide[arg] for arg in x.args), FLOAT if x.dtype == HALF else x.dtype, x.value
        )
    return wide[expression]


def _even(g: Graph, shape: Shape) -> Layout:
    return mapping.balanced(shape, g.tiles, _SHORTEST_RUN, _FEWEST_ON_A_TILE)


def _best_spread(shape: Shape, operands: Sequence[Tensor]) -> Layout | None:
    """That of the operand with the least on its fullest tile, then the most tiles, then the fewest cells."""
    size = math.prod(shape)
    layouts = [x.reshape(shape).layout for x in operands if x.size == size and not x.has_repeats]
    candidates = [layout for layout in layouts if layout.is_complete]
    return min(
        candidates,
        key=lambda x: (x.elements.max(), -np.count_nonzero(x.elements.counts), x.tiles.size),
        default=None,
    )

"""Element-wise kernels and reductions. The peak is a vector a cycle on each tile."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ipusim import tilelib
from ipusim.bench.formula import parse_formula
from ipusim.bench.operands import (
    Chip,
    check_sizes,
    check_supported,
    contents,
    dtype_of,
    operand,
)
from ipusim.bench.result import Kernel, Result, measure
from ipusim.dtypes import FLOAT, HALF, Array, DType, device_bytes, is_float
from ipusim.errors import Error, unknown
from ipusim.target import Target
from ipusim.tile import Graph, Tensor

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.sum,
    "square_add": lambda x, **options: np.sum(x * x, **options),
    "maximum": np.max,
    "minimum": np.min,
}


def scaled_add(
    size: int,
    *,
    a: float = 1.0,
    b: float = 0.5,
    dtype: DTypeLike = "half",
    y_dtype: DTypeLike | None = None,
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """x <- a*x + b*y, in half or float."""
    dtypes = [dtype_of(dtype), dtype_of(dtype if y_dtype is None else y_dtype)]
    if not {*dtypes} <= {HALF, FLOAT}:
        raise Error(f"a scaled add is benchmarked in half and float, not {dtypes[0]} and {dtypes[1]}")

    def build() -> Kernel:
        g, (x, y) = _vectors(target, size, dtypes)
        tilelib.scaled_add_to(g, x, y, b, a)
        return _streaming(g, x, lambda: a * contents(x) + b * contents(y), x, y)

    return measure(build, check)


def map(
    formula: str | Callable[..., Any],
    size: int,
    *,
    dtype: DTypeLike = "half",
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """An element-wise function, as for `kernels.map_in_place`, or text such as "x * y + exp(z)"."""
    if isinstance(formula, str):
        function, count = parse_formula(formula)
    else:
        function, count = formula, getattr(formula, "nin", 0) or len(inspect.signature(formula).parameters)
    if not count:
        raise Error("the formula needs at least one operand")

    def build() -> Kernel:
        g, operands = _vectors(target, size, [dtype_of(dtype)] * count)
        out = tilelib.map(g, function, *operands)
        return _streaming(g, out, lambda: function(*(contents(x) for x in operands)), *operands)

    return measure(build, check)


def cast(
    size: int,
    source: DTypeLike = "float",
    to: DTypeLike = "half",
    *,
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    def build() -> Kernel:
        g, [x] = _vectors(target, size, [dtype_of(source)])
        check_supported(g.target, dtype_of(to))
        out = tilelib.cast(g, x, dtype_of(to))
        return _streaming(g, out, lambda: contents(x).astype(out.dtype), x)

    return measure(build, check)


def reduce(
    shape: int | Sequence[int],
    axes: int | Sequence[int] | None = None,
    op: str = "add",
    *,
    dtype: DTypeLike = "float",
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """Over `axes`, or all of them, of an evenly spread tensor. Floats give float."""
    if op not in _REDUCTIONS:
        raise unknown("reduction", op, _REDUCTIONS)
    extents = np.ravel(shape).tolist()
    over = tuple(range(len(extents)) if axes is None else np.ravel(axes).tolist())
    for extent in extents:
        check_sizes(shape=extent)

    def build() -> Kernel:
        g = Graph(target)
        x = operand(g, "x", dtype_of(dtype), extents)
        out = tilelib.reduce(g, x, over, op, dtype=FLOAT if is_float(x.dtype) else np.int32)
        ideal = x.size / g.grain(x.dtype) / g.target.tiles
        size = x.size * device_bytes(x.dtype)
        return Kernel(g, out, lambda: _REDUCTIONS[op](contents(x), axis=over, keepdims=True), ideal, size)

    return measure(build, check)


def cycles_to_stream(target: Target, size: int) -> float:
    """For so many bytes, at the peak."""
    return size / target.vector_bytes / target.tiles


def _vectors(target: Chip, size: int, dtypes: Sequence[DType]) -> tuple[Graph, list[Tensor]]:
    """Mapped alike, so that nothing needs exchanging."""
    check_sizes(size=size)
    g = Graph(target)
    vectors = [operand(g, f"x{index}", dtype, (size,)) for index, dtype in enumerate(dtypes)]
    g.map_linearly(vectors[0])
    for x in vectors[1:]:
        g.set_tile_mapping(x, vectors[0].layout)
    return g, vectors


def _streaming(g: Graph, out: Tensor, reference: Callable[[], Array], *operands: Tensor) -> Kernel:
    size = out.size * max(device_bytes(x.dtype) for x in (out, *operands))
    return Kernel(g, out, reference, cycles_to_stream(g.target, size), size, operands[0].dtype)

"""Kernels that compute. The peak is the AMP's for products, and else a vector a cycle on each tile."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from ipusim import tilelib
from ipusim.bench.formula import parse_formula
from ipusim.bench.operands import (
    Chip,
    check_elements,
    check_sizes,
    check_supported,
    contents,
    dtype_of,
    operand,
)
from ipusim.bench.result import Kernel, Result, measure
from ipusim.dtypes import FLOAT, HALF, Array, DType, device_bytes, is_float
from ipusim.errors import Error, unknown
from ipusim.tile import Graph, Tensor
from ipusim.tilelib.conv_cycles import Arithmetic

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.sum,
    "square_add": lambda x, **options: np.sum(x * x, **options),
    "maximum": np.max,
    "minimum": np.min,
}


def matmul(
    m: int,
    k: int,
    n: int,
    *,
    groups: int = 1,
    dtype: DTypeLike = "half",
    partials: DTypeLike = "float",
    memory_proportion: float = 0.6,
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """[groups, m, k] x [groups, k, n]."""
    check_sizes(m=m, k=k, n=n, groups=groups)
    check_elements("the product", (groups, m, n))

    def build() -> Kernel:
        g = Graph(target)
        a, b = (
            operand(g, "a", dtype_of(dtype), (groups, m, k)),
            operand(g, "b", dtype_of(dtype), (groups, k, n)),
        )
        product = tilelib.matmul(g, a, b, partials=dtype_of(partials), memory_proportion=memory_proportion)
        return _product(g, product, lambda: contents(a) @ contents(b), k, a.dtype, dtype_of(partials))

    return measure(build, check)


def conv(
    field: int | Sequence[int],
    in_channels: int,
    out_channels: int,
    kernel: int | Sequence[int] = 3,
    *,
    batch: int = 1,
    stride: int = 1,
    groups: int = 1,
    padding: Literal["same", "valid"] = "same",
    dtype: DTypeLike = "half",
    partials: DTypeLike = "float",
    memory_proportion: float = 0.6,
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """A forward convolution. One number for `field` means a square. `padding` is "same" or "valid"."""
    extents = tuple(field) if isinstance(field, Sequence) else (field, field)
    taps = tuple(kernel) if isinstance(kernel, Sequence) else (kernel,) * len(extents)
    if not 1 <= len(extents) == len(taps) <= 3:
        raise Error(f"the field {field} and the kernel {kernel} must have the same 1 to 3 axes")
    for extent, size in zip(extents, taps, strict=True):
        check_sizes(field=extent, kernel=size)
    check_sizes(in_channels=in_channels, out_channels=out_channels, batch=batch, stride=stride, groups=groups)
    if in_channels % groups or out_channels % groups:
        raise Error(f"{groups} groups do not divide {in_channels} input and {out_channels} output channels")
    if padding not in ("same", "valid"):
        raise unknown("padding", padding, ("same", "valid"))
    pads = [size - 1 if padding == "same" else 0 for size in taps]
    outputs = [(n + pad - size) // stride + 1 for n, pad, size in zip(extents, pads, taps, strict=True)]
    if min(outputs) < 1:
        raise Error(f"the kernel {kernel} is larger than the field {field}")
    check_elements("the result", (batch, out_channels, *outputs))

    def build() -> Kernel:
        g = Graph(target)
        x = operand(g, "x", dtype_of(dtype), (batch, in_channels, *extents))
        w = operand(g, "w", x.dtype, (out_channels, in_channels // groups, *taps))
        y = tilelib.conv(
            g,
            x,
            w,
            stride=stride,
            padding=padding,
            groups=groups,
            partials=dtype_of(partials),
            memory_proportion=memory_proportion,
        )

        def reference() -> Array:
            padded = np.pad(contents(x), [(0, 0), (0, 0), *((pad // 2, pad - pad // 2) for pad in pads)])
            weights, total = contents(w).reshape(groups, -1, *w.shape[1:]), 0
            for tap in np.ndindex(taps):
                seen = padded[
                    :, :, *(np.s_[t : t + n * stride : stride] for t, n in zip(tap, outputs, strict=True))
                ]
                total += weights[:, :, :, *tap] @ seen.reshape(batch, groups, w.shape[1], -1)
            return np.reshape(total, y.shape)

        return _product(g, y, reference, math.prod(w.shape[1:]), x.dtype, dtype_of(partials))

    return measure(build, check)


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
        return Kernel(g, out, lambda: _REDUCTIONS[op](contents(x), axis=over, keepdims=True), ideal)

    return measure(build, check)


def _product(
    g: Graph, out: Tensor, reference: Callable[[], Array], depth: int, dtype: DType, partials: DType
) -> Kernel:
    peak = Arithmetic(g.target, dtype, partials).peak_macs * g.target.tiles
    return Kernel(g, out, lambda: _as_stored(reference(), out.dtype), out.size * depth / peak)


def _as_stored(array: Array, dtype: DType) -> Array:
    return array if is_float(dtype) else array.astype(dtype)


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
    widest = max(device_bytes(x.dtype) for x in (out, *operands))
    ideal = out.size * widest / g.target.vector_bytes / g.target.tiles
    return Kernel(g, out, reference, ideal, operands[0].dtype)

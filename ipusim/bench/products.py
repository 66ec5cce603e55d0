"""Matmuls and convolutions, which have plans. The peak is the AMP's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from ipusim import tilelib
from ipusim.bench.operands import Chip, check_elements, check_sizes, contents, dtype_of, operand
from ipusim.bench.result import Kernel, Result, measure
from ipusim.dtypes import Array, DType, is_float
from ipusim.errors import Error, unknown
from ipusim.target import Target
from ipusim.tile import Graph, Tensor
from ipusim.tile.program import Execute, leaves
from ipusim.tilelib.conv import ConvPartial
from ipusim.tilelib.conv_cycles import Arithmetic
from ipusim.tilelib.conv_plan import Plan, check_memory_proportion, ranked_plans

MOST_PLANS = 1000


def matmul(
    m: int,
    k: int,
    n: int,
    *,
    groups: int = 1,
    dtype: DTypeLike = "half",
    partials: DTypeLike = "float",
    memory_proportion: float = 0.6,
    plan: str | None = None,
    plans: int = 1,
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """[groups, m, k] x [groups, k, n].

    `plan` forces a plan, written as it is printed, whatever the `memory_proportion`. With `plans=5`, the
    planner's next four are simulated too, and are the result's `runners_up`.
    """
    check_sizes(m=m, k=k, n=n, groups=groups)
    check_elements("the product", (groups, m, n))

    def build(plan: str | None) -> Kernel:
        g = Graph(target)
        a, b = (
            operand(g, "a", dtype_of(dtype), (groups, m, k)),
            operand(g, "b", dtype_of(dtype), (groups, k, n)),
        )
        product = tilelib.matmul(
            g, a, b, partials=dtype_of(partials), memory_proportion=memory_proportion, plan=plan
        )
        return _product(g, product, lambda: contents(a) @ contents(b), k, a.dtype, dtype_of(partials))

    return _measure_plans(build, memory_proportion, plan, plans, check)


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
    plan: str | None = None,
    plans: int = 1,
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """A forward convolution. One number for `field` means a square. The plans are as for `matmul`."""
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

    def build(plan: str | None) -> Kernel:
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
            plan=plan,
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

    return _measure_plans(build, memory_proportion, plan, plans, check)


def cycles_to_multiply(target: Target, macs: int, dtype: DType, partials: DType) -> float:
    """For so many products and sums, at the peak."""
    return macs / (Arithmetic(target, dtype, partials).peak_macs * target.tiles)


def _product(
    g: Graph, out: Tensor, reference: Callable[[], Array], depth: int, dtype: DType, partials: DType
) -> Kernel:
    ideal = cycles_to_multiply(g.target, out.size * depth, dtype, partials)
    return Kernel(g, out, lambda: _as_stored(reference(), out.dtype), ideal)


def _as_stored(array: Array, dtype: DType) -> Array:
    return array if is_float(dtype) else array.astype(dtype)


def _measure_plans(
    build: Callable[[str | None], Kernel], memory_proportion: float, text: str | None, count: int, check: bool
) -> Result:
    """`build` takes the text of a plan, or None for the planner's choice."""
    check_memory_proportion(memory_proportion)
    if not (isinstance(count, Integral) and 1 <= int(count) <= MOST_PLANS):
        raise Error(f"plans must be a whole number from 1 to {MOST_PLANS:,}, not {count!r}")
    if text is not None and count > 1:
        raise Error("plan forces one plan, and plans lists the planner's best; give one or the other")

    def measured(text: str | None, plan: Plan) -> Result:
        return replace(measure(partial(build, text), check), estimated_cycles=plan.cycles)

    g = build(text).graph
    result = measured(text, first := _plan_in(g))
    if count == 1:
        return result
    others = islice(ranked_plans(first.problem, g.target, len(g.tiles), memory_proportion), 1, count)
    return replace(result, runners_up=[measured(str(each), each) for each in others])


def _plan_in(g: Graph) -> Plan:
    steps = (step for step in leaves(g.program) if isinstance(step, Execute))
    codelets = (family.codelet for step in steps for family in step.compute_set.families)
    return next(codelet.plan for codelet in codelets if isinstance(codelet, ConvPartial))

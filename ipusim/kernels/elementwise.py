"""Element-wise kernels: maps, which include copies, fills and casts, and the scaled add."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ipusim.dtypes import BOOL, DOUBLE, FLOAT, HALF, Array, DType, is_float
from ipusim.errors import Error
from ipusim.kernels import _native
from ipusim.kernels.expr import Expr, apply, cast, literal, placeholder
from ipusim.kernels.numerics import Launch, Numerics, Position
from ipusim.kernels.program import compile_program, lane

Scale: TypeAlias = float | Array

_OVERLAP_EFFORT: Any = 1000  # how hard NumPy tries to prove that two interleaved views are disjoint


def bind_map(
    expr: Expr, out: Array, inputs: Sequence[Array], numerics: Numerics, position: Position | None = None
) -> Launch:
    """`out <- expr(*inputs)`, as if every input were read first. The inputs broadcast to `out`."""
    program, used = _plan(expr, numerics, out.dtype, *[(x.dtype, x.size != 1) for x in inputs])
    return bind_program(program, out, [inputs[number] for number in used], position)


def bind_scaled_add(
    x: Array, y: Array, a: Scale, b: Scale, numerics: Numerics, position: Position | None = None
) -> Launch:
    """`x <- a*x + b*y`, rounded once. A scale that is an array has one element, read at each launch."""
    work = _working_dtype(x.dtype, y.dtype)
    a, b = _scale(a, work), _scale(b, work)
    program = _scaled_add(numerics, x.size != 1, y.size != 1, x.dtype, y.dtype, a.dtype, b.dtype)
    return bind_program(program, x, [x, y, a, b], position)


def reading_first(
    out: Array, inputs: Sequence[Array], bind: Callable[[list[Array]], Launch], in_place: bool = False
) -> Launch:
    """Binds a kernel to its inputs, or to snapshots of those that writing `out` would spoil.

    A kernel that works `in_place` can have `out` itself for an input.
    """
    safe = list(inputs)
    launches = []
    for number in _native.suspects(out, inputs, in_place):
        x = inputs[number]
        if np.may_share_memory(x, out, _OVERLAP_EFFORT):
            safe[number] = np.empty_like(x)
            launches.append(bind_map(placeholder(0, x.dtype), safe[number], [x], Numerics()))
    launches.append(bind(safe))
    return _native.in_turn(tuple(launches)) if len(launches) > 1 else launches[0]


def bind_program(
    program: _native.Program, out: Array, inputs: list[Array], position: Position | None
) -> Launch:
    """The caller vouches that the arrays have the dtypes for which the program was compiled."""
    if _native.suspects(out, inputs, True):
        return reading_first(
            out, inputs, lambda xs: _native.bind_map(program, out, position, xs), in_place=True
        )
    return _native.bind_map(program, out, position, inputs)


@lru_cache(maxsize=4096)
def _plan(
    expr: Expr, numerics: Numerics, out: DType, *inputs: tuple[DType, bool]
) -> tuple[_native.Program, list[int]]:
    """The program, and the inputs that it takes. Each input is given as its dtype and whether it varies."""
    if expr.dtype != out:
        raise Error(f"the result is {expr.dtype}, but the array for it is {out}; cast with astype")
    if out.itemsize not in (1, 2, 4, 8) or out.hasobject:
        raise Error(f"the kernels cannot write {out}")
    placeholders = [node for node in expr.nodes() if node.op == "input"]
    renumbered = [expr] * len(inputs)
    for number, node in enumerate(placeholders):
        if node.value >= len(inputs) or inputs[node.value][0] != node.dtype:
            raise Error(f"{expr} takes {node.dtype} for {node}, and was not given it")
        renumbered[node.value] = placeholder(number, node.dtype)
    used = [node.value for node in placeholders]
    return compile_program(expr.substitute(renumbered), numerics, tuple(inputs[i][1] for i in used)), used


@lru_cache(maxsize=256)
def _working_dtype(x: DType, y: DType) -> DType:
    if is_float(x) != is_float(y) or BOOL in (x, y):
        raise Error(f"a scaled add takes two arrays of floats or two of integers, not {x} and {y}")
    return DOUBLE if lane(y) == DOUBLE else lane(x)


def _scale(scale: Scale, work: DType) -> Array:
    if isinstance(scale, float) and work.kind == "f":
        return np.array(scale)
    if isinstance(scale, np.ndarray):
        if scale.size != 1:
            raise Error(f"a scale has one element, not {scale.size}")
        if is_float(scale.dtype) and not is_float(work):
            raise Error(f"integers cannot be scaled by an array of {scale.dtype}")
        return scale
    number = scale.item() if isinstance(scale, np.generic) else scale
    if not isinstance(number, int | float):
        raise Error(f"a scale is a number or an array of one, not a {type(scale).__name__}")
    return np.array(number, DOUBLE) if is_float(work) else np.array(literal(number, work).value, work)


@lru_cache(maxsize=256)
def _scaled_add(numerics: Numerics, x_varies: bool, y_varies: bool, *dtypes: DType) -> _native.Program:
    x, y, a, b = (placeholder(number, dtype) for number, dtype in enumerate(dtypes))
    work = _working_dtype(x.dtype, y.dtype)
    a, b = cast(a, work), cast(b, work)
    if x.dtype == y.dtype == HALF:
        a, b = Expr("effective_scale", (a, b), FLOAT), Expr("effective_scale", (b, a), FLOAT)
    if {x.dtype, y.dtype} <= {FLOAT, HALF} and not (numerics.stochastic and x.dtype == HALF):
        total = Expr("scaled_add", (x, y, a, b), x.dtype)  # the same sum as one step
    else:
        total = apply("add", apply("multiply", a, cast(x, work)), apply("multiply", b, cast(y, work)))
    return compile_program(cast(total, x.dtype), numerics, (x_varies, y_varies, False, False))

"""Cycles of element-wise vertices, from the target's table."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import BOOL, HALF, Array, DType, device_bytes, is_float, is_fp8
from ipusim.kernels.activations import gradient_at
from ipusim.kernels.expr import PRIMITIVES, Expr
from ipusim.target import Target
from ipusim.target.vertices import SCALAR_LOOPS

_SIMPLE_POWERS = {2: "square", 0.5: "sqrt", -1: "reciprocal", -0.5: "rsqrt"}
_DIVISIONS = ("divide", "floor_divide", "remainder", "fmod", "power")
_SHARED_ROWS = {
    **{name: "compare" for name, each in PRIMITIVES.items() if each.predicate and name != "not_equal"},
    **dict.fromkeys(("floor", "ceil", "rint", "trunc"), "round"),
}


class Loop(NamedTuple):
    """A worker spends `cycles` on every `elements`."""

    cycles: float
    elements: int


def map_cycles(
    target: Target,
    expression: Expr,
    scalars: frozenset[int],
    elements: Array,
    regions: Array,
    in_place: bool = False,
) -> Array:
    """`scalars` are the inputs of one element. Each operation is a loop over the worker's share."""
    share = np.ceil(elements / target.workers)
    looping = sum(x.cycles * np.ceil(share / x.elements) for x in _loops(target, expression, scalars))
    kind = _kind_of_vertex(expression, scalars, in_place)
    if kind == "fp8":  # on a C600 the 2D vertex, which takes several regions, was measured at half the rate
        looping = looping * np.minimum(regions, 2)
    restarts = target.vertex["map_loop"]["restart"] * np.ceil((regions - 1) / target.workers)
    setup = target.vertex["map_setup"][kind]
    return np.asarray(target.supervisor_cycles + target.workers * (setup + restarts + looping))


def scaled_add_cycles(target: Target, x: DType, y: DType, two_scales: bool, elements: Array) -> Array:
    """A second scale takes each worker two more instructions, and a remainder one."""
    row = target.vertex["scaled_add"]
    column = "alike" if x == y else "float_into_half" if x == HALF else "half_into_float"
    vectors, remainder = np.divmod(elements, target.workers * target.vector_bytes // device_bytes(x))
    if is_float(x):
        looping = row[column] * np.maximum(vectors - 1, 0)
    else:
        looping = row["integer"] * np.ceil(elements / target.workers)
    each = row["setup"] + 2 * two_scales + (remainder > 0) + looping
    return np.asarray(target.scaled_add_cycles + target.workers * each)


@lru_cache(4096)
def _kind_of_vertex(expression: Expr, scalars: frozenset[int], in_place: bool) -> str:
    """A column of `map_setup`. Whatever is fused from several operations starts like a binary vertex."""
    operands = expression.args
    if not operands or any(x.args for x in operands):
        return "binary"
    if expression.op == "cast":
        return "fp8" if any(is_fp8(x.dtype) for x in (expression, *operands)) else "cast"
    if len(_operation(expression, scalars)[1]) == 1:
        return "unary"
    if any(_is_scalar(x, scalars) for x in operands):
        return "with_scalar"
    return "in_place" if in_place else "binary"


@lru_cache(4096)
def _loops(target: Target, expression: Expr, scalars: frozenset[int]) -> list[Loop]:
    """In one fused loop, a value between two operations is neither stored nor loaded again."""
    needed, loops = {expression}, []
    for node in reversed(expression.nodes()):
        if node.args and node in needed:
            name, operands = _operation(node, scalars)
            needed.update(operands)
            loops.append(_loop(target, name, node))
    if not loops:  # a fill or a copy, a vector a cycle
        return [Loop(1, target.vector_bytes // device_bytes(expression.dtype))]
    saved = target.vertex["map_loop"]["store_and_load"]
    return [loops[0], *(Loop(max(x.cycles - saved, min(x.cycles, 1)), x.elements) for x in loops[1:])]


def _operation(node: Expr, scalars: frozenset[int]) -> tuple[str, list[Expr]]:
    """The most that one vertex does of the expression that ends in `node`, and the operands of that."""
    if gradient := gradient_at(node):
        return gradient
    first, *others = node.args
    if node.op == "where" and [x.op for x in first.args] == ["uniform", "literal"]:
        return "dropout", [*first.args[0].args, *others]
    if node.op == "power" and others[0].op == "literal" and others[0].value in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[others[0].value], [first]
    if node.op in ("add", "subtract", "multiply", "divide") and any(
        _is_scalar(x, scalars) for x in node.args
    ):
        return f"{node.op}_scalar", [first, *others]
    return _SHARED_ROWS.get(node.op, node.op), [first, *others]


def _loop(target: Target, name: str, node: Expr) -> Loop:
    dtype = node.dtype if name == "uniform" else node.args[-1].dtype
    halves = target.vector_bytes // 2
    if name == "cast":
        return Loop(target.vertex["cast"][_kind_of_cast(dtype, node.dtype)], halves)
    if dtype == BOOL:
        return Loop(target.vertex["logic"]["bool"], halves)
    if not is_float(dtype):
        return Loop(target.vertex["integer"]["division" if node.op in _DIVISIONS else "simple"], 1)
    column, lanes = ("half", halves) if dtype == HALF else ("float", halves // 2)
    return Loop(target.vertex[name][column], 1 if name in SCALAR_LOOPS else lanes)


def _kind_of_cast(source: DType, to: DType) -> str:
    if is_float(source) and is_float(to):
        return "fp8" if is_fp8(source) or is_fp8(to) else "float"
    if source == np.uint8 and to == HALF:
        return "uint8_to_half"
    return "half_to_byte" if source == HALF and to.itemsize == 1 else "other"


def _is_scalar(x: Expr, scalars: frozenset[int]) -> bool:
    return x.op == "literal" or (x.op == "input" and x.value in scalars)

"""Cycles of element-wise vertices. The figures are those of PopLibs' cycle estimators, unless guessed."""

from typing import NamedTuple

import numpy as np

from ipusim.dtypes import HALF, Array, DType, device_bytes, is_float
from ipusim.kernels.expr import Expr
from ipusim.target import Target


class Loop(NamedTuple):
    """A worker spends `cycles` on every `elements`."""

    cycles: float
    elements: int


def _loops(
    names: str, on_float: tuple[float, int], on_half: tuple[float, int]
) -> dict[str, tuple[Loop, Loop]]:
    return dict.fromkeys(names.split(), (Loop(*on_float), Loop(*on_half)))


_LOOPS = {
    **_loops("add subtract multiply", (3, 2), (3, 4)),
    **_loops("divide", (10, 2), (21, 4)),
    **_loops("maximum minimum", (3, 2), (4, 4)),
    **_loops("equal less less_equal greater greater_equal isnan isinf", (14, 4), (9, 4)),
    **_loops("not_equal", (20, 4), (11, 4)),
    **_loops("power", (312, 1), (325, 1)),
    **_loops("negative square", (2, 2), (2, 4)),
    **_loops("absolute sign", (5, 1), (5, 1)),
    **_loops("relu", (1, 2), (1, 4)),
    **_loops("exp", (6, 2), (4, 4)),
    **_loops("log", (12, 2), (4, 4)),
    **_loops("tanh", (10, 2), (2, 4)),
    **_loops("sigmoid", (10, 2), (4, 4)),
    **_loops("gelu_tanh", (10, 2), (5, 4)),
    **_loops("gelu", (22, 1), (16, 1)),
    **_loops("erf", (41, 1), (13, 1)),
    **_loops("reciprocal", (6, 2), (15, 4)),
    **_loops("sqrt", (10, 2), (23, 4)),
    **_loops("rsqrt", (8, 2), (19, 4)),
    **_loops("floor ceil rint trunc", (6, 2), (6, 4)),
    **_loops("sin cos", (2304, 1), (25, 1)),
    **_loops("where", (5, 2), (5, 4)),  # guessed
    **_loops("uniform", (4, 2), (4, 2)),  # 944 G samples/s on a GC2, in Jia et al.
}
_WITH_SCALAR = {**_loops("add subtract multiply", (2, 2), (2, 4)), **_loops("divide", (6, 2), (8, 2))}
_SIMPLE_POWERS = {2: "square", 0.5: "sqrt", -1: "reciprocal", -0.5: "rsqrt"}
_LIBRARY_CALL = Loop(100, 1)  # guessed: a function with no instruction of its own
_INTEGER = Loop(4, 1)  # guessed: two loads, the operation and a store, with no vectors
_INTEGER_DIVISION = Loop(40, 1)  # guessed
_SUPERVISOR_CYCLES = 11
_SETUP_WORKER_CYCLES = 29
_CAST_SETUP_WORKER_CYCLES = 37
_FP8_SETUP_WORKER_CYCLES = 14  # reading the format and the scale; from casts measured on a C600
_STORE_AND_LOAD_CYCLES = 2
_REGION_WORKER_CYCLES = 4  # guessed: starting the loop over each further region


def map_cycles(
    target: Target, expression: Expr, scalars: frozenset[int], elements: Array, regions: Array
) -> Array:
    """`scalars` are the inputs of one element. Each node is a loop over the worker's share."""
    share = np.ceil(elements / target.workers)
    masks = [node.args[0] for node in expression.nodes() if _is_dropout(node)]
    free = {*masks, *(mask.args[0] for mask in masks)}
    loops = [_loop(target, node, scalars) for node in expression.nodes() if node.args and node not in free]
    if not loops:  # a fill or a copy, a vector a cycle
        loops = [Loop(1, target.vector_bytes // device_bytes(expression.dtype))]
    looping: Array | int = sum(loop.cycles * np.ceil(share / loop.elements) for loop in loops)
    # In one fused loop, a value between two operations is neither stored nor loaded again.
    looping -= sum(
        min(_STORE_AND_LOAD_CYCLES, x.cycles - 1) * np.ceil(share / x.elements) for x in loops[:-1]
    )
    setup = _SETUP_WORKER_CYCLES
    if expression.op == "cast" and len(loops) == 1:
        setup = _CAST_SETUP_WORKER_CYCLES
        if any(is_float(x.dtype) and x.dtype.itemsize == 1 for x in (expression, *expression.args)):
            # On a C600 the 2D vertex, which takes several regions, was measured at half the rate.
            setup, looping = setup + _FP8_SETUP_WORKER_CYCLES, looping * np.minimum(regions, 2)
    restarts = _REGION_WORKER_CYCLES * np.ceil((regions - 1) / target.workers)
    return np.asarray(_SUPERVISOR_CYCLES + target.workers * (setup + restarts + looping))


def scaled_add_cycles(target: Target, x: DType, y: DType, two_scales: bool, elements: Array) -> Array:
    if not is_float(x):
        return np.asarray(70 + 26 * np.ceil(elements / 3))
    per_round = target.workers * target.vector_bytes // device_bytes(x)
    vectors, remainder = np.divmod(elements, per_round)
    per_vector = 3 if x == y else 5 if x == HALF else 4
    loop = 25 + per_vector * np.maximum(vectors - 1, 0)
    return np.asarray(57 + 12 * two_scales + 6 * (remainder > 0) + target.workers * loop)


def _is_dropout(node: Expr) -> bool:
    """One instruction draws, compares and masks a whole vector."""
    return node.op == "where" and [x.op for x in node.args[0].args] == ["uniform", "literal"]


def _loop(target: Target, node: Expr, scalars: frozenset[int]) -> Loop:
    dtype = node.args[-1].dtype
    if node.op == "cast":
        loop = _cast_loop(dtype, node.dtype)
    elif not is_float(dtype) and node.op != "uniform":
        return (
            _INTEGER_DIVISION
            if node.op in ("divide", "floor_divide", "remainder", "fmod", "power")
            else _INTEGER
        )
    elif _is_dropout(node):
        loop = _LOOPS["add"][dtype == HALF]  # guessed
    elif node.op == "power" and node.args[1].op == "literal" and node.args[1].value in _SIMPLE_POWERS:
        loop = _LOOPS[_SIMPLE_POWERS[node.args[1].value]][dtype == HALF]
    elif node.op in _LOOPS:
        has_scalar = any(x.op == "literal" or (x.op == "input" and x.value in scalars) for x in node.args)
        loop = (_WITH_SCALAR if has_scalar and node.op in _WITH_SCALAR else _LOOPS)[node.op][dtype == HALF]
    else:
        return _LIBRARY_CALL
    # The figures are for a data path of 8 bytes. Scalar code gains nothing from a wider one.
    return loop if loop.elements == 1 else Loop(loop.cycles, max(1, loop.elements * target.vector_bytes // 8))


def _cast_loop(source: DType, to: DType) -> Loop:
    if is_float(source) and is_float(to):
        return Loop(1, 4) if {source.itemsize, to.itemsize} == {1, 2} else Loop(2, 4)
    if source == np.uint8 and to == HALF:
        return Loop(9, 4)
    return Loop(4, 1) if source == HALF and to.itemsize == 1 else Loop(2, 1)

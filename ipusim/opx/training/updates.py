"""The optimisers' ops. Any formula is one map; the ops that PopART lowers to a scaled add are lowered so."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from ipusim import ops, tile, tilelib
from ipusim.dtypes import FLOAT
from ipusim.ir import Node
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.state import Accumulation
from ipusim.opx.lowering import Lowering, opx
from ipusim.tile import Tensor


@opx(ops.Formula)
def formula(g: Lowering, node: Node, op: ops.Formula, *inputs: Tensor) -> Tensor:
    guard, operands = (inputs[-1], inputs[:-1]) if op.guarded else (None, inputs)
    with only_if(g, guard):
        whole = op.unguarded([x.dtype for x in operands])
        expression, hoisted = _hoist_scalars(whole, tuple(x.rank > 0 for x in operands))
        scalars = [x if not x.rank else tile.full((), 0, x.dtype) for x in operands]  # the others go unread
        operands += tuple(tilelib.map(g, x, *scalars, name=f"{node.name}/scalar") for x in hoisted)
        if node.overwrites is None:
            return tilelib.map(g, expression, *operands, name=node.name)
        tilelib.map_in_place(g, expression, *operands, name=node.name)
    return operands[0]


@opx(ops.Accumulate)
def accumulate(g: Lowering, node: Node, op: ops.Accumulate, *inputs: Tensor) -> Tensor:
    if op.kind is not Accumulation.ADD:
        return formula(g, node, op, *inputs)
    (total, x), scalars, guard = op.split(inputs)
    with only_if(g, guard):
        tilelib.scaled_add_to(g, total, x, scalars["scale"], name=node.name)
    return total


@opx(ops.SGD0VarUpdate)
def sgd0_var_update(g: Lowering, node: Node, op: ops.SGD0VarUpdate, *inputs: Tensor) -> Tensor:
    (w, gradient), scalars, guard = op.split(inputs)
    with only_if(g, guard):
        if isinstance(decay := scalars["wdsf0"], Tensor):
            tilelib.map_in_place(g, _decayed, w, decay, name=f"{node.name}/nonConstWeightDecay")
        elif decay != 1:
            exact = float(np.array(decay, w.dtype)) == decay
            factor = tile.full((), decay, w.dtype if exact else FLOAT)
            tilelib.map_in_place(g, _decayed, w, factor, name=f"{node.name}/constWeightDecay")
        _subtract(g, node, w, gradient, scalars["slr0"])
    return w


@opx(ops.SGD1VarUpdate)
def sgd1_var_update(g: Lowering, node: Node, op: ops.SGD1VarUpdate, *inputs: Tensor) -> Tensor:
    (w, velocity), scalars, guard = op.split(inputs)
    with only_if(g, guard):
        _subtract(g, node, w, velocity, scalars["slr"])
    return w


@contextmanager
def only_if(g: Lowering, guard: Tensor | None) -> Iterator[None]:
    """What is appended inside runs only where the guard is true, or always if there is none."""
    if guard is None:
        yield
    else:
        with g.sequence() as steps:
            yield
        g.append(tile.If(guard, steps))


def _decayed(w: Any, factor: Any) -> Any:
    """Half has no number between 1 - 2**-11 and 1, so a float factor is not rounded to it first."""
    wide = max(w.dtype, factor.dtype, key=lambda dtype: dtype.itemsize)
    return (w.astype(wide) * factor.astype(wide)).astype(w.dtype)


def _subtract(g: Lowering, node: Node, w: Tensor, step: Tensor, rate: Tensor | float) -> None:
    if isinstance(rate, Tensor):
        negated = tilelib.map(g, np.negative, rate, name=f"{node.name}/neg")
        tilelib.scaled_add_to(g, w, step, negated, name=f"{node.name}/nonConstScaledSubtract")
    else:
        tilelib.scaled_add_to(g, w, step, -rate, name=f"{node.name}/scaledSubtract")


@lru_cache(256)
def _hoist_scalars(body: Expr, is_array: tuple[bool, ...]) -> tuple[Expr, tuple[Expr, ...]]:
    """Make further inputs of what depends on scalars alone, such as a bias correction, to compute it once."""
    varies: dict[Expr, bool] = {}
    rewritten: dict[Expr, Expr] = {}
    hoisted: list[Expr] = []
    for node in body.nodes():
        varies[node] = is_array[node.value] if node.op == "input" else any(varies[x] for x in node.args)
        for x in node.args:
            if varies[node] and not varies[x] and x.args and rewritten[x] is x:
                rewritten[x] = expr.placeholder(len(is_array) + len(hoisted), x.dtype)
                hoisted.append(x)
        args = tuple(rewritten[x] for x in node.args) if varies[node] else node.args
        rewritten[node] = Expr(node.op, args, node.dtype, node.value)
    return rewritten[body], tuple(hoisted)

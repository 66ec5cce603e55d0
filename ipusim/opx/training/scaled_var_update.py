"""The Opx of ScaledVarUpdate: one call on the weight, chosen by which of its scalars are tensors.

lr is in u   lr       wd        the call on w                          its name
no           const    0         scaledAddTo(w, u, -lr)                 _c_0
no           const    const     aXPlusbY(w, 1 - lr*wd, u, -lr)         _c_c
no           tensor   0         scaledAddTo(w, u, n), n = -lr          _t_0
no           any other pair     aXPlusbY(w, 1 + n*wd, u, n)            _t_t
yes                   0         mapInPlace w - u                       __0
yes                   const     aXPlusbY(w, 1 - wd, u, -1)             __c
yes                   tensor    mapInPlace w * (1 - wd) - u            __t
"""

from typing import Any

import numpy as np

from ipusim import ops, tilelib
from ipusim.dtypes import FLOAT, DType
from ipusim.ir import Node
from ipusim.opx.lowering import Lowering, opx
from ipusim.opx.training.updates import only_if
from ipusim.tile import Tensor


@opx(ops.ScaledVarUpdate)
def scaled_var_update(g: Lowering, node: Node, op: ops.ScaledVarUpdate, *inputs: Tensor) -> Tensor:
    (w, u), scalars, guard = op.split(inputs)
    with only_if(g, guard):
        if u.dtype != w.dtype:
            u = tilelib.cast(g, u, w.dtype, name=f"{node.name}/_castupdater")
        if op.lr_in_updater:
            _subtract(g, node.name, w, u, scalars["wd"], FLOAT if op.float_factors else w.dtype)
        else:
            _scale_and_subtract(g, node.name, w, u, scalars["lr"], scalars["wd"])
    return w


def _scale_and_subtract(
    g: Lowering, name: str, w: Tensor, u: Tensor, lr: Tensor | float, wd: Tensor | float
) -> None:
    if not isinstance(lr, Tensor) and not isinstance(wd, Tensor):
        rate = np.float32(lr)
        decay = float(1 - rate * np.float32(wd))
        tilelib.scaled_add_to(g, w, u, -float(rate), decay, name=f"{name}/{'_c_c' if wd else '_c_0'}")
        return
    negated = tilelib.map(g, np.negative, _as_tensor(g, lr, wd, "lr"))
    if wd == 0:
        tilelib.scaled_add_to(g, w, u, negated, name=f"{name}/_t_0")
    else:
        factor = tilelib.map(g, lambda n, wd: 1 + n * wd, negated, _as_tensor(g, wd, lr, "wd"))
        tilelib.scaled_add_to(g, w, u, negated, factor, name=f"{name}/_t_t")


def _subtract(g: Lowering, name: str, w: Tensor, u: Tensor, wd: Tensor | float, working: DType) -> None:
    def stepped(w: Any, u: Any, wd: Any) -> Any:
        return (w.astype(working) * (1 - wd.astype(working)) - u.astype(working)).astype(w.dtype)

    if isinstance(wd, Tensor):
        tilelib.map_in_place(g, stepped, w, u, wd, name=f"{name}/__t")
    elif wd:
        tilelib.scaled_add_to(g, w, u, -1.0, float(1 - np.float32(wd)), name=f"{name}/__c")
    else:
        tilelib.map_in_place(g, np.subtract, w, u, name=f"{name}/__0")


def _as_tensor(g: Lowering, scalar: Tensor | float, partner: Tensor | float, name: str) -> Tensor:
    """A constant takes its partner's dtype, shape and tile, so that combining the two needs no exchange."""
    if isinstance(scalar, Tensor):
        return scalar
    assert isinstance(partner, Tensor)
    constant = g.constant(np.full(partner.shape, scalar), partner.dtype, name)
    g.set_tile_mapping(constant, g.layout(partner))
    return constant

"""SGD with momentum."""

from typing import Any, TypeVar

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT
from ipusim.errors import Error
from ipusim.ir import Data, Graph, Tag, Value
from ipusim.ops.combos import MomentumCombo, OptimizerReduction
from ipusim.ops.elementwise import mapped
from ipusim.ops.state import Accumulation, is_const
from ipusim.passes.training import names
from ipusim.passes.training.decomposition import ComboT, Decomposition, Saved, decompositions

MomentumT = TypeVar("MomentumT", bound=MomentumCombo)


def sgd1_decompose(graph: Graph, saved: Saved) -> None:
    """Gradients go straight into the velocity, which each update leaves ready for the next."""
    for parts in decompositions(graph, ops.SGD1Combo, saved, "SGD1Decompose"):
        combo, weight, scalars = parts.combo, parts.weight, parts.scalars
        velocity = parts.state(names.VELOCITY, combo.accl_type, _decayed(weight, scalars["swd"]))
        into_update = parts.name(names.VELOCITY_INTO_UPDATE)
        if combo.nesterov:  # its step needs the gradient apart from the velocity
            gradient = parts.collect()
            velocity = _add_gradient(parts, velocity, gradient, into_update)
        else:
            gradient = parts.gradient
            if combo.reduction is OptimizerReduction.ACCUMULATOR:
                raise Error(f"{parts.node}: AccumReduce needs an accumulator; use AcclReduce")
            if combo.reduction is OptimizerReduction.GRADIENT:
                gradient = parts.all_reduce(gradient, "")
            reduce = combo.reduction is OptimizerReduction.VELOCITY
            to = parts.name(names.VELOCITY_INTO_REDUCE) if reduce else into_update
            velocity = parts.accumulate(velocity, gradient, to, scale=scalars["dpsf"])
            if reduce:
                velocity = parts.all_reduce(velocity, into_update, in_place=True)
        updated = _step(parts, ops.SGD1VarUpdate, velocity, gradient)
        out = parts.name(names.VELOCITY_OUT)
        parts.emit(
            ops.SGD1AcclUpdate,
            "_accl_update",
            velocity,
            updated,
            to=out,
            smm=scalars["smm"],
            swd=scalars["swd"],
        )


def sgd2_decompose(graph: Graph, saved: Saved) -> None:
    for parts in decompositions(graph, ops.SGD2Combo, saved, "SGD2Decompose"):
        combo, weight, scalars = parts.combo, parts.weight, parts.scalars
        gradient = parts.collect()
        velocity = parts.state(names.ACCL1, combo.accl_type)
        if combo.pytorch:
            direction = with_momentum(
                parts, velocity, gradient, scalars["smm"], nesterov=combo.nesterov,
                gs=scalars["dpsf"], wd=scalars["swd"], dampening=scalars["dampening"],
            )  # fmt: skip
            parts.emit(
                ops.SGD2VarUpdate, "_var_update", weight, direction, to=parts.node.output, slr=scalars["slr"]
            )
        else:
            decay = {name: scalars[name] for name in ("smm", "swd")}
            velocity = parts.emit(ops.SGD2PartialAcclUpdate, "_accl_update", velocity, weight, **decay)
            _step(parts, ops.SGD2VarUpdate, _add_gradient(parts, velocity, gradient), gradient)


def with_momentum(
    parts: Decomposition[ComboT],
    velocity: Value,
    gradient: Value,
    mm: Value | float,
    gs: Value | float = 1.0,
    wd: Value | float = 0.0,
    dampening: Value | float = 0.0,
    nesterov: bool = False,
) -> Value:
    """Move the velocity as PyTorch does, and return the direction of the step."""
    operands = gradient, parts.weight
    scalars: dict[str, Any] = {"mm": mm, "gs": gs, "wd": wd}
    resumed = velocity.name in parts.saved
    steps = [] if is_const(dampening, 0) else [parts.state(names.STEP, FLOAT, float(resumed), scalar=True)]
    velocity = parts.emit(
        ops.MomentumUpdate, "_accl", velocity, *operands, *steps, dampening=dampening, **scalars
    )
    if steps:
        moved = mapped(parts.b, np.sign, mm) if isinstance(mm, Value) else parts.b.constant(1, FLOAT)
        parts.emit(ops.Accumulate, "_step", *steps, moved, kind=Accumulation.ADD)
    if nesterov or isinstance(mm, Value):
        return parts.emit(
            ops.MomentumDirection, "_direction", velocity, *operands, nesterov=nesterov, **scalars
        )
    return velocity


def _add_gradient(
    parts: Decomposition[MomentumT], velocity: Value, gradient: Value, to: str | Tag = ""
) -> Value:
    scale = parts.scalars["dpsf"]
    return parts.emit(ops.Accumulate, "_accl", velocity, gradient, to=to, kind=Accumulation.ADD, scale=scale)


def _step(
    parts: Decomposition[MomentumT], kind: type[ops.SGD1VarUpdate], direction: Value, gradient: Value
) -> Value:
    if parts.combo.nesterov:
        scalars = {name: parts.scalars[name] for name in ("smm", "swd", "dpsf")}
        direction = parts.emit(ops.SGDNesterov, "_nesterov", direction, parts.weight, gradient, **scalars)
    return parts.emit(
        kind, "_var_update", parts.weight, direction, to=parts.node.output, slr=parts.scalars["slr"]
    )


def _decayed(weight: Value, swd: Value | float) -> Data | float:
    """The velocity starts with the first update's weight decay in it."""
    assert weight.data
    if isinstance(swd, Value):
        assert swd.data
        return Data(lambda w, factor: w * factor, weight.data, swd.data)
    return Data(lambda w: w.astype("float64") * swd, weight.data) if swd else 0.0

"""Adam and the adaptive optimisers: moving statistics of the gradient, a direction, and a step.

The gradient's scale is a factor of each op that reads it, which saves a pass over every weight.
"""

from typing import TypeVar

from ipusim import ops
from ipusim.dtypes import FLOAT, HALF
from ipusim.ir import Graph, Value
from ipusim.ops.elementwise import mapped
from ipusim.ops.optimizer import AdamMode, AdaptiveMode
from ipusim.ops.state import Accumulation, is_const
from ipusim.passes.training import names
from ipusim.passes.training.decomposition import Decomposition, Saved, decompositions
from ipusim.passes.training.momentum_decompose import with_momentum

ComboT = TypeVar("ComboT", ops.AdamCombo, ops.AdaptiveCombo)


def adam_decompose(graph: Graph, saved: Saved) -> None:
    for parts in decompositions(graph, ops.AdamCombo, saved, "AdamDecompose"):
        combo, weight, scalars = parts.combo, parts.weight, parts.scalars
        x, gs, wd = _regularized(parts, scalars["ls"])
        adamax = combo.mode is AdamMode.ADAMAX
        ratio, squared_ratio = _loss_scale_ratios(parts)
        m = parts.emit(
            ops.Accumulate, "_accl1", parts.state(names.ACCL1, combo.accl1_type), x,
            kind=Accumulation.MOVING_AVERAGE, factor=scalars["b1"], scale=gs, rescale=ratio,
        )  # fmt: skip
        v = parts.emit(
            ops.Accumulate, "_accl2", parts.state(names.ACCL2, combo.accl2_type), x,
            kind=Accumulation.INFINITY if adamax else Accumulation.MOVING_AVERAGE_SQUARE,
            factor=scalars["b2"], scale=gs, rescale=ratio if adamax else squared_ratio,
        )  # fmt: skip
        inputs = [m, v]
        if combo.mode.corrects_bias:
            step, one = parts.state(names.STEP, FLOAT, scalar=True), parts.b.constant(1, FLOAT)
            inputs.append(parts.emit(ops.Accumulate, "_step", step, one, kind=Accumulation.ADD))
        if not is_const(wd, 0):
            inputs.append(weight)
        direction = parts.emit(
            ops.AdamUpdater, "_updater", *inputs, to=parts.name(names.ADAM_UPDATER),
            mode=combo.mode, wd=wd, **{name: scalars[name] for name in ("b1", "b2", "eps", "ls")},
        )  # fmt: skip
        mwn = scalars["mwn"] if combo.mode.is_lamb else 0.0
        b = parts.b.named(f"{parts.node.name}_lamb_square")
        measured = () if is_const(mwn, 0) else ((weight, names.LAMB_R1), (direction, names.LAMB_R2))
        norms = [b(ops.SquaredNorm(), x, output=parts.name(prefix)) for x, prefix in measured]
        parts.emit(
            ops.AdamVarUpdate, "_var_update", weight, direction, *norms,
            to=parts.node.output, lr=scalars["lr"], mwn=mwn,
        )  # fmt: skip


def adaptive_decompose(graph: Graph, saved: Saved) -> None:
    for parts in decompositions(graph, ops.AdaptiveCombo, saved, "AdaptiveDecompose"):
        combo, scalars = parts.combo, parts.scalars
        mode, alpha = combo.mode, scalars["alpha"]
        x, gs, wd = _regularized(parts, 1.0)
        squares = parts.state(names.ACCL1, combo.accl1_type, combo.initial)
        if mode is AdaptiveMode.ADAGRAD:
            squares = parts.emit(ops.Accumulate, "_accl1", squares, x, kind=Accumulation.ADD_SQUARE, scale=gs)
        else:
            kind = Accumulation.MOVING_AVERAGE_SQUARE
            squares = parts.emit(ops.Accumulate, "_accl1", squares, x, kind=kind, factor=alpha, scale=gs)
        second = []
        if mode in (AdaptiveMode.CENTERED_RMSPROP, AdaptiveMode.ADADELTA):
            second = [parts.state(names.ACCL2, combo.accl2_type)]
        if mode is AdaptiveMode.CENTERED_RMSPROP:
            kind = Accumulation.MOVING_AVERAGE
            second = [parts.emit(ops.Accumulate, "_accl2", *second, x, kind=kind, factor=alpha, scale=gs)]
        direction = parts.emit(
            ops.AdaptiveUpdater, "_updater", squares, x, *second, to=parts.name(names.ADAPTIVE_UPDATER),
            mode=mode, eps=scalars["eps"], gs=gs, tf_variant=combo.tf_variant,
        )  # fmt: skip
        if mode is AdaptiveMode.ADADELTA:
            kind = Accumulation.MOVING_AVERAGE_SQUARE
            parts.emit(ops.Accumulate, "_accl2", *second, direction, kind=kind, factor=alpha)
        has_momentum = not is_const(scalars["mm"], 0)
        lr_in_updater = combo.tf_variant and has_momentum
        early_lr, late_lr = (scalars["lr"], 1.0) if lr_in_updater else (1.0, scalars["lr"])
        if has_momentum:
            velocity = parts.state(names.ACCL3, combo.accl3_type)
            if combo.pytorch and not combo.tf_variant:
                direction = with_momentum(parts, velocity, direction, scalars["mm"])
            else:
                direction = parts.emit(
                    ops.Accumulate, "_accl3", velocity, direction,
                    kind=Accumulation.DECAY_ADD, factor=scalars["mm"], scale=early_lr,
                )  # fmt: skip
        parts.emit(
            ops.ScaledVarUpdate, "_var_update", parts.weight, direction,
            to=parts.node.output, lr=late_lr, wd=wd, lr_in_updater=lr_in_updater, float_factors=combo.pytorch,
        )  # fmt: skip


def _regularized(
    parts: Decomposition[ComboT], ls: Value | float
) -> tuple[Value, Value | float, Value | float]:
    """The whole gradient, with the scale and the weight decay that are still to be applied."""
    combo, gs, wd = parts.combo, parts.scalars["gs"], parts.scalars["wd"]
    gradient = parts.collect()
    if combo.decoupled or is_const(wd, 0):
        return gradient, gs, wd
    if gradient.dtype == HALF and combo.accl1_type == combo.accl2_type == FLOAT and is_const(ls, 1):
        gradient = parts.b.named(f"{parts.node.name}_cast")(ops.Cast(FLOAT), gradient)
    return parts.emit(ops.L2Regularize, "_l2", gradient, parts.weight, gs=gs, wd=wd, ls=ls), 1.0, 0.0


def _loss_scale_ratios(parts: Decomposition[ops.AdamCombo]) -> tuple[Value | float, Value | float]:
    """Scaled moments follow a changed loss scale: the first by its ratio, the second by the square."""
    scale = parts.scalars["ls"]
    if not isinstance(scale, Value):
        return 1.0, 1.0
    previous = parts.state(names.PREVIOUS_LOSS_SCALE, FLOAT, 1.0, scalar=True)
    b = parts.b.named(f"{parts.node.name}_rescale")
    ratio = b(ops.Div(), scale, previous)
    parts.emit(ops.CopyVarUpdate, "_rescale", previous, scale)
    return ratio, mapped(b, lambda r: r * r, ratio)

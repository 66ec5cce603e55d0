"""`reservedGradientPrefix()` and its like: how the names of the tensors that training adds begin."""

from collections.abc import Callable
from functools import partial

from ipusim.passes.training import names

_PREFIXES = {
    "Accl": names.VELOCITY,
    "Accl1": names.ACCL1,
    "Accl2": names.ACCL2,
    "Accl3": names.ACCL3,
    "AcclFinalOut": names.VELOCITY_OUT,
    "AcclToReduce": names.VELOCITY_INTO_REDUCE,
    "AcclToUpdate": names.VELOCITY_INTO_UPDATE,
    "Accum": names.ACCUMULATOR,
    "AdamUpdater": names.ADAM_UPDATER,
    "AdaptiveUpdater": names.ADAPTIVE_UPDATER,
    "Counter": names.COUNTER,
    "FinalReducedGrad": names.FINAL_GRADIENT,
    "Gradient": names.GRADIENT,
    "LambR1Sq": names.LAMB_R1,
    "LambR2Sq": names.LAMB_R2,
    "LossScaling": names.LOSS_SCALE,
    "Restored": "Restored___",
    "Stashed": "Stashed___",
    "Step": names.STEP,
    "UpdatedVar": names.UPDATED,
    **{
        f"{scope.capitalize()}{scalar[0].upper()}{scalar[1:]}": f"{scalar}___{scope}___"
        for scalar in names.SCALARS
        for scope in ("default", "specific")
    },
}
FUNCTIONS: dict[str, Callable[[], str]] = {
    f"reserved{name}Prefix": partial(str, prefix) for name, prefix in _PREFIXES.items()
}

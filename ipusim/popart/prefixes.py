"""`reservedGradientPrefix()` and its like: how the names of the tensors that training adds begin."""

from collections.abc import Callable
from functools import partial

from ipusim.ir import PREFIXES, Kind

_SCALARS = (
    *("scaledLearningRate0", "scaledLearningRate1", "scaledLearningRate2", "weightDecayScaleFactor0"),
    *("scaledWeightDecay1", "dampeningScaleFactor1", "dampeningScaleFactor2"),
    *("scaledMomentum1", "scaledMomentum2", "sgdDampening"),
    *("learningRate", "weightDecay", "lossScaling", "maxWeightNorm"),
    *("adamBeta1", "adamBeta2", "adamEps", "adamGradientScaling"),
    *("adaptiveAlpha", "adaptiveMomentum", "adaptiveEps", "adaptiveGradientScaling"),
)
_OWN_NAMES = (
    "Accl",
    "Accl1",
    "Accl2",
    "Accl3",
    "AdamUpdater",
    "AdaptiveUpdater",
    "LambR1Sq",
    "LambR2Sq",
    "Step",
)
_PREFIXES = {
    "AcclFinalOut": "AcclOutOfAcclUpdate___",
    "AcclToReduce": "AcclIntoReduce___",
    "AcclToUpdate": "AcclIntoUpdate___",
    "Accum": PREFIXES[Kind.ACCUMULATOR],
    "Counter": PREFIXES[Kind.COUNTER],
    "FinalReducedGrad": PREFIXES[Kind.WHOLE_GRADIENT],
    "Gradient": PREFIXES[Kind.GRADIENT],
    "LossScaling": PREFIXES[Kind.LOSS_SCALE],
    "Restored": PREFIXES[Kind.RESTORED],
    "Stashed": PREFIXES[Kind.STASHED],
    "UpdatedVar": PREFIXES[Kind.UPDATED],
    **{name: f"{name}___" for name in _OWN_NAMES},
    **{
        f"{scope.capitalize()}{scalar[0].upper()}{scalar[1:]}": f"{scalar}___{scope}___"
        for scalar in _SCALARS
        for scope in ("default", "specific")
    },
}
FUNCTIONS: dict[str, Callable[[], str]] = {
    f"reserved{name}Prefix": partial(str, prefix) for name, prefix in _PREFIXES.items()
}

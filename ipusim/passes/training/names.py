"""The names of the tensors that training adds. They are PopART's, and users anchor them."""

from ipusim.dtypes import FLOAT, DType
from ipusim.ir import Settings

GRADIENT = "Gradient___"
UPDATED = "UpdatedVar___"
ACCUMULATOR = "Accum___"
FINAL_GRADIENT = "FinalReducedGradient___"
VELOCITY = "Accl___"
VELOCITY_INTO_REDUCE = "AcclIntoReduce___"
VELOCITY_INTO_UPDATE = "AcclIntoUpdate___"
VELOCITY_OUT = "AcclOutOfAcclUpdate___"
ACCL1, ACCL2, ACCL3 = "Accl1___", "Accl2___", "Accl3___"
STEP = "Step___"
RANDOM_COUNT = STEP + "randomSeed"
RUN_COUNT = STEP + "stochasticRounding"
ROUNDING_SEED = STEP + "stochasticRoundingSeed"
PREVIOUS_LOSS_SCALE = "PreviousLossScale___"
ADAM_UPDATER = "AdamUpdater___"
ADAPTIVE_UPDATER = "AdaptiveUpdater___"
LAMB_R1, LAMB_R2 = "LambR1Sq___", "LambR2Sq___"
COUNTER = "Counter___"
STASHED, RESTORED = "Stashed___", "Restored___"
LOSS_SCALE = "lossScaling_"
UNROUNDED = "Unrounded___"  # in a checkpoint, a weight that was trained in a wider dtype than the file's
OPTIMIZER = "Optimizer___"  # and a rule's family: marks a checkpoint, and holds its format's version
UNSCALED = "_unscaled"  # ends a scalar as the host writes it, when the device applies the loss scale

SAVED_STATE = (VELOCITY, ACCL1, ACCL2, ACCL3, STEP, PREVIOUS_LOSS_SCALE)
"""What a checkpoint holds beside the weights. Accumulators and counters are empty between runs."""

SCALARS = (
    *("scaledLearningRate0", "scaledLearningRate1", "scaledLearningRate2", "weightDecayScaleFactor0"),
    *("scaledWeightDecay1", "dampeningScaleFactor1", "dampeningScaleFactor2"),
    *("scaledMomentum1", "scaledMomentum2", "sgdDampening"),
    *("learningRate", "weightDecay", "lossScaling", "maxWeightNorm"),
    *("adamBeta1", "adamBeta2", "adamEps", "adamGradientScaling"),
    *("adaptiveAlpha", "adaptiveMomentum", "adaptiveEps", "adaptiveGradientScaling"),
)
_OPTIMIZER_PREFIXES = (
    LOSS_SCALE,
    *(f"{scalar}___{scope}___" for scalar in SCALARS for scope in ("default", "specific")),
)
RESERVED = (
    *(GRADIENT, UPDATED, ACCUMULATOR, FINAL_GRADIENT, VELOCITY_INTO_REDUCE, VELOCITY_INTO_UPDATE),
    *(VELOCITY_OUT, ADAM_UPDATER, ADAPTIVE_UPDATER, LAMB_R1, LAMB_R2, COUNTER, STASHED, RESTORED),
    *SAVED_STATE,
    *_OPTIMIZER_PREFIXES,
)


def is_optimizer_tensor(name: str) -> bool:
    """A non-const scalar or the loss scale, or a tensor named after one."""
    return name.startswith(_OPTIMIZER_PREFIXES)


def is_state(name: str) -> bool:
    """Whether an initialiser of this name belongs to the optimiser rather than to the model."""
    return name.startswith((*SAVED_STATE, ACCUMULATOR, LOSS_SCALE, UNROUNDED, OPTIMIZER))


def dtype_name(dtype: DType) -> str:
    return {FLOAT.name: "FLOAT", "float64": "DOUBLE"}.get(dtype.name, dtype.name.upper())


def loss_scale(dtype: DType) -> str:
    return LOSS_SCALE + dtype_name(dtype)


def place_suffix(settings: Settings) -> str:
    ipu = "" if settings.ipu is None else f"_VGraph{settings.ipu}"
    return ipu + ("" if settings.stage is None else f"_PStage{settings.stage}")

"""PopART's Python API on ipusim's compiler and engine.

docs/guides/popart.md has the main differences. These are the smaller ones:

- The builder reports a wrong shape when the shape is asked for, or else the session does.
- `getSupportedOperations()` lists the operators that a model may hold. Initialisers are not saved externally.
- `_serializeIr` gives our IR with PopART's names. A view is in place unless the pattern InPlace is off.
  Gradients, losses and recurrent layers are made of simpler ops.
- Under `python -m ipusim.popart`, `modelToHost` also packs halves in pairs in `int32_data`, for scripts that
  read them there. `onnx.checker` refuses such a file.
- `PyStepIOCallback` fetches all inputs before the step, and delivers all outputs after it.
- The anchor type EveryN works in a pipeline too.
- The convolutions of `multiconv` run one after another, so its hints for a joint plan have no effect.
- `nesterov` has one value for all weights. SGD's velocity doubles as its accumulator, in the weight's dtype.
  For a half weight without momentum, a decay of lr * wd <= 2**-12 rounds away, with a warning.
- `printtensor` and `getLogger` print nothing. Leaving out a mandatory pattern is no error.
- No package `popart` is installed, so a Python process that a script starts cannot import it.
"""

import logging

from ipusim.errors import Error
from ipusim.popart import prefixes
from ipusim.popart.builder import DEFAULT_OPSETS, Builder
from ipusim.popart.dataflow import AnchorReturnType, DataFlow, PyStepIO, PyStepIOCallback, PyWeightsIO
from ipusim.popart.devices import DeviceInfo, DeviceManager
from ipusim.popart.enums import (
    AccumulateOuterFragmentSchedule,
    AdamMode,
    AdaptiveMode,
    AnchorReturnTypeId,
    CommGroupType,
    DataType,
    DeviceConnectionType,
    DeviceSelectionCriterion,
    DeviceType,
    ExchangeStrategy,
    GradientTensorTrackingMethod,
    InitType,
    Instrumentation,
    IrSerializationFormat,
    MeanReductionStrategy,
    MergeVarUpdateType,
    PatternsLevel,
    RecomputationType,
    RecomputeType,
    ReductionType,
    ReplicatedStreamMode,
    ReplicatedTensorSharding,
    ScatterReduction,
    SGDAccumulatorAndMomentum,
    SubgraphCopyingStrategy,
    SyncPattern,
    SyntheticDataMode,
    TensorStorage,
    TileSet,
    VirtualGraphMode,
    WeightDecayMode,
)
from ipusim.popart.operators import OperatorIdentifier, getSupportedOperations
from ipusim.popart.optimizers import (
    SGD,
    Adam,
    Adaptive,
    ClipNormSettings,
    ConstSGD,
    Optimizer,
    OptimizerValue,
)
from ipusim.popart.options import (
    AccumulateOuterFragmentSettings,
    AutomaticLossScalingSettings,
    CommGroup,
    ReplicatedCollectivesSettings,
    SessionOptions,
    TensorLocation,
    TensorLocationSettings,
)
from ipusim.popart.patterns import Patterns
from ipusim.popart.reports import OutOfMemoryException
from ipusim.popart.session import InferenceSession, TrainingSession
from ipusim.popart.tensors import InputSettings, InputShapeInfo, TensorInfo

__all__ = [
    "SGD",
    "AccumulateOuterFragmentSchedule",
    "AccumulateOuterFragmentSettings",
    "Adam",
    "AdamMode",
    "Adaptive",
    "AdaptiveMode",
    "AnchorReturnType",
    "AnchorReturnTypeId",
    "AutomaticLossScalingSettings",
    "Builder",
    "ClipNormSettings",
    "CommGroup",
    "CommGroupType",
    "ConstSGD",
    "DataFlow",
    "DataType",
    "DeviceConnectionType",
    "DeviceInfo",
    "DeviceManager",
    "DeviceSelectionCriterion",
    "DeviceType",
    "ExchangeStrategy",
    "GradientTensorTrackingMethod",
    "InferenceSession",
    "InitType",
    "InputSettings",
    "InputShapeInfo",
    "Instrumentation",
    "IrSerializationFormat",
    "MeanReductionStrategy",
    "MergeVarUpdateType",
    "OperatorIdentifier",
    "Optimizer",
    "OptimizerValue",
    "OutOfMemoryException",
    "Patterns",
    "PatternsLevel",
    "PyStepIO",
    "PyStepIOCallback",
    "PyWeightsIO",
    "RecomputationType",
    "RecomputeType",
    "ReductionType",
    "ReplicatedCollectivesSettings",
    "ReplicatedStreamMode",
    "ReplicatedTensorSharding",
    "SGDAccumulatorAndMomentum",
    "ScatterReduction",
    "SessionOptions",
    "SubgraphCopyingStrategy",
    "SyncPattern",
    "SyntheticDataMode",
    "TensorInfo",
    "TensorLocation",
    "TensorLocationSettings",
    "TensorStorage",
    "TileSet",
    "TrainingSession",
    "VirtualGraphMode",
    "WeightDecayMode",
    "defaultAiOnnxOpset",
    "getLogger",
    "getSupportedOperations",
    "popart_exception",
    "poplar_exception",
]

popart_exception = poplar_exception = Error
defaultAiOnnxOpset = DEFAULT_OPSETS["ai.onnx"]

globals().update(prefixes.FUNCTIONS)
__all__ += prefixes.FUNCTIONS


class _Logger(logging.LoggerAdapter[logging.Logger]):
    """Python's logging, with PopART's names for the levels."""

    def setLevel(self, level: int | str) -> None:
        super().setLevel(
            {"TRACE": 5, "ERR": logging.ERROR, "OFF": logging.CRITICAL + 1}.get(str(level), level)
        )


def getLogger(name: str = "all") -> _Logger:
    return _Logger(logging.getLogger("popart" if name == "all" else f"popart.{name}"))

"""PopTorch's API on ipusim's compiler and engine. docs/poptorch.md lists the differences."""

import ipusim.torch_io  # noqa: F401  (first, since it says what to install if torch is missing)
from ipusim.poptorch import enums, optim, options
from ipusim.poptorch.data import AsynchronousDataAccessor, DataLoader
from ipusim.poptorch.enums import (
    AutoStage,
    CommGroupType,
    ConnectionType,
    DataLoaderMode,
    MatMulSerializationMode,
    MeanReductionStrategy,
    MultiConvPlanType,
    OutputMode,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
)
from ipusim.poptorch.errors import Error, RecoverableError, UnrecoverableError
from ipusim.poptorch.options import Options, TensorLocationSettings

__all__ = [
    "AsynchronousDataAccessor",
    "AutoStage",
    "CommGroupType",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConvPlanType",
    "Options",
    "OutputMode",
    "OverlapMode",
    "RecoverableError",
    "ReductionType",
    "SharingStrategy",
    "SyncPattern",
    "TensorLocationSettings",
    "UnrecoverableError",
    "enums",
    "optim",
    "options",
]

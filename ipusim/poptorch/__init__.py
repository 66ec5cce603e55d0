"""PopTorch's API on ipusim's compiler and engine.

As in PopTorch, the first call compiles, and later ones must have the same shapes, dtypes and constants. The
loss is the last of torch's losses, or `identity_loss`, that the outputs depend on. A module keeps the mode
that it had when it was wrapped. A pipeline that trains recomputes each stage.

docs/guides/poptorch.md has the main differences. These are the smaller ones:

- `backward()` on an output raises torch's RuntimeError.
- `fc.weight`, `Gradient___fc.weight` and `UpdatedVar___fc.weight` are PopTorch's names of tensors.
  `getTensorNames()` has the others.
- `serializedMatMul` splits the longest axis, whatever the mode, and `keep_precision` has no effect.
- `ipu_print_tensor` prints after the call, and not from inside `for_loop` or `cond`.
- With I/O tiles every stream overlaps, whether or not `set_overlap_for_input` marks it.
- `matmulOptions` and `convolutionOptions` each apply to both kinds of op.
- `enableProfiling`, or `autoReport.all` in POPLAR_ENGINE_OPTIONS, saves ipusim's profile.
- The asynchronous modes of `DataLoader` give the same batches, but start no further process.
"""

import ipusim.torch_io  # noqa: F401  (first, since it says what to install if torch is missing)
from ipusim.poptorch import _impl, _logging, enums, optim, options, poptorch_core, refused, testing
from ipusim.poptorch._logging import logger, setLogLevel
from ipusim.poptorch.blocks import BeginBlock, Block, BlockFunction, module_repr, removeBlocks
from ipusim.poptorch.control import cond, for_loop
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
from ipusim.poptorch.executor import PoplarExecutor, inferenceModel, trainingModel
from ipusim.poptorch.hints import recomputationCheckpoint, serializedMatMul, set_available_memory
from ipusim.poptorch.hooks import registerPostCompileHook, registerPreCompileHook
from ipusim.poptorch.ops import (
    Attribute,
    MultiConv,
    NameScope,
    dynamic_slice,
    dynamic_update,
    identity_loss,
    ipu_print_tensor,
    nop,
    set_overlap_for_input,
    set_overlap_for_output,
)
from ipusim.poptorch.options import Options, TensorLocationSettings
from ipusim.poptorch.strategies import PipelinedExecution, ShardedExecution, Stage
from ipusim.poptorch.structures import ICustomArgParser, registerCustomArgParser
from ipusim.poptorch.trace import isRunningOnIpu

__all__ = [
    "AsynchronousDataAccessor",
    "Attribute",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "CommGroupType",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "ICustomArgParser",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConv",
    "MultiConvPlanType",
    "NameScope",
    "Options",
    "OutputMode",
    "OverlapMode",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorLocationSettings",
    "UnrecoverableError",
    "_impl",
    "_logging",
    "cond",
    "dynamic_slice",
    "dynamic_update",
    "enums",
    "for_loop",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "logger",
    "module_repr",
    "nop",
    "optim",
    "options",
    "poptorch_core",
    "recomputationCheckpoint",
    "registerCustomArgParser",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
    "testing",
    "trainingModel",
]

globals().update({name: refused.refusal(name) for name in refused.FUNCTIONS})


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Scripts then take the path that they have for Poplar's own simulator."""
    return False


def ipuHardwareVersion() -> int:
    """0 stands for no hardware."""
    return 0

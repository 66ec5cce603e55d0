"""PopART's enumerations. A value is what an ONNX attribute holds, or the compiler's name for the thing."""

from enum import Enum, IntEnum


class DataType(IntEnum):
    UNDEFINED = 0
    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    BFLOAT16 = 16
    FLOAT8_143 = 18
    FLOAT8_152 = 20


class ReductionType(Enum):
    Sum = "Sum"
    Mean = "Mean"
    NoReduction = "None"


class ScatterReduction(Enum):
    Sum = "sum"
    Max = "max"
    Min = "min"
    Mul = "mul"
    NoReduction = "none"


class RecomputationType(Enum):
    NoRecompute = False
    Standard = "standard"
    NormOnly = "norms"
    Pipeline = "pipeline"
    RecomputeAll = "all"


AdamMode = Enum("AdamMode", "Adam AdamNoBias AdaMax Lamb LambNoBias")
AdaptiveMode = Enum("AdaptiveMode", "AdaGrad RMSProp CenteredRMSProp AdaDelta")
AnchorReturnTypeId = Enum("AnchorReturnTypeId", "Final EveryN All Sum")
AccumulateOuterFragmentSchedule = Enum(
    "AccumulateOuterFragmentSchedule", "Scheduler Serial OverlapCycleOptimized OverlapMemoryOptimized"
)
CommGroupType = Enum("CommGroupType", "All Consecutive Orthogonal Ungrouped")
DeviceConnectionType = Enum("DeviceConnectionType", "Always OnDemand Never")
DeviceSelectionCriterion = Enum("DeviceSelectionCriterion", "First Random")
DeviceType = Enum("DeviceType", "IpuModel Cpu Ipu OfflineIpu Sim")
ExchangeStrategy = Enum("ExchangeStrategy", "JustInTime OverlapInnerLoop OverlapLoops OverlapStep")
GradientTensorTrackingMethod = Enum(
    "GradientTensorTrackingMethod",
    "AllNonViewChangingGradientTensors ConvAndMatmulGradients GradientsOfUserSpecifiedTensors",
)
InitType = Enum("InitType", "NoInit Zero", start=0)
Instrumentation = Enum("Instrumentation", "Outer Inner")
IrSerializationFormat = Enum("IrSerializationFormat", "JSON")
MeanReductionStrategy = Enum("MeanReductionStrategy", "Running Post")
MergeVarUpdateType = Enum("MergeVarUpdateType", "Off All AutoLoose AutoTight")
PatternsLevel = Enum("PatternsLevel", "NoPatterns Minimal Default All")
RecomputeType = Enum("RecomputeType", "Undefined Checkpoint Recompute", start=0)
ReplicatedStreamMode = Enum("ReplicatedStreamMode", "Replicate Broadcast")
ReplicatedTensorSharding = Enum("ReplicatedTensorSharding", "Off On")
SGDAccumulatorAndMomentum = Enum("SGDAccumulatorAndMomentum", "Combined Separate")
SubgraphCopyingStrategy = Enum("SubgraphCopyingStrategy", "OnEnterAndExit JustInTime")
SyncPattern = Enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder")
SyntheticDataMode = Enum("SyntheticDataMode", "Off Zeros RandomNormal RandomUniform")
TensorStorage = Enum("TensorStorage", "OnChip OffChip")
TileSet = Enum("TileSet", "Compute IO")
VirtualGraphMode = Enum("VirtualGraphMode", "Off Manual Auto ExecutionPhases")
WeightDecayMode = Enum("WeightDecayMode", "Decay L2Regularization")

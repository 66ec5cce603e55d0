"""PopART's enumerations. A value is what an ONNX attribute holds, or the compiler's name for the thing."""

from enum import Enum, IntEnum, auto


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


class _Numbered(Enum):
    """PopTorch's scripts pass `int(member)`, which is its position."""

    def __int__(self) -> int:
        return list(type(self)).index(self)


class RecomputationType(_Numbered):
    NoRecompute = False
    Standard = "standard"
    NormOnly = "norms"
    Pipeline = "pipeline"
    RecomputeAll = "all"


class AccumulateOuterFragmentSchedule(_Numbered):
    Scheduler = auto()
    Serial = auto()
    OverlapCycleOptimized = auto()
    OverlapMemoryOptimized = auto()


class GradientTensorTrackingMethod(_Numbered):
    AllNonViewChangingGradientTensors = auto()
    ConvAndMatmulGradients = auto()
    GradientsOfUserSpecifiedTensors = auto()


class MergeVarUpdateType(_Numbered):
    Off = auto()
    All = auto()
    AutoLoose = auto()
    AutoTight = auto()


class SubgraphCopyingStrategy(_Numbered):
    OnEnterAndExit = auto()
    JustInTime = auto()


AdamMode = Enum("AdamMode", "Adam AdamNoBias AdaMax Lamb LambNoBias")
AdaptiveMode = Enum("AdaptiveMode", "AdaGrad RMSProp CenteredRMSProp AdaDelta")
AnchorReturnTypeId = Enum("AnchorReturnTypeId", "Final EveryN All Sum")
CommGroupType = Enum("CommGroupType", "All Consecutive Orthogonal Ungrouped")
DeviceConnectionType = Enum("DeviceConnectionType", "Always OnDemand Never")
DeviceSelectionCriterion = Enum("DeviceSelectionCriterion", "First Random")
DeviceType = Enum("DeviceType", "IpuModel Cpu Ipu OfflineIpu Sim")
ExchangeStrategy = Enum("ExchangeStrategy", "JustInTime OverlapInnerLoop OverlapLoops OverlapStep")
InitType = Enum("InitType", "NoInit Zero", start=0)
Instrumentation = Enum("Instrumentation", "Outer Inner")
IrSerializationFormat = Enum("IrSerializationFormat", "JSON")
MeanReductionStrategy = Enum("MeanReductionStrategy", "Running Post")
PatternsLevel = Enum("PatternsLevel", "NoPatterns Minimal Default All")
RecomputeType = Enum("RecomputeType", "Undefined Checkpoint Recompute", start=0)
ReplicatedStreamMode = Enum("ReplicatedStreamMode", "Replicate Broadcast")
ReplicatedTensorSharding = Enum("ReplicatedTensorSharding", "Off On")
SGDAccumulatorAndMomentum = Enum("SGDAccumulatorAndMomentum", "Combined Separate")
SyncPattern = Enum("SyncPattern", "Full SinglePipeline ReplicaAndLadder")
SyntheticDataMode = Enum("SyntheticDataMode", "Off Zeros RandomNormal RandomUniform")
TensorStorage = Enum("TensorStorage", "OnChip OffChip")
TileSet = Enum("TileSet", "Compute IO")
VirtualGraphMode = Enum("VirtualGraphMode", "Off Manual Auto ExecutionPhases")
WeightDecayMode = Enum("WeightDecayMode", "Decay L2Regularization")

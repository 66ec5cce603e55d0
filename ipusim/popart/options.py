"""`SessionOptions`. Each field is translated, has no effect here, or is refused unless at its default."""

# ruff: noqa: RUF009  (the calls return fields)

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from ipusim.errors import Error
from ipusim.popart.enums import (
    AccumulateOuterFragmentSchedule,
    CommGroupType,
    GradientTensorTrackingMethod,
    Instrumentation,
    MeanReductionStrategy,
    MergeVarUpdateType,
    RecomputationType,
    ReductionType,
    ReplicatedTensorSharding,
    SubgraphCopyingStrategy,
    SyntheticDataMode,
    TensorStorage,
    TileSet,
    VirtualGraphMode,
)


def _field(default: Any, treatment: str = "translated") -> Any:
    return field(default_factory=lambda: deepcopy(default), metadata={"treatment": treatment})


def _idle(default: Any) -> Any:
    return _field(default, "idle")


def _refused(default: Any) -> Any:
    return _field(default, "refused")


@dataclass(slots=True)
class CommGroup:
    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


@dataclass(slots=True)
class TensorLocation:
    storage: TensorStorage = TensorStorage.OnChip
    loadTileSet: TileSet = _refused(TileSet.Compute)
    storageTileSet: TileSet = _refused(TileSet.Compute)
    replicatedTensorSharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
    shardingDomain: CommGroup = _refused(CommGroup())

    def __post_init__(self) -> None:
        second: object = self.loadTileSet
        if isinstance(second, ReplicatedTensorSharding):  # TensorLocation(storage, sharding)
            self.loadTileSet, self.replicatedTensorSharding = TileSet.Compute, second


@dataclass(slots=True)
class TensorLocationSettings:
    location: TensorLocation = _field(TensorLocation())
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192

    def __post_init__(self) -> None:
        first: object = self.location
        if isinstance(first, TensorStorage):
            self.location = TensorLocation(first)


@dataclass(slots=True)
class AutomaticLossScalingSettings:
    enabled: bool = False
    toTrackTensors: list[str] | None = _refused(None)
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: GradientTensorTrackingMethod = (
        GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
    )


@dataclass(slots=True)
class BatchSerializationSettings:
    """The others only matter with a factor."""

    factor: int = _refused(0)
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: object = None
    method: object = None
    batchSchedule: object = None


@dataclass(slots=True)
class ExecutionPhaseSettings:
    """They only matter in a mode that is refused."""

    phases: int = 1
    stages: int = 2
    schedule: object = None
    weightIOSchedule: object = None
    activationIOSchedule: object = None
    optimizerStateIOSchedule: object = None
    accumulatorIOSchedule: object = None


@dataclass(slots=True)
class AccumulateOuterFragmentSettings:
    schedule: AccumulateOuterFragmentSchedule = AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = _field([])


@dataclass(slots=True)
class ReplicatedCollectivesSettings:
    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


@dataclass(slots=True)
class ExperimentalSettings:
    customTransformApplierSettings: dict[str, list[str]] = _field({})
    createHostTransferableTensorWithOffset: bool = False


@dataclass(slots=True)
class SessionOptions:
    """Most fields that act become the option of `ipusim.compile` with the same meaning. Their limits:

    virtualGraphMode
        Auto uses all of a replica's IPUs, with our own split. ExecutionPhases is refused.
    enablePipelining
        Without accumulation, it trains with `stale_weights`.
    accumulationAndReplicationReductionType
        The default is PopART's sum, where `ipusim.compile` always takes the mean.
    automaticLossScalingSettings
        The anchor `finalLossScale` is the scale in use, and `modelToHost` saves it. It watches every
        gradient, or with ConvAndMatmulGradients those of products and weights. Its first change comes after
        `updatePeriod` updates.
    numIOTiles
        They overlap every stream, so a stream's own TileSet and ExchangeStrategy have no effect.
    optimizerStateTensorLocationSettings
        They hold for all the state, so the two thresholds have no effect.
    matmulOptions, convolutionOptions
        Keys other than partialsType and availableMemoryProportion are refused.
    constantWeights
        If it is off, an inference session's weights can be read and written.
    enableFloatingPointChecks
        `run` raises at the op that overflows, divides by zero or is invalid, and if an anchor or a weight
        ends up NaN or infinite. Element-wise ops stay unfused.
    syntheticDataMode
        The inputs are made once and stay on the tiles. Random integers are indices in range, or else ones.
        Anchors still come back, and are charged.
    """

    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Off
    enablePipelining: bool = False
    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    meanAccumulationAndReplicationReductionStrategy: MeanReductionStrategy = MeanReductionStrategy.Post
    autoRecomputation: RecomputationType = RecomputationType.NoRecompute
    enableStochasticRounding: bool = False
    enableFloatingPointChecks: bool = False
    automaticLossScalingSettings: AutomaticLossScalingSettings = _field(AutomaticLossScalingSettings())
    constantWeights: bool = True
    delayVarUpdates: bool = True
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    partialsTypeMatMuls: str = ""
    matmulOptions: dict[str, str] = _field({})
    convolutionOptions: dict[str, str] = _field({})
    instrumentWithHardwareCycleCounter: bool = False
    compileEngine: bool = True
    syntheticDataMode: SyntheticDataMode = SyntheticDataMode.Off
    numIOTiles: int = 0
    optimizerStateTensorLocationSettings: TensorLocationSettings = _field(TensorLocationSettings())

    enableOutlining: bool = True
    outlineThreshold: float = _idle(1.0)
    outlineSequenceBreakCost: float = _idle(10000.0)
    enableOutliningCopyCostPruning: bool = _idle(True)
    subgraphCopyingStrategy: SubgraphCopyingStrategy = _idle(SubgraphCopyingStrategy.OnEnterAndExit)
    aliasZeroCopy: bool = _idle(False)
    explicitRecomputation: bool = _idle(False)
    enableExplicitMainLoops: bool = _idle(False)
    useHostCopyOps: bool = _idle(False)
    stashAllTensorsInferencePipeline: bool = _idle(False)
    decomposeGradSum: bool = _idle(False)
    mergeVarUpdate: MergeVarUpdateType = _idle(MergeVarUpdateType.Off)
    mergeVarUpdateMemThreshold: int = _idle(1000000)
    looseThresholdAtPeak: int = _idle(8000)
    enableMergeExchange: bool = _idle(True)
    replicatedCollectivesSettings: ReplicatedCollectivesSettings = _idle(ReplicatedCollectivesSettings())
    enableNonStableSoftmax: bool = _idle(False)
    enableStableNorm: bool = _idle(False)
    enableFullyConnectedPass: bool = _idle(True)
    enableSerializedMatmuls: bool = _idle(True)
    disableGradAccumulationTensorStreams: bool = _idle(False)
    disableOptimizerStateTensorStreams: bool = _idle(False)
    enablePrefetchDatastreams: bool = _idle(True)
    defaultBufferingDepth: int = _idle(1)
    defaultPrefetchBufferingDepth: int = _idle(1)
    bufferingDepthMap: dict[str, int] = _idle({})
    prefetchBufferingDepthMap: dict[str, int] = _idle({})
    rearrangeAnchorsOnHost: bool = _idle(True)
    rearrangeStreamsOnHost: bool = _idle(False)
    groupHostSync: bool = _idle(False)
    timeLimitScheduler: float = _idle(1e9)
    swapLimitScheduler: int = _idle(10**9)
    kahnTieBreaker: str = _idle("greedy")
    transitiveClosureOptimizationThreshold: int = _idle(100000)
    accumulateOuterFragmentSettings: AccumulateOuterFragmentSettings = _idle(
        AccumulateOuterFragmentSettings()
    )
    executionPhaseSettings: ExecutionPhaseSettings = _idle(ExecutionPhaseSettings())
    enableEngineCaching: bool = _idle(False)
    enableVariablesCaching: bool = _idle(True)
    cachePath: str = _idle("session_cache")
    opxAliasChecking: bool = _idle(False)
    opxModifyChecking: bool = _idle(False)
    enableInplaceAmbiguityChecking: bool = _idle(False)
    strictOpVersions: bool = _idle(True)
    engineOptions: dict[str, str] = _idle({})
    reportOptions: dict[str, str] = _idle({})
    logDir: str = _idle("")
    dotChecks: set[str] = _idle(set())
    dotOpNames: bool = _idle(False)
    firstDotOp: int = _idle(0)
    finalDotOp: int = _idle(10000)
    separateCallOpPdfs: bool = _idle(True)
    exportPoplarComputationGraph: bool = _idle(False)
    exportPoplarVertexGraph: bool = _idle(False)
    serializedPoprithmsShiftGraphsDir: str = _idle("")
    compilationProgressTotal: int = _idle(100)

    groupNormStridedChannelGrouping: bool = _refused(False)
    hardwareInstrumentations: set[Instrumentation] = _refused({Instrumentation.Outer})
    virtualGraphSplitRatios: list[float] = _refused([])
    batchSerializationSettings: BatchSerializationSettings = _field(BatchSerializationSettings())
    weightTensorLocationSettings: TensorLocationSettings = _refused(TensorLocationSettings())
    activationTensorLocationSettings: TensorLocationSettings = _refused(TensorLocationSettings())
    accumulatorTensorLocationSettings: TensorLocationSettings = _refused(TensorLocationSettings())
    tensorLocationSettingsOverride: dict[str, TensorLocation] = _refused({})
    createImplicitPipeliningFwdOnlyProgram: bool = _refused(False)
    enableDistributedReplicatedGraphs: bool = _refused(False)
    globalReplicationFactor: int = _refused(1)
    globalReplicaOffset: int = _refused(0)
    enableLoadAndOffloadRNGState: bool = _refused(False)
    ensureFp32LossScaleTensor: bool = _refused(False)
    updatableNamedBuffers: list[str] = _refused([])
    customCodelets: list[str] = _refused([])
    lstmOptions: dict[str, str] = _refused({})
    gclOptions: dict[str, str] = _refused({})
    experimentalSettings: ExperimentalSettings = _refused(ExperimentalSettings())

    def enableExplicitIR(self, enable: bool) -> None:
        self.explicitRecomputation = self.enableExplicitMainLoops = self.useHostCopyOps = enable

    def getAccumulationFactor(self) -> int:
        return self.accumulationFactor if self.enableGradientAccumulation else 1

    def getGlobalReplicationFactor(self) -> int:
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1


def check_supported(options: SessionOptions) -> None:
    if refused := list(_refusals(options, "")):
        raise Error(f"these session options are not supported, so leave them unset: {', '.join(refused)}")


def _refusals(settings: Any, path: str) -> Iterator[str]:
    defaults = type(settings)()
    for each in fields(settings):
        value = getattr(settings, each.name)
        if each.metadata.get("treatment") == "refused":
            if _essence(value) != _essence(getattr(defaults, each.name)):
                yield path + each.name
        elif is_dataclass(value):
            yield from _refusals(value, f"{path}{each.name}.")


def _essence(value: Any) -> Any:
    """Thresholds mean nothing for tensors that stay whole on the chip."""
    if isinstance(value, TensorLocationSettings):
        return value.location.storage, value.location.replicatedTensorSharding
    return value

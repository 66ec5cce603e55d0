"""PopART's patterns. A few are passes of ours; the work of the others is always done, or never needed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

from ipusim.errors import unknown
from ipusim.popart.enums import PatternsLevel

# PopART has none of these, so they are off unless named.
_OUR_OWN = ("AttentionInPieces", "FuseElementwise", "Recognize")
PASSES = (
    "InPlace",
    "NlllWithSoftmaxGradDirect",
    "SoftmaxGradDirect",
    "UpdateInplacePrioritiesForIpu",
    *_OUR_OWN,
)

_MANDATORY = """
    AbsGradOp AdamDecompose AdaptiveDecompose Atan2Arg0GradOp Atan2Arg1GradOp
    ContiguateIpuCopyIndicesPattern ConvDataGrad ConvFlipWeightsGradOp ConvTranspose CosGradOp CoshOp
    DecomposeBinaryConstScalar DivArg0GradOp DivArg1GradOp ExpGradOp Expm1GradOp FmodArg0GradOp LSTMOp
    Log1pGradOp LogGradOp LoopScanOut MatMulLhsGradOp MatMulOp MatMulRhsGradOp MulArgGradOp NegativeOneScale
    OpToIdentity PackedDataBlock PowArg0GradOp PowArg1GradOp RandomNormalLikeOpPattern
    RandomUniformLikeOpPattern ReciprocalGradOp SGD0Decompose SGD1Decompose SGD2Decompose ScanToLoop
    SinGradOp SplitGradOpToConcat SplitOp SqrtGradOp SubtractArg1GradOp UpsampleToResize ZerosLikeOpPattern
""".split()  # noqa: SIM905
_DEFAULT = """
    AllReduceToIdentity ConvFlipWeightsDoubleFlip ExpandCast InPlace InitAccumulate LambSerialisedWeight
    NlllWithSoftmaxGradDirect PadSum PostNRepl PreUniRepl RemoveUnnecessaryLossGradCast Slice2SliceSubsample
    SoftmaxGradDirect SumToAdd TransposeToIdentityOrReshapePattern ViewSimplifyPattern
""".split()  # noqa: SIM905
_ON_REQUEST = ("SplitGather", "TiedGather", "TiedGatherAccumulate")
_LEVELS = {
    PatternsLevel.NoPatterns: (),
    PatternsLevel.Minimal: _MANDATORY,
    PatternsLevel.Default: (*_MANDATORY, *_DEFAULT),
    PatternsLevel.All: (*_MANDATORY, *_DEFAULT, *_ON_REQUEST),
}
NAMES = sorted({*_LEVELS[PatternsLevel.All], *PASSES})


def check_pattern(name: str) -> str:
    if name not in NAMES:
        raise unknown("pattern", name, NAMES)
    return name


def _switch(name: str) -> property:
    return property(lambda self: self.isPatternEnabled(name), lambda self, on: self.enablePattern(name, on))


class Patterns:
    """Those of a level, or those named."""

    __slots__ = ("_enabled",)

    def __init__(self, level: PatternsLevel | Iterable[str] = PatternsLevel.Default) -> None:
        self._enabled = set(_LEVELS[level] if isinstance(level, PatternsLevel) else map(check_pattern, level))

    InPlace, OpToIdentity = _switch("InPlace"), _switch("OpToIdentity")
    PreUniRepl, PostNRepl = _switch("PreUniRepl"), _switch("PostNRepl")
    SoftMaxGradDirect, SubtractArg1GradOp = _switch("SoftmaxGradDirect"), _switch("SubtractArg1GradOp")
    NlllWithSoftMaxGradDirect, SplitGather = _switch("NlllWithSoftmaxGradDirect"), _switch("SplitGather")
    UpdateInplacePrioritiesForIpu = _switch("UpdateInplacePrioritiesForIpu")

    def enablePattern(self, name: str, enabled: bool) -> Self:
        (self._enabled.add if enabled else self._enabled.discard)(check_pattern(name))
        return self

    def isPatternEnabled(self, name: str) -> bool:
        return check_pattern(name) in self._enabled

    def enableRuntimeAsserts(self, enabled: bool) -> Self:
        """No compilation here depends on a mandatory pattern, so there is nothing to assert."""
        return self

    def __repr__(self) -> str:
        return f"Patterns({sorted(self._enabled)})"

"""The whole update of one weight as one op, from autodiff until a decomposition takes it apart.

The inputs are the weight, one micro-batch's gradient, and the non-const scalars.
"""

from dataclasses import dataclass
from enum import Enum
from typing import ClassVar

from ipusim.dtypes import FLOAT, DType
from ipusim.ir import ShapeError, Type, op
from ipusim.ops.optimizer import AdamMode, AdaptiveMode
from ipusim.ops.state import Scalar, WithScalars


class OptimizerReduction(Enum):
    """Which tensor is summed over the replicas."""

    NONE = "None"
    GRADIENT = "GradReduce"
    ACCUMULATOR = "AccumReduce"
    VELOCITY = "AcclReduce"


@dataclass(frozen=True, kw_only=True)
class Combo(WithScalars):
    updates: ClassVar[int | None] = 0
    accumulate: bool = False
    accum_type: DType | None = None  # None follows the weight, as for every state's dtype
    accumulate_early: bool = False  # as soon as the gradient exists, even though updates are delayed
    running_mean: bool = False
    reduction: OptimizerReduction = OptimizerReduction.NONE
    replicas: int = 1

    def infer(self, weight: Type, gradient: Type, *scalars: Type) -> Type:
        if weight.shape != gradient.shape or any(x.rank for x in scalars):
            raise ShapeError(f"cannot update {weight} with {gradient} and the scalars {list(scalars)}")
        return weight


@op
class SGD0Combo(Combo):
    slr0: Scalar
    wdsf0: Scalar


@dataclass(frozen=True, kw_only=True)
class MomentumCombo(Combo):
    slr: Scalar
    swd: Scalar
    dpsf: Scalar
    smm: Scalar
    nesterov: bool = False
    accl_type: DType | None = None


@op
class SGD1Combo(MomentumCombo):
    """The velocity doubles as the accumulator."""


@op
class SGD2Combo(MomentumCombo):
    """The velocity and the accumulator are separate."""

    pytorch: bool = False  # its velocity is a MomentumUpdate's, so `swd` and `dpsf` leave the dampening out
    dampening: Scalar = 0.0


@op
class AdamCombo(Combo):
    mode: AdamMode
    lr: Scalar
    wd: Scalar
    b1: Scalar
    b2: Scalar
    eps: Scalar
    gs: Scalar
    mwn: Scalar = 0.0
    ls: Scalar = 1.0  # by which the state is scaled
    decoupled: bool = True
    accl1_type: DType | None = FLOAT
    accl2_type: DType | None = FLOAT


@op
class AdaptiveCombo(Combo):
    mode: AdaptiveMode
    lr: Scalar
    wd: Scalar
    alpha: Scalar
    mm: Scalar
    eps: Scalar
    gs: Scalar
    decoupled: bool = True
    tf_variant: bool = False
    pytorch: bool = False
    initial: float = 0.0  # of the first state
    accl1_type: DType | None = FLOAT
    accl2_type: DType | None = FLOAT
    accl3_type: DType | None = None

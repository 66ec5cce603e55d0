"""The steps of the optimisers. docs/training.md has the equations and the scalars' names."""

import math
from enum import Enum
from typing import Any

import numpy as np

from ipusim.ir import op
from ipusim.ops.state import TENSOR, Formula, Scalar, Update, is_const, times


@op
class SGD0VarUpdate(Update):
    slr0: Scalar
    wdsf0: Scalar

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        w, g = inputs
        return times(scalars["wdsf0"], w) - scalars["slr0"] * g


@op
class SGD1VarUpdate(Update):
    slr: Scalar

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        w, velocity = inputs
        return w - scalars["slr"] * velocity


@op
class SGD2VarUpdate(SGD1VarUpdate): ...


@op
class SGD1AcclUpdate(Update):
    smm: Scalar
    swd: Scalar

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        velocity, w = inputs
        return _plus(scalars["smm"] * velocity, scalars["swd"], w)


@op
class SGD2PartialAcclUpdate(SGD1AcclUpdate): ...


@op
class SGDNesterov(Formula):
    """The direction of the step, scaled like the velocity."""

    smm: Scalar
    swd: Scalar
    dpsf: Scalar

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        velocity, w, g = inputs
        return _plus(scalars["smm"] * velocity + times(scalars["dpsf"], g), scalars["swd"], w)


@op
class MomentumUpdate(Update):
    """PyTorch's velocity. Of it, the gradient, the weight, and, with dampening, its count of steps.

    The first step is not dampened, and a momentum of 0 leaves the velocity as it is.
    """

    mm: Scalar
    gs: Scalar = 1.0
    wd: Scalar = 0.0
    dampening: Scalar = 0.0

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        velocity, g, w, *steps = inputs
        kept = scalars["mm"]
        taken = 1 - scalars["dampening"] * np.minimum(steps[0], 1) if steps else 1
        if self.mm is TENSOR:
            kept, taken = np.where(kept == 0, 1, kept), taken * np.sign(kept)
        return kept * velocity + times(taken, _plus(times(scalars["gs"], g), scalars["wd"], w))


@op
class MomentumDirection(Formula):
    """Of the new velocity, the gradient and the weight. Under a momentum of 0 it is the gradient."""

    mm: Scalar
    gs: Scalar = 1.0
    wd: Scalar = 0.0
    nesterov: bool = False

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        velocity, g, w = inputs
        gradient, mm = _plus(times(scalars["gs"], g), scalars["wd"], w), scalars["mm"]
        return gradient + mm * velocity if self.nesterov else np.where(mm == 0, gradient, velocity)


@op
class L2Regularize(Formula):
    """The unscaled gradient with the weight's decay in it. `ls` scales the decay, for scaled state."""

    gs: Scalar
    wd: Scalar
    ls: Scalar = 1.0

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        g, w = inputs
        return times(scalars["gs"], g) + times(scalars["ls"], scalars["wd"]) * w


class AdamMode(Enum):
    ADAM = "Adam"
    ADAM_NO_BIAS = "AdamNoBias"
    ADAMAX = "AdaMax"
    LAMB = "Lamb"
    LAMB_NO_BIAS = "LambNoBias"

    @property
    def corrects_bias(self) -> bool:
        return self not in (AdamMode.ADAM_NO_BIAS, AdamMode.LAMB_NO_BIAS)

    @property
    def is_lamb(self) -> bool:
        return self in (AdamMode.LAMB, AdamMode.LAMB_NO_BIAS)


@op
class AdamUpdater(Formula):
    """Of the two moments, the step count if the mode corrects bias, and the weight unless `wd` is const 0."""

    mode: AdamMode
    b1: Scalar
    b2: Scalar
    eps: Scalar
    wd: Scalar = 0.0
    ls: Scalar = 1.0

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        m, v = inputs[:2]
        spread = v if self.mode is AdamMode.ADAMAX else np.sqrt(v)
        if self.mode.corrects_bias:
            m = m * (1 / _correction(scalars["b1"], inputs[2]))
            if self.mode is not AdamMode.ADAMAX:
                spread = spread * (1 / np.sqrt(_correction(scalars["b2"], inputs[2])))
        return _plus(m / (spread + times(scalars["ls"], scalars["eps"])), scalars["wd"], inputs[-1])


def _correction(beta: Any, step: Any) -> Any:
    """1 - beta**step, in a form that keeps its precision when beta is near 1."""
    logarithm = -math.inf if is_const(beta, 0) else np.log(beta)
    return -np.expm1(step * logarithm)


@op
class AdamVarUpdate(Update):
    """Of the weight and the direction; for LAMB, also of their squared norms."""

    lr: Scalar
    mwn: Scalar = 0.0

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        w, u, *squares = inputs
        rate = scalars["lr"]
        if squares:
            weight_norm, step_norm = np.minimum(np.sqrt(squares[0]), scalars["mwn"]), np.sqrt(squares[1])
            rate = rate * np.where((weight_norm == 0) | (step_norm == 0), 1, weight_norm / step_norm)
        return w - rate * u


class AdaptiveMode(Enum):
    ADAGRAD = "AdaGrad"
    RMSPROP = "RMSProp"
    CENTERED_RMSPROP = "CenteredRMSProp"
    ADADELTA = "AdaDelta"


@op
class AdaptiveUpdater(Formula):
    """Of the first state, the gradient, and the second state if the mode has one."""

    mode: AdaptiveMode
    eps: Scalar
    gs: Scalar = 1.0
    tf_variant: bool = False

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        squares, x, eps = inputs[0], times(scalars["gs"], inputs[1]), scalars["eps"]
        if self.mode is AdaptiveMode.ADADELTA:
            return x * np.sqrt(inputs[2] + eps) / np.sqrt(squares + eps)
        if self.mode is AdaptiveMode.CENTERED_RMSPROP:
            squares = squares - inputs[2] * inputs[2]
        return x / (np.sqrt(squares + eps) if self.tf_variant else np.sqrt(squares) + eps)


@op
class ScaledVarUpdate(Update):
    """Decay the weight and step against the updater.

    With `lr_in_updater` the updater already holds the learning rate, and the decay is `wd`, not `lr * wd`.
    """

    lr: Scalar = 1.0
    wd: Scalar = 0.0
    lr_in_updater: bool = False
    float_factors: bool = False  # PopART forms 1 - wd in the weight's dtype

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        w, u = inputs
        lr = 1.0 if self.lr_in_updater else scalars["lr"]
        return (w if is_const(scalars["wd"], 0) else (1 - lr * scalars["wd"]) * w) - times(lr, u)


def _plus(total: Any, factor: Any, x: Any) -> Any:
    """Does not read x if its factor is a const 0."""
    return total if is_const(factor, 0) else total + factor * x

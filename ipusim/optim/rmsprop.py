"""RMSprop."""

from dataclasses import KW_ONLY

import numpy as np

from ipusim import ops
from ipusim.dtypes import HALF
from ipusim.ops.combos import ComboKind
from ipusim.optim.base import Optimizer, optimizer
from ipusim.optim.formulas import with_decay, with_momentum
from ipusim.optim.step import Step
from ipusim.optim.values import Bounds, Number, hyper

_HALF_STEP = 2.0**-10  # between neighbouring halves, relative to them


@optimizer
class RMSprop(Optimizer):
    """As in PyTorch, or with `tf_variant` as in TensorFlow.

    That variant has eps under the root, and a state that starts at 1. With momentum it applies `lr` before
    the momentum, and its decoupled decay is `weight_decay * w`, without `lr`.
    """

    combo, unscale_name = ComboKind.ADAPTIVE, "adaptiveGradientScaling"

    lr: Number = hyper(1e-2, Bounds.RATE, "learningRate")
    alpha: Number = hyper(0.99, Bounds.UP_TO_ONE, "adaptiveAlpha")
    eps: Number = hyper(1e-8, Bounds.POSITIVE, "adaptiveEps")
    weight_decay: Number = hyper(0, scalar="weightDecay")
    momentum: Number = hyper(0, scalar="adaptiveMomentum")
    centered: bool = False
    _: KW_ONLY
    tf_variant: bool = False
    decoupled_weight_decay: bool = False

    @property
    def family(self) -> str:
        return "Centered" * self.centered + "RMSProp" + "TF" * self.tf_variant

    def update(self, step: Step) -> None:
        g, decay = with_decay(step, self.weight_decay, self.decoupled_weight_decay)
        squares = variance = step.state("Accl1", float(self.tf_variant), squares=True)
        squares.assign(self.alpha * squares + (1 - self.alpha) * g * g)
        if self.centered:
            mean = step.state("Accl2")
            mean.assign(self.alpha * mean + (1 - self.alpha) * g)
            variance = squares - mean * mean
            if step.batching.state_dtype is HALF:  # the difference is known only to half's precision
                variance = np.maximum(variance, _HALF_STEP * squares)
        spread = np.sqrt(variance + self.eps) if self.tf_variant else np.sqrt(variance) + self.eps
        direction = step.keep(g / spread, "AdaptiveUpdater", like=squares)
        velocity = step.state("Accl3", dtype=self.velocity_type)
        if self.momentum and self.tf_variant:
            velocity.assign(self.momentum * velocity + self.lr * direction)
            step.weight.apply(ops.ScaledVarUpdate, velocity, wd=decay, lr_in_updater=True, float_factors=True)
            return
        if self.momentum:
            direction = with_momentum(step, velocity, direction, self.momentum)
        step.weight.apply(ops.ScaledVarUpdate, direction, lr=self.lr, wd=decay)

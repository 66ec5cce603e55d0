"""LARS: layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017)."""

from typing import Any

import numpy as np

from ipusim.optim.base import Optimizer, optimizer
from ipusim.optim.step import Step
from ipusim.optim.values import Bounds, Number, hyper


@optimizer
class Lars(Optimizer):
    """Momentum, with each weight's rate scaled by eta * |w| / (|g| + weight_decay * |w| + eps).

    An `eta` of 0 leaves the rate unscaled. MLPerf's ResNet excludes biases and norms in that way, with
    `overrides={"*.bias": {"eta": 0, "weight_decay": 0}}`. The velocity holds the rate, so a new `lr` applies
    only to new gradients.
    """

    lr: Number = hyper(1.0, Bounds.RATE, "learningRate")
    momentum: Number = hyper(0.9, scalar="larsMomentum")
    weight_decay: Number = hyper(0, scalar="weightDecay")
    eta: Number = hyper(1e-3, scalar="larsEta")
    eps: Number = hyper(0, scalar="larsEps")

    def update(self, step: Step) -> None:
        w, g = step.weight, step.gradient
        change = self.lr * self._trust(step) * (g + self.weight_decay * w)
        if self.momentum:
            velocity = step.state("Accl1", dtype=self.velocity_type)
            velocity.assign(self.momentum * velocity + change)
            change = velocity
        w -= change

    def _trust(self, step: Step) -> Any:
        if not self.eta:
            return 1
        w, g = step.norm(step.weight), step.norm(step.gradient)
        ratio = self.eta * w / (g + self.weight_decay * w + self.eps)
        return np.where((w > 0) & (g > 0) & (self.eta > 0), ratio, 1)

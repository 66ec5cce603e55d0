"""Adadelta."""

from dataclasses import KW_ONLY

import numpy as np

from ipusim import ops
from ipusim.ops.combos import ComboKind
from ipusim.optim.base import Optimizer, optimizer
from ipusim.optim.formulas import with_decay
from ipusim.optim.step import Step
from ipusim.optim.values import Bounds, Number, hyper


@optimizer
class Adadelta(Optimizer):
    combo, unscale_name = ComboKind.ADAPTIVE, "adaptiveGradientScaling"

    lr: Number = hyper(1.0, Bounds.RATE, "learningRate")
    rho: Number = hyper(0.9, Bounds.UP_TO_ONE, "adaptiveAlpha")
    eps: Number = hyper(1e-6, Bounds.POSITIVE, "adaptiveEps")
    weight_decay: Number = hyper(0, scalar="weightDecay")
    _: KW_ONLY
    decoupled_weight_decay: bool = False

    @property
    def family(self) -> str:
        return "AdaDelta"

    def update(self, step: Step) -> None:
        g, decay = with_decay(step, self.weight_decay, self.decoupled_weight_decay)
        squares, deltas = step.state("Accl1", squares=True), step.state("Accl2", squares=True)
        rho = self.rho
        squares.assign(rho * squares + (1 - rho) * g * g)
        direction = g * np.sqrt(deltas + self.eps) / np.sqrt(squares + self.eps)
        direction = step.keep(direction, "AdaptiveUpdater", like=squares)
        deltas.assign(rho * deltas + (1 - rho) * direction * direction)
        step.weight.apply(ops.ScaledVarUpdate, direction, lr=self.lr, wd=decay)

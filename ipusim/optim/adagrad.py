"""Adagrad."""

from dataclasses import KW_ONLY

import numpy as np

from ipusim import ops
from ipusim.errors import Error
from ipusim.ops.combos import ComboKind
from ipusim.optim.base import Optimizer, optimizer
from ipusim.optim.formulas import with_decay
from ipusim.optim.step import Step
from ipusim.optim.values import Bounds, Hyper, Number, hyper


@optimizer
class Adagrad(Optimizer):
    combo, unscale_name = ComboKind.ADAPTIVE, "adaptiveGradientScaling"

    lr: Number = hyper(1e-2, Bounds.RATE, "learningRate")
    _: KW_ONLY
    weight_decay: Number = hyper(0, scalar="weightDecay")
    initial_accumulator_value: float = 0
    eps: Number = hyper(1e-10, Bounds.POSITIVE, "adaptiveEps")
    decoupled_weight_decay: bool = False

    @property
    def family(self) -> str:
        return "AdaGrad"

    def check(self) -> None:
        if (initial := Hyper.of("initial_accumulator_value", self.initial_accumulator_value).value) < 0:
            raise Error(f"the initial sum of squares must be at least 0, not {initial}")

    def update(self, step: Step) -> None:
        g, decay = with_decay(step, self.weight_decay, self.decoupled_weight_decay)
        squares = step.state("Accl1", float(self.initial_accumulator_value), squares=True)
        squares += g * g
        direction = step.keep(g / (np.sqrt(squares) + self.eps), "AdaptiveUpdater", like=squares)
        step.weight.apply(ops.ScaledVarUpdate, direction, lr=self.lr, wd=decay)

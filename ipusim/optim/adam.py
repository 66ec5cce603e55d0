"""Adam and AdamW."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ipusim.ops.combos import ComboKind
from ipusim.optim.base import Optimizer, optimizer
from ipusim.optim.formulas import bias_correction, with_decay
from ipusim.optim.step import Step
from ipusim.optim.values import Bounds, Number, hyper


@optimizer
class Adam(Optimizer):
    """As in PyTorch. `weight_decay * w` joins the gradient, or with `decoupled_weight_decay` the step."""

    combo, unscale_name = ComboKind.ADAM, "adamGradientScaling"

    lr: Number = hyper(1e-3, Bounds.RATE, "learningRate")
    betas: tuple[Number, Number] = hyper((0.9, 0.999), Bounds.BELOW_ONE, "adamBeta")
    eps: Number = hyper(1e-8, Bounds.POSITIVE, "adamEps")
    weight_decay: Number = hyper(0, scalar="weightDecay")
    _: KW_ONLY
    decoupled_weight_decay: bool = False

    @property
    def family(self) -> str:
        return "Adam"

    def update(self, step: Step) -> None:
        step.weight -= self.lr * self.direction(step)

    def direction(self, step: Step) -> Any:
        g, decay = with_decay(step, self.weight_decay, self.decoupled_weight_decay)
        m, v = step.state("Accl1"), step.state("Accl2", squares=True)
        steps = step.state("Step", scalar=True)
        beta1, beta2 = self.betas
        m.assign(beta1 * m + (1 - beta1) * g)
        v.assign(beta2 * v + (1 - beta2) * g * g)
        steps.add(1)
        # Multiplying by a scalar's reciprocal is cheaper than dividing every element.
        mean = m * (1 / bias_correction(beta1, steps))
        spread = np.sqrt(v) * (1 / np.sqrt(bias_correction(beta2, steps)))
        return step.keep(mean / (spread + self.eps) + decay * step.weight, "AdamUpdater", like=m)


@optimizer
class AdamW(Adam):
    """Adam, with a weight decay that is decoupled from the gradient."""

    weight_decay: Number = hyper(1e-2, scalar="weightDecay")
    _: KW_ONLY
    decoupled_weight_decay: bool = True

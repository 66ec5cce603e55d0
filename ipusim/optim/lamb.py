"""LAMB."""

from dataclasses import KW_ONLY

from ipusim.optim.adam import Adam
from ipusim.optim.base import optimizer
from ipusim.optim.formulas import trust_ratio
from ipusim.optim.step import Step
from ipusim.optim.values import Bounds, Number, hyper


@optimizer
class Lamb(Adam):
    """AdamW, with each weight's step scaled by min(|weight|, max_weight_norm) / |direction|.

    The step is about `lr` times the weight's norm, so in half it shows stochastic rounding's noise the most.
    """

    eps: Number = hyper(1e-6, Bounds.POSITIVE, "adamEps")
    _: KW_ONLY
    decoupled_weight_decay: bool = True
    max_weight_norm: Number = hyper(10, scalar="maxWeightNorm")

    def update(self, step: Step) -> None:
        direction = self.direction(step)
        step.weight -= self.lr * trust_ratio(step, direction, self.max_weight_norm) * direction

"""PopART's three optimisers, with its modes, its defaults and its rounding."""

import warnings
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ipusim import ops, optim
from ipusim.dtypes import FLOAT, HALF
from ipusim.errors import Error, SimulationWarning
from ipusim.ir import Value
from ipusim.ops.combos import ComboKind
from ipusim.optim import Bounds, Step, hyper
from ipusim.optim.formulas import bias_correction, trust_ratio
from ipusim.optim.values import ONE, Number
from ipusim.popart.enums import AdamMode, AdaptiveMode


class SGDRule(optim.SGD):
    """Unlike PyTorch's, it dampens every step, and rounds two of its factors to the weight's dtype."""

    lr: Number = hyper(0.1, Bounds.RATE)
    _: KW_ONLY
    velocity_scaling: Number = hyper(1, Bounds.POSITIVE)

    def update(self, step: Step) -> None:
        h, undamped = step.hypers, 1 - step.hypers["dampening"]
        if not self.momentum:
            _warn_of_lost_decay(step, 1 - h["lr"].value * undamped.value * h["weight_decay"].value)
            self._without_velocity(step, undamped, step.dtype)
        elif self.separate_accumulator:
            self._with_separate_velocity(step)
        else:
            self._with_accumulating_velocity(step, h["velocity_scaling"], step.dtype)

    def _with_separate_velocity(self, step: Step) -> None:
        step.decompose_as(ComboKind.SGD2)
        h, w = step.hypers, step.weight
        undamped, scaling = 1 - h["dampening"], h["velocity_scaling"]
        rate = step.scalar("scaledLearningRate2", h["lr"] / scaling)
        decay = step.scalar("scaledWeightDecay1", undamped * h["weight_decay"] * scaling)
        taken = step.scalar("dampeningScaleFactor2", undamped * scaling * step.batching.unscale)
        momentum = step.scalar("scaledMomentum2", h["momentum"], step.dtype)
        velocity = direction = step.state("Accl1")
        velocity.assign(momentum * velocity + decay * w)
        velocity.add(step.collected, taken)
        if self.nesterov:
            direction = step.keep(momentum * velocity + taken * step.collected + decay * w, like=velocity)
        w.apply(ops.SGD2VarUpdate, direction, slr=rate)

    def resumed(self, state: dict[str, Value], weight: Value) -> dict[str, Value]:
        """PopART takes a velocity as it finds it."""
        return state


def _warn_of_lost_decay(step: Step, factor: float) -> None:
    if step.dtype == HALF and np.array(factor, HALF).item() == 1 != factor:
        warnings.warn(
            f"weight decay has no effect on half weights: 1 - lr * weight_decay = {factor:.7g} "
            "rounds to 1; raise it above 2**-12, or use momentum",
            SimulationWarning,
            stacklevel=1,
        )


class AdamRule(optim.Optimizer):
    combo = ComboKind.ADAM

    lr: Number = hyper(0.1, Bounds.RATE, "learningRate")
    weight_decay: Number = hyper(0, scalar="weightDecay")
    beta1: Number = hyper(0.9, Bounds.BELOW_ONE, "adamBeta1")
    beta2: Number = hyper(0.999, Bounds.BELOW_ONE, "adamBeta2")
    eps: Number = hyper(1e-6, Bounds.POSITIVE, "adamEps")
    max_weight_norm: Number = hyper(10, scalar="maxWeightNorm")
    mode: AdamMode = AdamMode.Adam
    decoupled: bool = True
    scaled_state: bool = False  # the moments keep the loss scale, so that they can be half

    @property
    def family(self) -> str:
        return "Scaled" * self.scaled_state + ("AdaMax" if self.mode is AdamMode.AdaMax else "Adam")

    def update(self, step: Step) -> None:
        batching, is_adamax = step.batching, self.mode is AdamMode.AdaMax
        kept, removed = (batching.loss_scale, ONE) if self.scaled_state else (ONE, batching.loss_scale)
        unscale = step.scalar("adamGradientScaling", ONE / (removed * batching.terms))
        scale = step.scalar("lossScaling", kept)
        g, decay = _with_decay(step, unscale, self.weight_decay, self.decoupled, scale)

        m, v = step.state("Accl1"), step.state("Accl2")
        previous = step.state("PreviousLossScale", 1.0, scalar=True)
        ratio = 1 if kept.const else scale / previous  # the moments follow a changed scale
        m.assign(self.beta1 * (ratio * m) + (1 - self.beta1) * g)
        if is_adamax:
            v.assign(np.maximum(self.beta2 * (ratio * v), abs(g)))
        else:
            v.assign(self.beta2 * (ratio * ratio * v) + (1 - self.beta2) * g * g)
        if not kept.const:
            previous.apply(ops.CopyVarUpdate, scale)

        mean, spread = m, v if is_adamax else np.sqrt(v)
        if self.mode not in (AdamMode.AdamNoBias, AdamMode.LambNoBias):
            steps = step.state("Step", scalar=True)
            steps.add(1)
            mean = m * (1 / bias_correction(self.beta1, steps))
            spread = spread if is_adamax else spread * (1 / np.sqrt(bias_correction(self.beta2, steps)))
        direction = step.keep(mean / (spread + scale * self.eps) + decay * step.weight, "AdamUpdater", like=m)
        limit = self.max_weight_norm if self.mode in (AdamMode.Lamb, AdamMode.LambNoBias) else 0
        step.weight -= self.lr * trust_ratio(step, direction, limit) * direction


class AdaptiveRule(optim.Optimizer):
    """Unlike PyTorch's, every mode may have momentum, and a momentum of 0 still moves the velocity."""

    combo, unscale_name = ComboKind.ADAPTIVE, "adaptiveGradientScaling"

    lr: Number = hyper(0.01, Bounds.RATE, "learningRate")
    weight_decay: Number = hyper(0, scalar="weightDecay")
    alpha: Number = hyper(0.99, Bounds.UP_TO_ONE, "adaptiveAlpha")
    momentum: Number = hyper(0, scalar="adaptiveMomentum")
    eps: Number = hyper(1e-6, Bounds.POSITIVE, "adaptiveEps")
    mode: AdaptiveMode = AdaptiveMode.RMSProp
    decoupled: bool = True
    tf_variant: bool = False

    @property
    def family(self) -> str:
        return self.mode.name + "TF" * self.tf_variant

    def check(self) -> None:
        if self.tf_variant and self.mode not in (AdaptiveMode.RMSProp, AdaptiveMode.CenteredRMSProp):
            raise Error(f"only RMSProp has a TF variant, not {self.mode.name}")

    def update(self, step: Step) -> None:
        g, decay = _with_decay(step, step.unscale, self.weight_decay, self.decoupled)
        direction = self._direction(step, g)
        lr_in_updater = bool(self.tf_variant and self.momentum)
        early_lr, late_lr = (self.lr, 1.0) if lr_in_updater else (1.0, self.lr)
        if self.momentum:
            velocity = step.state("Accl3", dtype=None)
            velocity.assign(self.momentum * velocity + early_lr * direction)
            direction = velocity
        step.weight.apply(ops.ScaledVarUpdate, direction, lr=late_lr, wd=decay, lr_in_updater=lr_in_updater)

    def _direction(self, step: Step, g: Any) -> Any:
        old, new = (1, 1) if self.mode is AdaptiveMode.AdaGrad else (self.alpha, 1 - self.alpha)
        squares, second = step.state("Accl1", float(self.tf_variant)), step.state("Accl2")
        squares.assign(old * squares + new * g * g)
        if self.mode is AdaptiveMode.AdaDelta:
            direction = g * np.sqrt(second + self.eps) / np.sqrt(squares + self.eps)
            direction = step.keep(direction, "AdaptiveUpdater", like=squares)
            second.assign(old * second + new * direction * direction)
            return direction
        variance = squares
        if self.mode is AdaptiveMode.CenteredRMSProp:
            second.assign(old * second + new * g)
            variance = squares - second * second
        spread = np.sqrt(variance + self.eps) if self.tf_variant else np.sqrt(variance) + self.eps
        return step.keep(g / spread, "AdaptiveUpdater", like=squares)


def _with_decay(step: Step, unscale: Any, decay: Any, decoupled: bool, scale: Any = 1.0) -> tuple[Any, Any]:
    """The gradient, times `scale`, and the decay that is left for the step itself.

    A half gradient is widened only for moments that are float and unscaled.
    """
    collected = step.collected
    if decoupled or not decay:
        return unscale * collected, decay
    in_float = all(step.batching.handling.dtypes.get(name, FLOAT) == FLOAT for name in ("Accl1", "Accl2"))
    if step.collected_dtype == HALF and in_float and isinstance(scale, float) and scale == 1:
        collected = step.keep(collected)
    return step.keep(unscale * collected + scale * decay * step.weight, like=collected), 0.0

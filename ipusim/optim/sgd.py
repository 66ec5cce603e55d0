"""SGD, in the three forms that PopART calls SGD0, SGD1 and SGD2.

The host folds the hyper-parameters and the loss scale into a few scalars, so most stages are a scaled add.
"""

from dataclasses import KW_ONLY, replace
from functools import partial

import numpy as np

from ipusim import ops
from ipusim.dtypes import DOUBLE, FLOAT, Array, DType
from ipusim.errors import Error
from ipusim.ir import Data, Type, Value
from ipusim.ops.combos import ComboKind
from ipusim.optim.base import Optimizer, optimizer
from ipusim.optim.batching import Averaging
from ipusim.optim.formulas import with_momentum
from ipusim.optim.step import Step
from ipusim.optim.values import ONE, Bounds, Hyper, Number, hyper


@optimizer
class SGD(Optimizer):
    """As in PyTorch. With `separate_accumulator=False` the velocity doubles as the gradient accumulator.

    That saves memory, but every step is dampened, and a new momentum, decay or weight acts an update late.
    """

    lr: Number = hyper(1e-3, Bounds.RATE)
    momentum: Number = hyper(0)
    dampening: Number = hyper(0)
    weight_decay: Number = hyper(0)
    nesterov: bool = False
    _: KW_ONLY
    separate_accumulator: bool = True

    @property
    def family(self) -> str:
        return "SGD"

    def check(self) -> None:
        if self.nesterov and Hyper.of("dampening", self.dampening).value:
            raise Error("Nesterov momentum needs a dampening of 0")

    def update(self, step: Step) -> None:
        if not self.momentum:
            self._without_velocity(step)
        elif self.separate_accumulator:
            self._with_separate_velocity(step)
        else:
            self._with_accumulating_velocity(step)

    def _without_velocity(self, step: Step, undamped: Hyper = ONE, decay_type: DType | None = None) -> None:
        step.decompose_as(ComboKind.SGD0)
        lr = step.hypers["lr"] * undamped
        rate = step.scalar("scaledLearningRate0", lr * step.batching.unscale)
        kept = step.scalar("weightDecayScaleFactor0", 1 - lr * step.hypers["weight_decay"], decay_type)
        step.weight.apply(ops.SGD0VarUpdate, step.collected, slr0=rate, wdsf0=kept)

    def _with_separate_velocity(self, step: Step) -> None:
        step.decompose_as(ComboKind.SGD2)
        rate = step.scalar("scaledLearningRate2", step.hypers["lr"])
        decay = step.scalar("scaledWeightDecay1", step.hypers["weight_decay"])
        unscale = step.scalar("dampeningScaleFactor2", step.batching.unscale)
        momentum = step.scalar("scaledMomentum2", step.hypers["momentum"])
        dampening = step.scalar("sgdDampening", step.hypers["dampening"])
        velocity = step.state("Accl1", dtype=self.velocity_type)
        g = unscale * step.collected + decay * step.weight
        direction = with_momentum(step, velocity, g, momentum, dampening, self.nesterov)
        step.weight.apply(ops.SGD2VarUpdate, direction, slr=rate)

    def _with_accumulating_velocity(
        self, step: Step, scaling: Hyper = ONE, momentum_type: DType | None = None
    ) -> None:
        """Between updates it holds `scaling * (momentum * v + decay * w)`, ready for the next gradients."""
        step.decompose_as(ComboKind.SGD1)
        h, batching, w = step.hypers, step.batching, step.weight
        is_direct = not (self.nesterov or batching.inspected)  # those need the gradient apart
        copies = batching.replicas if is_direct and batching.accumulates else 1  # in the sum over replicas
        unscale = batching.unscale
        if is_direct:
            is_sum = batching.handling.averaging is Averaging.SUM
            terms = 1 if is_sum else batching.accumulation * batching.replicas
            unscale = ONE * copies / (batching.loss_scale * terms)
        undamped = 1 - h["dampening"]
        scaled_decay = undamped * h["weight_decay"] * scaling
        rate = step.scalar("scaledLearningRate1", h["lr"] / (scaling * copies))
        decay = step.scalar("scaledWeightDecay1", scaled_decay)
        taken = step.scalar("dampeningScaleFactor1", undamped * scaling * unscale)
        momentum = step.scalar("scaledMomentum1", h["momentum"] / copies, momentum_type)

        initial = partial(_prepared, 0.0, scaled_decay.value, np.zeros(())) if decay else 0.0
        velocity = direction = step.state("Accl", initial, self.velocity_type)
        if is_direct:
            step.accumulate_in(velocity, taken)
        else:
            velocity.add(step.collected, taken, "AcclIntoUpdate")
        if self.nesterov:
            direction = step.keep(momentum * velocity + taken * step.collected + decay * w, like=velocity)
        w.apply(ops.SGD1VarUpdate, direction, slr=rate)
        velocity.assign(momentum * velocity + decay * w, "AcclOutOfAcclUpdate")

    def resumed(self, state: dict[str, Value], weight: Value) -> dict[str, Value]:
        """Convert the velocity of the other `separate_accumulator`.

        Accl = momentum * Accl1 + (1 - dampening) * weight_decay * w, so the hyper-parameters must be those of
        the last update before the checkpoint.
        """
        own, other = ("Accl1", "Accl") if self.separate_accumulator else ("Accl", "Accl1")
        state, saved = dict(state), state.get(other)
        if self.momentum and saved and saved.data and weight.data and saved.shape == weight.shape:
            h = {name: Hyper.of(name, x).value for name, x in self.hyperparameters.items()}
            convert = _unprepared if self.separate_accumulator else _prepared
            factors = h["momentum"], (1 - h["dampening"]) * h["weight_decay"]
            data = Data(partial(convert, *factors), saved.data, weight.data, deferred=True)
            state[own] = replace(state.pop(other), data=data)
        if "Accl1" in state and "Step" not in state:  # the undamped first step has been taken
            state["Step"] = replace(state["Accl1"], type=Type(FLOAT, ()), data=Data.of(np.ones((), FLOAT)))
        return state


def _prepared(momentum: float, decay: float, velocity: Array, w: Array) -> Array:
    return np.asarray(momentum * velocity.astype(DOUBLE) + decay * w.astype(DOUBLE))


def _unprepared(momentum: float, decay: float, velocity: Array, w: Array) -> Array:
    return (velocity.astype(DOUBLE) - decay * w.astype(DOUBLE)) / momentum if momentum else np.zeros_like(w)

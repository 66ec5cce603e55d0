"""The parts of an update that several optimisers have."""

import math
from typing import Any

import numpy as np

from ipusim.dtypes import HALF
from ipusim.kernels.trace import Traced
from ipusim.optim.step import Step


def with_decay(step: Step, weight_decay: Any, decoupled: bool) -> tuple[Any, Any]:
    """The gradient, and the decay that is left for the step itself."""
    if decoupled or not weight_decay:
        return step.gradient, weight_decay
    collected = step.keep(step.collected) if step.collected_dtype == HALF else step.collected
    return step.keep(step.unscale * collected + weight_decay * step.weight, like=collected), 0.0


def with_momentum(
    step: Step, velocity: Any, g: Any, momentum: Any, dampening: Any = 0.0, nesterov: bool = False
) -> Any:
    """Move the velocity as PyTorch does, and return the direction of the step.

    The first step is not dampened. Under a momentum of 0 the velocity rests, and the direction is `g`.
    """
    kept, taken, may_be_zero = momentum, 1, isinstance(momentum, Traced)
    steps = step.state("Step", scalar=True)
    if dampening:
        taken = 1 - dampening * np.minimum(steps, 1)
    if may_be_zero:
        kept, taken = np.where(momentum == 0, 1, momentum), taken * np.sign(momentum)
    velocity.assign(kept * velocity + taken * g)
    if dampening:
        steps.add(np.sign(momentum))
    if nesterov:
        return step.keep(g + momentum * velocity, like=velocity)
    return step.keep(np.where(momentum == 0, g, velocity), like=velocity) if may_be_zero else velocity


def bias_correction(beta: Any, steps: Any) -> Any:
    """1 - beta**steps, in a form that keeps its precision when beta is near 1."""
    return -np.expm1(steps * (np.log(beta) if beta else -math.inf))


def trust_ratio(step: Step, direction: Any, max_weight_norm: Any) -> Any:
    """LAMB's factor, which makes the direction as long as the weight. A limit of 0 turns it off."""
    if not max_weight_norm:
        return 1
    weight_norm = np.minimum(step.norm(step.weight, "LambR1Sq"), max_weight_norm)
    step_norm = step.norm(direction, "LambR2Sq")
    return np.where((weight_norm == 0) | (step_norm == 0), 1, weight_norm / step_norm)

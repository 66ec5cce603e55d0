"""How gradients reach an update. It is the same for every optimiser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from ipusim.dtypes import DType
from ipusim.optim.values import ONE, Hyper
from ipusim.passes.training.clipping import ClipGroup


class Averaging(Enum):
    """How the gradients of the micro-batches and replicas of an update are combined."""

    SUM = "Sum"
    POST = "Post"  # summed, and divided by the optimiser's scalars
    RUNNING = "Running"  # a running mean, which cannot overflow


@dataclass(frozen=True)
class Handling:
    """The finer choices, for a front end that has conventions of its own."""

    averaging: Averaging = Averaging.POST
    dtypes: Mapping[str, DType | None] = field(default_factory=dict)  # of state, by name; None: the weight's
    accum_type: DType | None = None  # None leaves it to `float_accumulators`
    clip_groups: Sequence[ClipGroup] = ()
    delay_updates: bool = True  # until the backward pass has nothing else to do
    accumulate_early: bool = True  # in spite of that, so that gradients are not kept
    always_accumulate: bool = False  # even a single micro-batch


@dataclass(frozen=True)
class Batching:
    """What an update's gradient is made of, and how its state is stored."""

    accumulation: int = 1
    replicas: int = 1
    loss_scale: Hyper = ONE
    inspected: bool = False  # clipping or loss scaling looks at it before the optimiser does
    handling: Handling = field(default_factory=Handling)
    state_dtype: DType | None = None  # of all state with a weight's shape; None leaves it to the optimiser

    @property
    def accumulates(self) -> bool:
        return self.accumulation > 1 or self.handling.always_accumulate

    @property
    def terms(self) -> int:
        """The number by which the collected gradient is still to be divided."""
        return self.accumulation * self.replicas if self.handling.averaging is Averaging.POST else 1

    @property
    def unscale(self) -> Hyper:
        """Turns the collected gradient into the true one."""
        return ONE / (self.loss_scale * self.terms)

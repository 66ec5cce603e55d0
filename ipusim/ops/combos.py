"""The whole update of one weight as one op, from autodiff until a decomposition takes it apart.

A combo says how its gradient is collected, and holds the recipe that follows. A recipe is traced once from an
optimiser's `update`, and serves every weight with the same dtype and hyper-parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar, NamedTuple

from ipusim.dtypes import Array, DType
from ipusim.ir import Op, ShapeError, Type, op


class ComboKind(Enum):
    """Names a combo and the pass that takes it apart, as in SGD0Combo and SGD0Decompose."""

    SGD0 = "SGD0"
    SGD1 = "SGD1"
    SGD2 = "SGD2"
    ADAM = "Adam"
    ADAPTIVE = "Adaptive"
    OTHER = "Optimizer"


@dataclass(frozen=True, eq=False)
class Slot:
    """Stands for a value in a recipe. It has the weight's shape, unless it is a scalar."""

    dtype: DType
    is_scalar: bool


@dataclass(frozen=True, eq=False)
class StateSlot(Slot):
    """A variable of the weight's own, before the update."""

    name: str
    initial: float | Callable[[Array], Array]  # a function is given the initial weight


@dataclass(frozen=True, eq=False)
class ScalarSlot(Slot):
    """A variable that the host writes, and that weights share."""

    name: str
    value: float
    power: int  # of an automatic loss scale, which `value` leaves out and the device supplies


@dataclass(frozen=True, eq=False)
class ConstantSlot(Slot):
    value: float


class Stage(NamedTuple):
    """A node to be."""

    op: Op
    inputs: tuple[Slot, ...]
    output: Slot
    role: str  # ends the node's name
    name: str = ""  # starts the output's, for a user to anchor


@dataclass(frozen=True, eq=False)
class Recipe:
    kind: ComboKind
    weight: Slot
    gradient: Slot  # of a whole update
    updated: Slot  # the weight at the end
    scalars: tuple[ScalarSlot, ...]
    states: tuple[StateSlot, ...]
    stages: tuple[Stage, ...]
    accumulation: Stage | None = None  # adds each micro-batch's gradient to state, to spare an accumulator


class OptimizerReduction(Enum):
    """Which tensor is summed over the replicas."""

    NONE = "None"
    GRADIENT = "GradReduce"
    ACCUMULATOR = "AccumReduce"
    VELOCITY = "AcclReduce"


@op
class Combo(Op):
    """Of the weight, one micro-batch's gradient, the recipe's scalars and, if it is guarded, a bool."""

    updates: ClassVar[int | None] = 0
    recipe: Recipe = field(repr=False)
    guarded: bool = False  # it changes nothing unless that bool is true
    accumulate: bool = False
    accum_type: DType | None = None  # None follows the weight
    accumulate_early: bool = False  # as soon as the gradient exists, even though updates are delayed
    running_mean: bool = False
    reduction: OptimizerReduction = OptimizerReduction.NONE
    replicas: int = 1

    @property
    def type(self) -> str:
        return f"{self.recipe.kind.value}Combo"

    def infer(self, weight: Type, gradient: Type, *scalars: Type) -> Type:
        if weight.shape != gradient.shape or any(x.rank for x in scalars):
            raise ShapeError(f"cannot update {weight} with {gradient} and the scalars {list(scalars)}")
        return weight

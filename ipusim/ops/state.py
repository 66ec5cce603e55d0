"""Element-wise formulas with optimiser scalars, most of which write a variable in place."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from ipusim.dtypes import DOUBLE, FLOAT, Array, DType, is_float
from ipusim.ir import Builder, Node, Op, ShapeError, Tag, Type, Value, op
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.trace import trace
from ipusim.ops.elementwise import Map


class Operand(Enum):
    TENSOR = "tensor"

    def __repr__(self) -> str:
        return self.value


TENSOR = Operand.TENSOR
Scalar: TypeAlias = float | Operand
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class WithScalars(Op):
    """Each field of type `Scalar` is a number, baked into the op, or `TENSOR` for a rank-0 input.

    Those inputs follow the op's own, in the order of the fields. A guarded op has one more, a bool, and
    writes nothing where that is false.
    """

    guarded: bool = False

    @classmethod
    def add_to(
        cls,
        b: Builder,
        *inputs: Value,
        output: str | Tag | Value,
        guard: Value | None = None,
        **attributes: Any,
    ) -> Node:
        """Build a node. Scalars are given as numbers or as values."""
        tensors = {f.name: x for f in fields(cls) if isinstance(x := attributes.get(f.name), Value)}
        made = cls(guarded=guard is not None, **(attributes | dict.fromkeys(tensors, TENSOR)))
        return b.node(made, *inputs, *tensors.values(), *filter(None, [guard]), outputs=[output])

    def split(self, inputs: Sequence[T]) -> tuple[list[T], dict[str, T | float], T | None]:
        """The op's own inputs, its scalars by name, and its guard."""
        own = list(inputs)
        guard = own.pop() if self.guarded else None
        scalars: dict[str, T | float] = {}
        for field in reversed(fields(self)):
            if field.type == Scalar:
                setting = getattr(self, field.name)
                scalars[field.name] = own.pop() if setting is TENSOR else setting
        return own, scalars, guard


class Formula(WithScalars):
    """One pass over memory, in float arithmetic that is rounded once. A subclass needs no Opx.

    The result has the dtype of the first input.
    """

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        """Written with NumPy's operators. A const scalar arrives as a Python number."""
        raise NotImplementedError

    def expression(self, dtypes: Sequence[DType]) -> Expr:
        wide = DOUBLE if DOUBLE in dtypes else FLOAT

        def function(*inputs: Any) -> Any:
            own, scalars, guard = self.split([x.astype(wide) if is_float(x.dtype) else x for x in inputs])
            result = self.compute(*own, **scalars)
            return result if guard is None else np.where(guard, result, own[0])

        return expr.cast(trace(function, dtypes), dtypes[0])

    def infer(self, *inputs: Type) -> Type:
        result = Map(self.expression([x.dtype for x in inputs])).infer(*inputs)
        if result != inputs[0]:
            raise ShapeError(f"the result must be {inputs[0]}, not {result}")
        return result

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(Map(self.expression([x.dtype for x in inputs])).reference(*inputs))


class Update(Formula):
    """A formula whose result replaces the contents of its first input."""

    updates: ClassVar[int | None] = 0


def times(factor: Any, x: Any) -> Any:
    """Spares the multiplication by a const 1."""
    return x if is_const(factor, 1) else factor * x


def is_const(scalar: object, number: float) -> bool:
    return isinstance(scalar, int | float) and scalar == number


@op
class RunningAverage(Update):
    """Of a running statistic and this batch's. It is dropped from a graph that is not trained."""

    momentum: float

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        old, new = inputs
        return old * self.momentum + new * (1 - self.momentum)


class Accumulation(Enum):
    ADD = "Add"
    MEAN = "Mean"  # a third input counts the terms so far
    ADD_SQUARE = "AddSquare"
    DECAY_ADD = "DecayAdd"
    MOVING_AVERAGE = "MovingAverage"
    MOVING_AVERAGE_SQUARE = "MovingAverageSquare"
    INFINITY = "Infinity"


@op
class Accumulate(Update):
    """Fold `scale` times the second input into `rescale` times the first. `factor` weighs the past."""

    kind: Accumulation
    factor: Scalar = 1.0
    scale: Scalar = 1.0
    rescale: Scalar = 1.0

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        old = times(scalars["rescale"], inputs[0])
        x = times(scalars["scale"], inputs[1])
        factor = scalars["factor"]
        match self.kind:
            case Accumulation.ADD:
                return old + x
            case Accumulation.MEAN:
                share = 1 / (inputs[2] + 1)
                return (1 - share) * old + share * x
            case Accumulation.ADD_SQUARE:
                return old + x * x
            case Accumulation.DECAY_ADD:
                return factor * old + x
            case Accumulation.MOVING_AVERAGE:
                return factor * old + (1 - factor) * x
            case Accumulation.MOVING_AVERAGE_SQUARE:
                return factor * old + (1 - factor) * x * x
            case Accumulation.INFINITY:
                return np.maximum(factor * old, abs(x))


@op
class AccumulatorZero(Update):
    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        return 0.0


@op
class CopyVarUpdate(Update):
    """The first input takes the value of the second."""

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        return inputs[1]


@op
class LossScaleUpdate(Update):
    """Of the scale, whether it is due, and whether to lower it. It stays a normal number of its dtype."""

    low: float
    high: float

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        scale, due, lower = inputs
        moved = np.where(lower, scale * 0.5, scale * 2)
        return np.where(due & (moved >= self.low) & (moved <= self.high), moved, scale)

"""Element-wise formulas with optimiser scalars, most of which write a variable in place."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum
from functools import lru_cache
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np

from ipusim.dtypes import DOUBLE, FLOAT, Array, DType, is_float
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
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
    def taking(cls, **attributes: Any) -> tuple[Self, list[Any]]:
        """The op, and the scalars that it takes as inputs: those that were not given as numbers."""
        given = ((name, attributes.get(name, 0.0)) for name in _scalar_fields(cls))
        tensors = {name: x for name, x in given if not isinstance(x, int | float)}
        attributes |= dict.fromkeys(tensors, TENSOR)
        return cls(**attributes), list(tensors.values())

    def split(self, inputs: Sequence[T]) -> tuple[list[T], dict[str, T | float], T | None]:
        """The op's own inputs, its scalars by name, and its guard."""
        own = list(inputs)
        guard = own.pop() if self.guarded else None
        scalars: dict[str, T | float] = {}
        for name in reversed(_scalar_fields(type(self))):
            setting = getattr(self, name)
            scalars[name] = own.pop() if setting is TENSOR else setting
        return own, scalars, guard


def _scalar_fields(cls: type[WithScalars]) -> tuple[str, ...]:
    return tuple(each.name for each in fields(cls) if each.type == Scalar)


class Formula(WithScalars):
    """One pass over memory, in float arithmetic that is rounded once. A subclass needs no Opx.

    The result has the dtype of the first input. Equal ops on equal types are traced once.
    """

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        """Written with NumPy's operators. A const scalar arrives as a Python number."""
        raise NotImplementedError

    def unguarded(self, dtypes: Sequence[DType]) -> Expr:
        """Of the inputs other than the guard."""
        return _traced(self, tuple(dtypes))

    def expression(self, dtypes: Sequence[DType]) -> Expr:
        if not self.guarded:
            return self.unguarded(dtypes)
        first, guard = (expr.placeholder(i, dtypes[i]) for i in (0, len(dtypes) - 1))
        return expr.where(guard, self.unguarded(dtypes[:-1]), first)

    def infer(self, *inputs: Type) -> Type:
        return _inferred(self, inputs)

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(Map(self.expression([x.dtype for x in inputs])).reference(*inputs))


@lru_cache(1024)
def _traced(op: Formula, dtypes: tuple[DType, ...]) -> Expr:
    wide = DOUBLE if DOUBLE in dtypes else FLOAT

    def function(*inputs: Any) -> Any:
        widened = [x.astype(wide) if is_float(x.dtype) else x for x in inputs]
        own, scalars, _ = replace(op, guarded=False).split(widened)
        return op.compute(*own, **scalars)

    return expr.cast(trace(function, dtypes), dtypes[0])


@lru_cache(4096)
def _inferred(op: Formula, inputs: tuple[Type, ...]) -> Type:
    result = Map(op.expression([x.dtype for x in inputs])).infer(*inputs)
    if op.updates is not None and result != inputs[0]:
        raise ShapeError(f"the result must be {inputs[0]}, not {result}")
    return result


class Update(Formula):
    """A formula whose result replaces the contents of its first input."""

    updates: ClassVar[int | None] = 0


def times(factor: Any, x: Any) -> Any:
    """Spares the multiplication by a const 1."""
    return x if is_const(factor, 1) else factor * x


def is_const(scalar: object, number: float) -> bool:
    return isinstance(scalar, int | float) and scalar == number


@op
class RunningAverage(Formula):
    """Of a running statistic and this batch's. Written into the statistic, it is rounded as an update is."""

    momentum: float

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        old, new = inputs
        return old * self.momentum + new * (1 - self.momentum)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[None]:
        return [None, None]


class Accumulation(Enum):
    ADD = "Add"
    MEAN = "Mean"  # a third input counts the terms so far


@op
class Accumulate(Update):
    """Fold `scale` times the second input into the first."""

    kind: Accumulation
    scale: Scalar = 1.0

    def compute(self, *inputs: Any, **scalars: Any) -> Any:
        old, x = inputs[0], times(scalars["scale"], inputs[1])
        if self.kind is Accumulation.ADD:
            return old + x
        share = 1 / (inputs[2] + 1)
        return (1 - share) * old + share * x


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

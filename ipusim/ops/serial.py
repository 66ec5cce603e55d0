"""Products and look-ups that run in pieces, one after another. They appear after autodiff."""

from dataclasses import field
from typing import ClassVar

from ipusim.ir import Op, ShapeError, Type, op
from ipusim.ops.gather import Gather, ScatterAdd
from ipusim.ops.linear import MatMul


@op
class SerialMatMul(MatMul):
    """The longest of M, K and N is divided."""

    pieces: int = field(kw_only=True)


@op
class SerialGather(Gather):
    """The table's rows are divided."""

    pieces: int


@op
class SerialScatterAdd(ScatterAdd):
    pieces: int


@op
class AccumulateRows(SerialScatterAdd):
    updates: ClassVar[int | None] = 0


@op
class AccumulateProduct(Op):
    """Add the product of the other two inputs to the first, without ever holding all of it."""

    updates: ClassVar[int | None] = 0
    pieces: int

    def infer(self, total: Type, a: Type, b: Type) -> Type:
        if (product := MatMul().infer(a, b)).size != total.size:
            raise ShapeError(f"cannot add {product} to {total}")
        return total

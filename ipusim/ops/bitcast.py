"""The same bits, taken for another dtype."""

from ipusim.dtypes import Array, DType
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op


@op
class Bitcast(Op):
    to: DType

    def infer(self, x: Type) -> Type:
        if x.dtype.itemsize != self.to.itemsize:
            raise ShapeError(f"the elements of {x} are not as wide as {self.to}")
        return x.with_dtype(self.to)

    def reference(self, x: Array) -> Array:
        return x.view(self.to)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[None]:
        return [None]

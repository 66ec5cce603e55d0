"""Work that runs a few rows at a time. It appears after autodiff."""

from ipusim.dtypes import Array
from ipusim.ir import Op, Type, op
from ipusim.ops.regions import Scan


@op
class InPieces(Op):
    """A loop that the compiler made, with a trip for each piece.

    Its body is finished and belongs to no IPU, so it is no region: passes see one ordinary op, and the
    layers that share a body can share a function.
    """

    loop: Scan

    def infer(self, *operands: Type) -> list[Type]:
        return self.loop.infer(*operands)

    def reference(self, *operands: Array) -> list[Array]:
        return self.loop.reference(*operands)

"""The discrete Fourier transform."""

from ipusim.dtypes import Array, is_float
from ipusim.ir import Builder, Node, Op, ShapeError, Type, Value, op
from ipusim.kernels.fourier import transform
from ipusim.ops.elementwise import Mul
from ipusim.ops.rules import widened


@op
class Fft(Op):
    """Along axis n of [..., n, 2], which holds real and imaginary parts. The inverse divides by n."""

    inverse: bool = False

    def infer(self, x: Type) -> Type:
        if x.rank < 2 or x.shape[-1] != 2 or not x.shape[-2] or not is_float(x.dtype):
            raise ShapeError(f"{x} is not a complex signal")
        return x

    def reference(self, x: Array) -> Array:
        return transform(widened(x), self.inverse).astype(x.dtype)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value]:
        length = dy.shape[-2]
        return [b(Mul(), b(Fft(not self.inverse), dy), 1 / length if self.inverse else length)]

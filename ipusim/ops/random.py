"""Randomness. It is a pure function of a key, so a recomputed op and a gradient see the same bits."""

import numpy as np

from ipusim.dtypes import UINT32, Array
from ipusim.ir import Builder, Node, Op, Type, Value, op
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.elementwise import Elementwise


@op
class RandomKey(Op):
    """A uint32 that differs with the seed, the micro-batch, the replica and `salt`.

    It stands in for that until the pass RandomSetup derives it from a `NextRandomSeed`.
    """

    salt: int

    def infer(self) -> Type:
        return Type(UINT32, ())

    def reference(self) -> Array:
        """The reference knows no seed and no micro-batch."""
        return np.array(self.salt, UINT32)


@op
class NextRandomSeed(Op):
    """Of a count of micro-batches: the next count, and this micro-batch's seed on this replica."""

    updates = 0
    seed: int

    def infer(self, count: Type) -> tuple[Type, Type]:
        return count, Type(UINT32, ())

    def reference(self, count: Array) -> tuple[Array, Array]:
        """On the first replica."""
        return count + 1, np.random.SeedSequence([count.item(), 0, self.seed]).generate_state(1).reshape(())


@op
class Dropout(Elementwise):
    """Of x and a key: zero a share `ratio` of the elements, and scale the rest to keep the mean."""

    ratio: float

    def keeps(self, key: Expr) -> Expr:
        return expr.apply("greater_equal", expr.uniform(key), self.ratio)

    def formula(self, *operands: Expr) -> Expr:
        x, key = operands
        return expr.where(self.keeps(key), expr.apply("multiply", x, 1 / (1 - self.ratio)), 0.0)

    def grad(self, b: Builder, node: Node, dy: Value) -> list[Value | None]:
        return [b(self, dy, node.inputs[1]), None]


@op
class Perturb(Elementwise):
    """Of logits, a temperature and a key: add noise, so that the greatest is a sample of their softmax.

    The noise is Gumbel's. In half, its tail would be too short for a large vocabulary.
    """

    needs_float = True

    def formula(self, *operands: Expr) -> Expr:
        logits, temperature, key = operands
        waiting = expr.apply("negative", expr.apply("log", expr.apply("subtract", 1.0, expr.uniform(key))))
        noise = expr.apply("log", expr.apply("maximum", waiting, 2.0**-25))  # half of the draws' spacing
        scaled = expr.apply("multiply", temperature, expr.cast(noise, temperature.dtype))
        return expr.apply("subtract", logits, scaled)


@op
class ShapedDropout(Dropout):
    """Of x and uniform numbers that broadcast against it, so that whole slices are kept or dropped."""

    def keeps(self, draws: Expr) -> Expr:
        return expr.apply("greater_equal", draws, self.ratio)

"""Other ways to run products of a few rows, and the look-ups that share their weights. They come last."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

from ipusim.dtypes import Array
from ipusim.ir import Op, Type, op
from ipusim.ops.gather import Gather

T = TypeVar("T")


@op
class SideBySide(Op):
    """Products of one x, at once, each on its own tiles. It takes x, and then each part's other operands."""

    parts: tuple[Op, ...]
    counts: tuple[int, ...]  # of those operands

    def each(self, operands: Sequence[T]) -> Iterator[tuple[Op, list[T]]]:
        for part, (start, stop) in zip(self.parts, pairwise(accumulate(self.counts, initial=1)), strict=True):
            yield part, [operands[0], *operands[start:stop]]

    def infer(self, *operands: Type) -> list[Type]:
        return [y for part, own in self.each(operands) for y in part.output_types(own)]

    def reference(self, *operands: Array) -> list[Array]:
        return [y for part, own in self.each(operands) for y in part.output_arrays(own)]


@op
class GatherWhereHeld(Gather):
    """It leaves the table's layout to the other readers."""

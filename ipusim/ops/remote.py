"""Transfers between the tiles and streaming memory. A remote operand may be seen through views."""

from itertools import pairwise
from typing import ClassVar

from ipusim.dtypes import Shape
from ipusim.ir import Op, ShapeError, Type, op
from ipusim.ops.gather import Gather
from ipusim.ops.views import Slice


@op
class RemoteLoad(Op):
    """A copy on the tiles, in the layout that its first reader wants.

    A second operand is this IPU's own share, which has come to its I/O tiles already.
    """

    for_update: bool = False  # instead, in the layout that a weight shares with its state
    helpers: tuple[int, ...] = ()  # other IPUs, each of which loads a share and sends it on

    def infer(self, remote: Type, prefetched: Type | None = None) -> Type:
        if prefetched and prefetched != self.shares(remote.shape)[0].infer(remote):
            raise ShapeError(f"{prefetched} is not the first share of {remote}")
        return remote

    def shares(self, shape: Shape) -> list[Slice]:
        """This IPU's, and then the helpers'."""
        if not self.helpers:
            return [Slice(tuple(map(range, shape)))]
        axis, count = shape.index(max(shape)), 1 + len(self.helpers)
        cuts = (shape[axis] * number // count for number in range(count + 1))
        return [Slice.along(shape, axis, range(*span)) for span in pairwise(cuts)]


@op
class RemotePrefetch(Op):
    """A copy on the I/O tiles, which arrives while the other tiles compute."""

    def infer(self, remote: Type) -> Type:
        return remote


@op
class RemoteGather(Op):
    """Load only what a `Gather` would pick."""

    axis: int

    def infer(self, remote: Type, indices: Type) -> Type:
        return Gather(self.axis).infer(remote, indices)


@op
class RemoteStore(Op):
    updates: ClassVar[int | None] = 0

    def infer(self, remote: Type, x: Type) -> Type:
        if remote != x:
            raise ShapeError(f"cannot store {x} in {remote}")
        return remote

"""Transfers between the tiles and streaming memory. A remote operand may be seen through views."""

from typing import ClassVar

from ipusim.ir import Op, ShapeError, Type, op
from ipusim.ops.gather import Gather


@op
class RemoteLoad(Op):
    """A copy on the tiles, in the layout that its first reader wants."""

    for_update: bool = False  # instead, in the layout that a weight shares with its state

    def infer(self, remote: Type) -> Type:
        return remote


@op
class RemotePrefetch(Op):
    """A copy on the I/O tiles, which arrives while the other tiles compute."""

    def infer(self, remote: Type) -> Type:
        return remote


@op
class PrefetchedLoad(RemoteLoad):
    """A load that takes its contents from the I/O tiles."""

    def infer(self, remote: Type, prefetched: Type) -> Type:  # type: ignore[override]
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

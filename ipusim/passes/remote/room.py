"""How much may be loaded at once, and what a load can reach."""

from typing import NamedTuple

from ipusim import ops
from ipusim.ir import Graph, Value
from ipusim.ops.views import source_of
from ipusim.target import Target

_LOADED_SHARE = 1 / 8  # of the computing tiles' memory. It is more than any matrix of a 7B decoder's layer
_IO_SHARE = 0.7  # of the I/O tiles' memory; code and uneven tiles take the rest


class Room(NamedTuple):
    """Bytes on one IPU."""

    loaded: int  # for the weights of one node
    prefetched: int  # on the I/O tiles, beside the buffers of the host's streams

    @staticmethod
    def of(graph: Graph, target: Target, io_tiles: int) -> "Room":
        streamed = sum(x.type.bytes for x in (*graph.inputs, *graph.outputs.values()))
        return Room(
            int(_LOADED_SHARE * (target.tiles - io_tiles) * target.tile_bytes),
            max(int(_IO_SHARE * io_tiles * target.tile_bytes) - streamed, 0),
        )


def remote_source(x: Value) -> Value | None:
    """The remote value of which x is a part or a rearrangement, and which a load can therefore give as x."""
    source = source_of(x, ops.Identity | ops.Reshape | ops.Transpose | ops.Slice)
    return source if source.is_remote else None

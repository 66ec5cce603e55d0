"""Transfers to and from the host. With I/O tiles, they go through a buffer there."""

import numpy as np

from ipusim import tile
from ipusim.tile import Tensor


def load(g: tile.Graph, stream: tile.Stream, x: Tensor) -> None:
    if g.io_tiles and x.size:
        buffer = _buffer(g, stream)
        g.append(
            tile.StreamIn(stream, buffer), tile.Copy(buffer, x, "the input has arrived on the I/O tiles")
        )
    else:
        g.append(tile.StreamIn(stream, x))


def store(g: tile.Graph, x: Tensor, stream: tile.Stream) -> None:
    if g.io_tiles and x.size:
        buffer = _buffer(g, stream)
        g.append(tile.Copy(x, buffer, "the output leaves from the I/O tiles"), tile.StreamOut(buffer, stream))
    else:
        g.append(tile.StreamOut(x, stream))


def _buffer(g: tile.Graph, stream: tile.Stream) -> Tensor:
    """It has contents from the start, and so is always live, since the host uses it at any time."""
    with g.on_io_tiles():
        buffer = g.variable(
            stream.dtype, stream.shape, f"{stream.name}/io", initial=np.zeros((), stream.dtype)
        )
        g.layout(buffer)
    return buffer

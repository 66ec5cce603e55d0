"""Where each element of a tensor is: in which of its sources, on which tile, and at what rank there.

A tile keeps its elements of a variable in row-major order. Places are listed element by element, but only
until `csrc/blocks.cpp` has joined them into copy descriptors.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.kernels import _native
from ipusim.tile.boxes import Boxes
from ipusim.tile.layout import Layout
from ipusim.tile.tensor import Concatenation, Fill, Tensor, Variable

Leaf: TypeAlias = Variable | Fill

_DESCRIBED: WeakValueDictionary[Hashable, _native.Blocks] = WeakValueDictionary()


def blocks_of(tensor: Tensor, boxes: Boxes, tile_count: int) -> _native.Blocks:
    """Shared by the tensors that are laid out and viewed alike, as those of layers and replicas are."""
    key = _form(tensor, _numbered(tensor)), boxes, tile_count
    if (blocks := _DESCRIBED.get(key)) is None:
        blocks = described(places_of(tensor, tile_count), sources_of(tensor), boxes, tile_count)
        _DESCRIBED[key] = blocks
    return blocks


def described(places: Ints, sources: Sequence[object], boxes: Boxes, tile_count: int) -> _native.Blocks:
    fills = [isinstance(source, Fill) for source in sources]
    return _native.Blocks(places, fills, tile_count, boxes.tiles, np.hstack([boxes.low, boxes.high]))


def sources_of(tensor: Tensor) -> list[Leaf]:
    return list({id(leaf): leaf for leaf in _leaves(tensor)}.values())  # the fills 0.0 and -0.0 are equal


def places_of(tensor: Tensor, tile_count: int) -> Ints:
    numbers = _numbered(tensor)

    def lookup(source: Leaf) -> Array:
        first = numbers[id(source)] * tile_count << _native.RANK_BITS
        if isinstance(source, Fill):
            return np.broadcast_to(np.int64(first), source.shape)
        return _places(source.layout) + first if first else _places(source.layout)

    return np.asarray(tensor.gather(lookup))


def packed(tiles: Array) -> Ints:
    """The places of elements on these tiles, in a source that has no others. Negative ones stay so."""
    places = np.array(tiles, np.int64, order="C")
    _native.rank_on_tiles(places)
    return places


def tiles_of(places: Ints, tile_count: int) -> Ints:
    return (places >> _native.RANK_BITS) % tile_count


@lru_cache(8)
def _places(layout: Layout) -> Ints:
    places = layout.tiles.astype(np.int64, order="C")
    for axis, cuts in reversed(list(enumerate(layout.cuts))):  # whole rows are the fastest to repeat
        places = places.repeat(np.diff(cuts), axis)
    _native.rank_on_tiles(places)
    return places


def _leaves(tensor: Tensor) -> Iterator[Leaf]:
    if isinstance(tensor.source, Concatenation):
        for part in tensor.source.parts:
            yield from _leaves(part)
    else:
        yield tensor.source


def _numbered(tensor: Tensor) -> dict[int, int]:
    return {id(source): number for number, source in enumerate(sources_of(tensor))}


def _form(tensor: Tensor, numbers: dict[int, int]) -> Hashable:
    """All that its places depend on."""
    form: Hashable
    match source := tensor.source:
        case Variable():
            form = numbers[id(source)], source.layout
        case Fill():
            form = numbers[id(source)], source.shape
        case Concatenation():
            form = tuple(_form(part, numbers) for part in source.parts), source.axis
    return form, *tensor.moves

"""Bind a family of vertices to their tiles' memories, and check that a compute set has no race.

Vertices whose blocks have the same shapes and strides are of one kind. The codelet is bound once for a kind,
to stand-in arrays, and native code points that kernel at each vertex's blocks in turn. A block that strides
cannot describe where it lies is copied through its stand-in. A kernel written in Python cannot be pointed
elsewhere, so it is bound for each vertex.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.engine.places import sources_of
from ipusim.kernels import _native
from ipusim.kernels.numerics import Launch
from ipusim.tile.compute import Access, Family, Operand, Site
from ipusim.tile.tensor import Variable


@dataclass(frozen=True)
class Field:
    """An operand as it is stored. Its vertices have the boxes of `placed` from `first` on."""

    operand: Operand
    placed: _native.Placed
    first: int

    @property
    def writes(self) -> bool:
        return Access.OUTPUT in self.operand.access


def bind_family(family: Family, fields: Sequence[Field], site: Site, memory: Array) -> list[Launch]:
    """A launch for each kind of vertex."""
    site = replace(site, shapes=tuple(x.tensor.shape for x in family.operands))
    views = [_views(field, fields) for field in fields]
    features = [x.boxes.extents for x in family.operands]
    features += [np.column_stack([view[:, 0] == 0, view[:, 1:]]) for view in views]
    features += family.codelet.variants(*(x.boxes.low for x in family.operands))
    kinds = _native.number_rows(np.hstack(features))
    members = np.split(kinds.argsort(kind="stable"), np.bincount(kinds).cumsum()[:-1])
    return [_bind_kind(family, fields, views, vertices, site, memory) for vertices in members]


class Races:
    """Whether an element is written twice, or is read by any vertex but the one that writes it.

    Compute sets that touch their variables alike, as those of repeated layers do, are checked once.
    """

    def __init__(self, tile_count: int) -> None:
        self._tile_count = tile_count
        self._verdicts: dict[Hashable, bool] = {}

    def found_in(self, families: Sequence[Sequence[Field]]) -> bool:
        written = _written([x for fields in families for x in fields])
        numbers: dict[object, int] = {variable: number for number, variable in enumerate(written)}
        touches, vertex = [], 0
        for fields in families:
            count = len(fields[0].operand.boxes)
            for x in fields:
                sources = tuple(map(numbers.get, sources_of(x.operand.tensor)))
                touches.append((x.placed.blocks, x.first, vertex, count, x.writes, sources))
            vertex += count
        if (key := tuple(touches)) not in self._verdicts:
            held = np.array([v.layout.elements.dense(0, self._tile_count) for v in written], np.int64)
            firsts = (held.cumsum() - held.ravel()).reshape(-1, self._tile_count)
            self._verdicts[key] = _native.races(touches, firsts, int(held.sum()))
        return self._verdicts[key]


def _written(fields: Sequence[Field]) -> dict[Variable, None]:
    return dict.fromkeys(v for field in fields if field.writes for v in field.operand.tensor.variables())


def _views(field: Field, fields: Sequence[Field]) -> Ints:
    """For each vertex, the address and strides of its block, or zeros if that is to be copied.

    So is an input that may overlap an output, since a kernel behaves as if it read everything first.
    """
    views = field.placed.in_place(field.first, len(field.operand.boxes))
    spoilt = not field.writes and not _written(fields).keys().isdisjoint(field.operand.tensor.variables())
    return np.zeros_like(views) if spoilt else views


def _bind_kind(
    family: Family, fields: Sequence[Field], views: Sequence[Ints], vertices: Ints, site: Site, memory: Array
) -> Launch:
    first = int(vertices[0])
    stand_ins = [_stand_in(x.operand, first, view[first]) for x, view in zip(fields, views, strict=True)]

    def bind(vertex: int, arrays: Sequence[Array]) -> Launch:
        shapes = (tuple(x.boxes.extents[vertex].tolist()) for x in family.operands)
        whole = (x if x.shape == s else np.broadcast_to(x, s) for x, s in zip(arrays, shapes, strict=True))
        return family.codelet.bind(replace(site, corners=family.corners(vertex)), *whole)

    def in_tile(vertex: int) -> list[Array]:
        return [
            np.ndarray(x.shape, x.dtype, memory, address - base, x.strides) if address else x
            for x, address in zip(stand_ins, (int(view[vertex, 0]) for view in views), strict=True)
        ]

    launches, shifts = [bind(first, stand_ins)], np.zeros_like(vertices)
    if isinstance(launches[0], _native.Launch):
        low = family.operands[0].boxes.low
        strides = replace(site, corners=family.corners(first)).position.strides
        shifts = (low[vertices] - low[first]) @ np.array(strides, np.int64)
    else:
        base = memory.ctypes.data
        launches = [bind(vertex, in_tile(vertex)) for vertex in vertices.tolist()]
    operands = tuple(
        (x.placed, x.first + vertices, stand_in, not view[first, 0], x.writes)
        for x, view, stand_in in zip(fields, views, stand_ins, strict=True)
    )
    return _native.bind_vertices(tuple(launches), operands, shifts)


def _stand_in(operand: Operand, vertex: int, view: Ints) -> Array:
    shape, dtype = operand.boxes.extents[vertex].tolist(), operand.tensor.dtype
    address, *strides = view.tolist()
    if not address:
        return np.empty(shape, dtype)
    span = dtype.itemsize + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, np.empty(span, np.uint8), 0, strides)

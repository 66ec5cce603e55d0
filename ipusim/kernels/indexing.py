"""Checked indices, slots, scatters and ranking. NumPy's own loops serve where they are little of the work."""

from typing import Literal, TypeAlias

import numpy as np

from ipusim.dtypes import FLOAT, INT64, Array, describe, is_float
from ipusim.errors import Error
from ipusim.kernels import _native
from ipusim.kernels.elementwise import bind_map
from ipusim.kernels.expr import placeholder
from ipusim.kernels.numerics import Launch, Numerics

Combiner: TypeAlias = Literal["replace", "add", "multiply", "maximum", "minimum"]


def checked_indices(indices: Array, extent: int) -> Array:
    """Counted from the front."""
    if (outside := indices[(indices < -extent) | (indices >= extent)]).size:
        raise Error(f"the index {outside[0]} is out of range for an axis of {extent}")
    return np.where(indices < 0, indices.astype(INT64) + extent, indices.astype(INT64))


def checked_labels(labels: Array, classes: int, ignored: int | None) -> Array:
    if (outside := labels[((labels < 0) | (labels >= classes)) & (labels != ignored)]).size:
        raise Error(f"the label {outside[0]} is out of range for {classes} classes")
    return labels.astype(INT64)


def bind_slot_copy(x: Array, ring: Array, count: Array, into_ring: bool) -> Launch:
    """Copy between x and `ring[count % len(ring)]`, which are apart. The count is read at each launch."""
    if count.size != 1 or count.dtype.kind not in "iu" or count.itemsize < 4:
        raise Error(
            f"a slot is chosen by one integer of 32 or 64 bits, not {describe(count.dtype, count.shape)}"
        )
    if ring.shape[1:] != x.shape or not ring.shape[0]:
        raise Error(f"{describe(ring.dtype, ring.shape)} has no slot for {describe(x.dtype, x.shape)}")
    to, source = (ring[0, ...], x) if into_ring else (x, ring[0, ...])
    return _native.bind_slot(bind_map(placeholder(0, x.dtype), to, [source], Numerics()), ring, count)


def scatter(combiner: Combiner, table: Array, rows: Array | tuple[Array, ...], updates: Array) -> None:
    """Combine each update with its row of the table. Of several replacements for a row, the last stays."""
    if combiner == "replace":
        table[rows] = updates
    else:
        getattr(np, combiner).at(table, rows, updates)


def gather_in_rows(table: Array, indices: Array) -> Array:
    return np.take_along_axis(table, checked_indices(indices, table.shape[-1]), -1)


def scatter_in_rows(combiner: Combiner, table: Array, indices: Array, updates: Array) -> None:
    rows = np.indices(indices.shape, sparse=True)[:-1]
    scatter(combiner, table, (*rows, checked_indices(indices, table.shape[-1])), updates)


def ranking(x: Array, k: int, largest: bool) -> Array:
    """The positions of the best k along the last axis. Ties go to the first, and NaN is the largest."""
    keys = x.astype(FLOAT) if is_float(x.dtype) and x.itemsize < 4 else x
    if not largest:
        return np.argsort(keys, kind="stable")[..., :k]
    from_the_end = np.argsort(keys[..., ::-1], kind="stable")
    return np.asarray(x.shape[-1] - 1 - from_the_end[..., ::-1][..., :k])

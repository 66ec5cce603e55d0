"""A table of per-tile counts. Repeated layers share their rows, which is what keeps a profile small."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.tile.pertile import PerTile

_DTYPES = ("<u4", "<f8")  # those that JavaScript reads as plain numbers


class Counts:
    def __init__(self, rows: Iterable[PerTile] = ()) -> None:
        self.rows = list(rows)
        self._by_contents: dict[tuple[int, bytes], int] = {}
        self._by_identity: dict[PerTile, int] = {}

    def add(self, row: PerTile) -> int:
        """Its number in the table."""
        if row not in self._by_identity:
            number = self._by_contents.setdefault((row.first, row.counts.tobytes()), len(self.rows))
            self.rows += [row] * (number == len(self.rows))
            self._by_identity[row] = number
        return self._by_identity[row]

    def reach(self, tiles: range) -> Array:
        """Whether each row extends to any of these tiles."""
        firsts, ends = self._extents
        return np.asarray((firsts < tiles.stop) & (tiles.start < ends))

    def table(self, rows: Sequence[int] | Ints, tiles: range) -> Ints:
        """The counts of these rows, by [row, tile]."""
        distinct, order = np.unique(np.asarray(rows, np.int64), return_inverse=True)
        dense = [self.rows[row].dense(tiles.start, tiles.stop) for row in distinct.tolist()]
        return np.array(dense, np.int64).reshape(-1, len(tiles))[order]

    def totals_on(self, tiles: range) -> Ints:
        """Each row's sum over these tiles."""
        totals, rows = np.zeros(len(self.rows), np.int64), np.flatnonzero(self.reach(tiles))
        totals[rows] = self.table(rows, tiles).sum(axis=1)
        return totals

    @cached_property
    def _extents(self) -> Ints:
        return np.array([[row.first for row in self.rows], [row.end for row in self.rows]], np.int64)

    @cached_property
    def maxima(self) -> list[int]:
        return [row.max() for row in self.rows]

    @cached_property
    def totals(self) -> list[int]:
        return [row.total() for row in self.rows]

    def packed(self) -> dict[str, Any]:
        values = np.concatenate([np.zeros(0, np.int64), *(row.counts for row in self.rows)])
        dtype = _DTYPES[int(values.max(initial=0)) >= 2**32]
        return {
            "first_tiles": [row.first for row in self.rows],
            "lengths": [len(row.counts) for row in self.rows],
            "dtype": dtype,
            "values": base64.b64encode(zlib.compress(values.astype(dtype).tobytes(), 4)).decode(),
        }

    @staticmethod
    def unpacked(packed: dict[str, Any]) -> Counts:
        """Raises ValueError or TypeError if it is damaged."""
        try:
            raw = zlib.decompress(base64.b64decode(packed["values"], validate=True))
            firsts, lengths, dtype = packed["first_tiles"], packed["lengths"], packed["dtype"]
        except (KeyError, zlib.error) as error:
            raise ValueError(f"unreadable per-tile counts ({error})") from None
        whole = all(type(x) is int and x >= 0 for x in (*firsts, *lengths))
        if dtype not in _DTYPES or not whole or sum(lengths) * np.dtype(dtype).itemsize != len(raw):
            raise ValueError("per-tile counts of the wrong size")
        rows = np.split(np.frombuffer(raw, dtype).astype(np.int64), np.cumsum(lengths))[:-1]
        return Counts(PerTile(first, row) for first, row in zip(firsts, rows, strict=True))

# cython: boundscheck=False, wraparound=False, initializedcheck=False, infer_types=True
"""Best-fit address allocation. Cython compiles this file, and it also runs as it stands, for debugging."""

import cython
import numpy as np

Numbers = cython.typedef(cython.longlong[::1])
Bytes = cython.typedef(cython.longlong)
Index = cython.typedef(cython.Py_ssize_t)
_CLOSE_ENOUGH = cython.declare(
    cython.longlong, 100
)  # with one byte in so many unused, no more orders are tried


@cython.final
@cython.cclass
class Heap:
    """Buffers piled up from one end of a tile. Offsets count from that end."""

    gap_start: Numbers  # the gaps are sorted by offset; none touches another, or the top
    gap_stop: Numbers
    gaps: Index
    top: Bytes

    def __init__(self, buffers):
        self.gap_start, self.gap_stop = np.zeros((2, buffers + 2), np.int64)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def take_best(self, size: Bytes) -> Bytes:
        """From the smallest gap that has room, or else from the top."""
        chosen: Index = -1
        least: Bytes = 2**62
        for gap in range(self.gaps):
            if size <= (room := self.gap_stop[gap] - self.gap_start[gap]) < least:
                chosen, least = gap, room
        start: Bytes = self.top if chosen < 0 else self.gap_start[chosen]
        self.take(chosen, start, size)
        return start

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def take(self, gap: Index, start: Bytes, size: Bytes) -> cython.void:
        """From a gap, or from the top if that is -1. What is skipped to reach `start` stays free."""
        skipped: Bytes = self.top if gap < 0 else self.gap_start[gap]
        if gap < 0:
            self.top = start + size
        elif start + size == self.gap_stop[gap]:
            self._remove(gap)
        else:
            self.gap_start[gap] = start + size
        if skipped < start:
            self.free(skipped, start - skipped)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def free(self, start: Bytes, size: Bytes) -> cython.void:
        stop, at = start + size, self.gaps
        while at > 0 and self.gap_start[at - 1] > start:
            at -= 1
        if at < self.gaps and self.gap_start[at] == stop:
            stop = self.gap_stop[at]
            self._remove(at)
        if at > 0 and self.gap_stop[at - 1] == start:
            at -= 1
            start = self.gap_start[at]
            self._remove(at)
        if stop == self.top:
            self.top = start
            return
        for gap in range(self.gaps, at, -1):
            self.gap_start[gap], self.gap_stop[gap] = self.gap_start[gap - 1], self.gap_stop[gap - 1]
        self.gap_start[at], self.gap_stop[at] = start, stop
        self.gaps += 1

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _remove(self, index: Index) -> cython.void:
        self.gaps -= 1
        for gap in range(index, self.gaps):
            self.gap_start[gap], self.gap_stop[gap] = self.gap_start[gap + 1], self.gap_stop[gap + 1]


@cython.final
@cython.cclass
class Placer:
    """Places the same buffers on one tile after another.

    Event b allocates buffer b, and event ~b frees it. Each row of `orders` is a sequence of events to try.
    On tile t, buffer b takes `table[t, column_of[b]]` bytes. Its address goes to `addresses[numbers[b]]`.

    Rows `rivals_from[b]` up to `rivals_from[b + 1]` of `rivals` each name a buffer that may share no memory
    element with b, and a column of the table that has their `Rivals.reach`.
    """

    orders: cython.longlong[:, ::1]
    table: cython.longlong[:, ::1]
    column_of: Numbers
    addresses: Numbers
    numbers: Numbers
    is_interleaved: Numbers
    rivals: cython.longlong[:, ::1]
    rivals_from: Numbers
    tile_bytes: Bytes
    interleaved_start: Bytes
    element_bytes: Bytes

    low: Heap
    high: Heap  # of the interleaved buffers
    tile: Index
    attempt: Index  # counts the orders tried, over all tiles
    most_live: Bytes  # in this attempt, as are the offsets
    offsets: Numbers
    placed_in: Numbers  # the last attempt that gave each buffer an offset

    def __init__(self, orders, table, column_of, addresses, numbers, constraints, regions):
        self.orders, self.table, self.column_of = orders, table, column_of
        self.addresses, self.numbers = addresses, numbers
        self.is_interleaved, self.rivals, self.rivals_from = constraints
        self.tile_bytes, self.interleaved_start, self.element_bytes = regions
        self.low, self.high = Heap(len(numbers)), Heap(len(numbers))
        self.offsets, self.placed_in = np.zeros((2, len(numbers)), np.int64)
        self.attempt = 0

    def place(self, tile: Index) -> Bytes:
        """Fill in the addresses under the order that needs the fewest bytes, and return those."""
        least: Bytes = 2**62
        self.tile = tile
        for order in range(len(self.orders)):
            if (needed := self._try(order, least)) < least:
                least = needed
                for buffer in range(len(self.numbers)):
                    address = self.offsets[buffer]
                    if self.is_interleaved[buffer]:
                        address = needed - address - self._size(buffer)
                    self.addresses[self.numbers[buffer]] = address
                if (needed - self.most_live) * _CLOSE_ENOUGH <= needed:
                    break
        return least

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _size(self, buffer: Index) -> Bytes:
        return self.table[self.tile, self.column_of[buffer]]

    @cython.cfunc
    @cython.exceptval(check=False)
    def _try(self, order: Index, limit: Bytes) -> Bytes:
        """The bytes needed. It gives up at `limit`."""
        low, high = self.low, self.high
        low.gaps = low.top = high.gaps = high.top = 0
        self.attempt += 1
        needed: Bytes = 0
        live: Bytes = 0
        self.most_live = 0
        for time in range(self.orders.shape[1]):
            event = self.orders[order, time]
            buffer: Index = event if event >= 0 else ~event
            if not (size := self._size(buffer)):
                continue
            live += size if event >= 0 else -size
            self.most_live = max(self.most_live, live)
            is_free = (
                not self.is_interleaved[buffer] and self.rivals_from[buffer] == self.rivals_from[buffer + 1]
            )
            if event < 0:
                (high if self.is_interleaved[buffer] else low).free(self.offsets[buffer], size)
            elif is_free:
                self.offsets[buffer] = low.take_best(size)
            else:
                self._take_clear(high if self.is_interleaved[buffer] else low, buffer, size)
                needed = max(needed, self._needed_for_banks(buffer, size))
            if (needed := max(needed, low.top + high.top)) >= limit:
                break
        return needed

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _take_clear(self, heap: Heap, buffer: Index, size: Bytes) -> cython.void:
        """As `take_best`, with room to keep clear of its rivals."""
        chosen: Index = -1
        least: Bytes = 2**62
        for gap in range(heap.gaps):
            room = heap.gap_stop[gap] - heap.gap_start[gap]
            if size <= room < least and self._clear(buffer, heap.gap_start[gap]) + size <= heap.gap_stop[gap]:
                chosen, least = gap, room
        self.offsets[buffer] = self._clear(buffer, heap.top if chosen < 0 else heap.gap_start[chosen])
        self.placed_in[buffer] = self.attempt
        heap.take(chosen, self.offsets[buffer], size)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _rival(self, row: Index) -> Index:
        """-1 if it does not count on this tile, or has no place yet."""
        rival: Index = self.rivals[row, 0]
        return (
            rival
            if self.placed_in[rival] == self.attempt and self.table[self.tile, self.rivals[row, 1]]
            else -1
        )

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _clear(self, buffer: Index, start: Bytes) -> Bytes:
        """The first offset from `start` on at which it shares no element with a rival in its own heap."""
        row: Index = self.rivals_from[buffer]
        is_high = self.is_interleaved[buffer]
        while row < self.rivals_from[buffer + 1]:
            rival = self._rival(row)
            row += 1
            if rival >= 0 and self.is_interleaved[rival] == is_high:
                beyond = self._element_end(self.offsets[rival] + self._size(rival), is_high)
                if start < beyond and self.offsets[rival] < self._element_end(
                    start + self._size(buffer), is_high
                ):
                    start, row = beyond, self.rivals_from[buffer]
        return start

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _element_end(self, stop: Bytes, is_high: Bytes) -> Bytes:
        """`stop`, rounded up to the end of a memory element. Interleaved ones are counted from the top."""
        if is_high:
            return stop + -stop % (2 * self.element_bytes)
        if stop <= self.interleaved_start:
            return min(stop + -stop % self.element_bytes, self.interleaved_start)
        return stop + (self.tile_bytes - stop) % (2 * self.element_bytes)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _needed_for_banks(self, buffer: Index, size: Bytes) -> Bytes:
        """0 if the tile has room for it in its region, and away from its rivals in the other heap."""
        stop, is_high = self.offsets[buffer] + size, self.is_interleaved[buffer]
        needed: Bytes = self.interleaved_start + stop if is_high else 0
        for row in range(self.rivals_from[buffer], self.rivals_from[buffer + 1]):
            rival = self._rival(row)
            if rival >= 0 and self.is_interleaved[rival] != is_high:
                plain, banked = (rival, buffer) if is_high else (buffer, rival)
                low = self.offsets[plain] + min(self._size(plain), self.table[self.tile, self.rivals[row, 1]])
                if low > self.interleaved_start:
                    needed = max(
                        needed, low + self._element_end(self.offsets[banked] + self._size(banked), True)
                    )
        return needed if needed > self.tile_bytes else 0

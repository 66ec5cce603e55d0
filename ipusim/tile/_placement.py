# cython: boundscheck=False, wraparound=False, initializedcheck=False, infer_types=True
"""Best-fit address allocation. Cython compiles this file, and it also runs as it stands, for debugging."""

import cython
import numpy as np

Numbers = cython.typedef(cython.longlong[::1])


@cython.final
@cython.cclass
class Placer:
    """Places the same buffers on one tile after another.

    Event b allocates buffer b, and event ~b frees it. Each row of `orders` is a sequence of events to try.
    On tile t, buffer b takes `table[t, column_of[b]]` bytes. Its address goes to `addresses[numbers[b]]`.
    """

    orders: cython.longlong[:, ::1]
    table: cython.longlong[:, ::1]
    column_of: Numbers
    addresses: Numbers
    numbers: Numbers
    trial: Numbers  # the addresses under one order
    gap_start: Numbers  # the gaps are sorted by address; none touches another, or the top
    gap_stop: Numbers
    gaps: cython.Py_ssize_t
    top: cython.longlong

    def __init__(self, orders, table, column_of, addresses, numbers):
        self.orders, self.table, self.column_of = orders, table, column_of
        self.addresses, self.numbers = addresses, numbers
        self.trial, self.gap_start, self.gap_stop = np.zeros((3, len(numbers) + 1), np.int64)

    def place(self, tile: cython.Py_ssize_t) -> cython.longlong:
        """Fill in the addresses under the first order that spans the fewest bytes, and return that span."""
        least: cython.longlong = 2**62
        for order in range(len(self.orders)):
            if (span := self._try(order, tile, least)) < least:
                least = span
                for buffer in range(len(self.numbers)):
                    self.addresses[self.numbers[buffer]] = self.trial[buffer]
        return least

    @cython.cfunc
    @cython.exceptval(check=False)
    def _try(
        self, order: cython.Py_ssize_t, tile: cython.Py_ssize_t, limit: cython.longlong
    ) -> cython.longlong:
        """The highest address reached. It gives up at `limit`."""
        self.gaps = self.top = 0
        span: cython.longlong = 0
        for time in range(self.orders.shape[1]):
            event = self.orders[order, time]
            size = self.table[tile, self.column_of[event if event >= 0 else ~event]]
            if size and event < 0:
                self._free(self.trial[~event], size)
            elif size:
                self.trial[event] = self._take(size)
                if (span := max(span, self.top)) >= limit:
                    break
        return span

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _take(self, size: cython.longlong) -> cython.longlong:
        """From the smallest gap that has room, or else from the top."""
        chosen: cython.Py_ssize_t = -1
        for gap in range(self.gaps):
            room = self.gap_stop[gap] - self.gap_start[gap]
            if room >= size and (chosen < 0 or room < self.gap_stop[chosen] - self.gap_start[chosen]):
                chosen = gap
        if chosen < 0:
            self.top += size
            return self.top - size
        start = self.gap_start[chosen]
        self.gap_start[chosen] += size
        if self.gap_start[chosen] == self.gap_stop[chosen]:
            self._remove(chosen)
        return start

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _free(self, start: cython.longlong, size: cython.longlong) -> cython.void:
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
    def _remove(self, index: cython.Py_ssize_t) -> cython.void:
        self.gaps -= 1
        for gap in range(index, self.gaps):
            self.gap_start[gap], self.gap_stop[gap] = self.gap_start[gap + 1], self.gap_stop[gap + 1]

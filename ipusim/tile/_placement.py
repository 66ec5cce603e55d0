"""Best-fit address allocation. Cython compiles this file, and it also runs as it stands, for debugging."""

import cython


@cython.boundscheck(False)
@cython.wraparound(False)
def place(
    events: cython.longlong[::1],
    sizes: cython.longlong[::1],
    addresses: cython.longlong[::1],
    gap_start: cython.longlong[::1],
    gap_stop: cython.longlong[::1],
) -> cython.longlong:
    """Fill in the addresses of one tile's buffers, and return the highest address reached.

    Event b allocates buffer b, and event ~b frees it. The gap arrays are scratch, an entry for each buffer.
    """
    gaps: cython.Py_ssize_t = 0  # sorted by address; none touches another, or the top
    top: cython.longlong = 0
    peak: cython.longlong = 0
    time: cython.Py_ssize_t
    gap: cython.Py_ssize_t
    chosen: cython.Py_ssize_t
    start: cython.longlong
    stop: cython.longlong
    for time in range(events.shape[0]):
        event: cython.longlong = events[time]
        size: cython.longlong = sizes[event if event >= 0 else ~event]
        if size == 0:
            continue
        if event >= 0:
            chosen = -1
            for gap in range(gaps):
                room: cython.longlong = gap_stop[gap] - gap_start[gap]
                if room >= size and (chosen < 0 or room < gap_stop[chosen] - gap_start[chosen]):
                    chosen = gap
            if chosen < 0:
                addresses[event] = top
                top += size
                peak = max(peak, top)
            else:
                addresses[event] = gap_start[chosen]
                gap_start[chosen] += size
                if gap_start[chosen] == gap_stop[chosen]:
                    gaps = _remove(gap_start, gap_stop, gaps, chosen)
            continue
        start = addresses[~event]
        stop = start + size
        chosen = gaps
        while chosen > 0 and gap_start[chosen - 1] > start:
            chosen -= 1
        if chosen < gaps and gap_start[chosen] == stop:
            stop = gap_stop[chosen]
            gaps = _remove(gap_start, gap_stop, gaps, chosen)
        if chosen > 0 and gap_stop[chosen - 1] == start:
            chosen -= 1
            start = gap_start[chosen]
            gaps = _remove(gap_start, gap_stop, gaps, chosen)
        if stop == top:
            top = start
            continue
        for gap in range(gaps, chosen, -1):
            gap_start[gap] = gap_start[gap - 1]
            gap_stop[gap] = gap_stop[gap - 1]
        gap_start[chosen] = start
        gap_stop[chosen] = stop
        gaps += 1
    return peak


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
@cython.boundscheck(False)
@cython.wraparound(False)
def _remove(
    gap_start: cython.longlong[::1],
    gap_stop: cython.longlong[::1],
    gaps: cython.Py_ssize_t,
    index: cython.Py_ssize_t,
) -> cython.Py_ssize_t:
    gap: cython.Py_ssize_t
    for gap in range(index, gaps - 1):
        gap_start[gap] = gap_start[gap + 1]
        gap_stop[gap] = gap_stop[gap + 1]
    return gaps - 1

"""Host transfers that share their latency, or that I/O tiles hide behind the computation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from ipusim.profile.phases import Cycles
from ipusim.target import Target
from ipusim.tile.graph import Graph
from ipusim.tile.work import Work


def merged(cycles: Cycles, target: Target) -> Cycles:
    """Of a transfer that directly follows another in the same direction, and so goes with it."""
    return Cycles(host=max(cycles.host - target.cycles(target.host_latency_seconds), 0))


def is_in_background(work: Work, graph: Graph) -> bool:
    """Whether only I/O tiles take part in this transfer."""
    places = work.host_bytes.tiles() % graph.target.tiles
    return bool(places.size and places.min() >= graph.target.tiles - graph.io_tiles)


def exposed_share(transfers: Iterable[tuple[list[int], int, int]], computing: int) -> float:
    """The share of the background transfers for which a run of `computing` cycles has to wait.

    Each transfer is its IPUs, its cycles and its executions. I/O tiles fetch the next input and deliver the
    last output during an iteration. So one round is never hidden, and nor is what the rest leave over.
    """
    first: Counter[int] = Counter()
    total: Counter[int] = Counter()
    for ipus, cycles, executions in transfers:
        first.update(dict.fromkeys(ipus, cycles))
        total.update(dict.fromkeys(ipus, cycles * executions))
    if not total:
        return 1
    [(ipu, transferring)] = total.most_common(1)
    one_round = first[ipu] / transferring
    return max(one_round, 1 - computing * (1 - one_round) / transferring)


def overlapped(cycles: Cycles, exposed: float) -> Cycles:
    return Cycles(host=math.ceil(cycles.total * exposed))

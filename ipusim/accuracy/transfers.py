"""Workloads that move data: between tiles, between IPUs and from the host."""

import re

import numpy as np

from ipusim.accuracy.workload import Outcome, Workload, outcome_of
from ipusim.bench.communication import add_messages, add_pattern, rows_layout
from ipusim.dtypes import Ints
from ipusim.errors import Error, unknown
from ipusim.tile import Graph, Program, StreamIn, StreamOut

_LARGE_MESSAGE_BYTES = 65536  # where a source says only that its messages are large
_SECOND_IPUS = {"same_board": 1, "adjacent_board_direct": 2, "adjacent_board_indirect": 3}
_AMONG_TILES = {
    "p2p_random": "p2p",
    "broadcast": "broadcast",
    "gather": "gather",
    "scatter": "scatter",
    "all_to_all": "all-to-all",
}
_ACROSS_IPUS = ("p2p_one_way", "p2p_both_ways", "p2p_random_system_wide")


def between_tiles(w: Workload) -> Outcome:
    pattern = w.get("pattern", str)
    if pattern not in (*_AMONG_TILES, *_ACROSS_IPUS):
        raise unknown("pattern", pattern, (*_AMONG_TILES, *_ACROSS_IPUS))
    is_large = str(w.keys.get("message_bytes")).startswith("large")
    size = _LARGE_MESSAGE_BYTES if is_large else w.count("message_bytes")
    g, ipus = system_of(w)
    if pattern in _AMONG_TILES:
        count = w.count("tiles")
        tiles = tiles_of(g, ipus, count)
        add_pattern(g, _AMONG_TILES[pattern], tiles if tiles.any() else np.arange(2), size)
        return outcome_of(g, bytes=count * size, tiles=count)

    if "src_dnc" in w.keys:
        ipus = [w.get("src_dnc", int), w.get("dst_dnc", int)]
    if len(set(ipus)) < 2 or not 0 <= min(ipus) <= max(ipus) < g.ipus:
        raise Error(f"{pattern} needs two IPUs of its topology")
    # Every message crosses the middle of the ladder, to the IPU that mirrors its own.
    senders = ipus[: len(ipus) // 2] if pattern == "p2p_one_way" else ipus
    count = w.count(w.spelling("transfers", "tiles"))
    receivers = tiles_of(g, ipus[::-1][: len(senders)], count)
    add_messages(g, tiles_of(g, senders, count), receivers, size, pattern)
    return outcome_of(g, bytes=count * size, tiles=count)


def with_host(w: Workload) -> Outcome:
    g, ipus = system_of(w)
    count, direction = w.count("tiles"), w.get("direction", str)
    size = w.count("bytes_per_tile")
    x = g.variable(np.uint8, (count, size), layout=rows_layout((count, size), tiles_of(g, ipus, count)))
    stream = g.stream("x", x.dtype, x.shape)
    steps: dict[str, Program] = {"host_to_ipu": StreamIn(stream, x), "ipu_to_host": StreamOut(x, stream)}
    if direction not in steps:
        raise unknown("direction", direction, steps)
    g.append(steps[direction])
    return outcome_of(g, bytes=x.size, tiles=count)


def system_of(w: Workload) -> tuple[Graph, list[int]]:
    """A graph that spans the topology, and the IPUs whose tiles take part. A root is on IPU 0."""
    topology = w.get("topology", str, f"ladder{w.count('ipus', 1)}")
    if topology == "on_chip":
        return Graph(w.target), [0]
    if ladder := re.fullmatch(r"ladder(\d{1,9})", topology):
        g = Graph(w.target, ipus=int(ladder[1]))
        return g, list(range(g.ipus))
    if (pair := topology.removeprefix("other_")) not in _SECOND_IPUS:
        raise unknown("topology", topology, ["on_chip", "ladder4", *_SECOND_IPUS])
    return Graph(w.target, ipus=_SECOND_IPUS[pair] + 1), [0] * (pair == topology) + [_SECOND_IPUS[pair]]


def tiles_of(g: Graph, ipus: list[int], count: int) -> Ints:
    """The first tiles of each IPU, in equal shares."""
    if (share := -(-count // len(ipus))) > g.target.tiles:
        raise Error(f"{len(ipus)} x {g.target.name} has fewer than {count} tiles")
    return np.ravel(np.add.outer(np.array(ipus) * g.target.tiles, np.arange(share)))[:count]

"""Kernels that move data. The peak is the rate of the busiest tile's port, or of the links."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from ipusim.bench.operands import Chip, check_sizes, contents, dtype_of, operand
from ipusim.bench.result import Kernel, Result, measure
from ipusim.dtypes import Array, DType, Ints, device_bytes, is_float
from ipusim.errors import Error, unknown
from ipusim.target import Target
from ipusim.tile import AllGather, AllReduce, Copy, Graph, Layout, ReduceScatter, Tensor

PATTERNS = ("p2p", "broadcast", "gather", "scatter", "all-to-all")
COLLECTIVES = ("all-reduce", "reduce-scatter", "all-gather")
_MOST_ALL_TO_ALL = 3000  # tiles; the messages are their square
_BYTE = np.dtype(np.uint8)


def exchange(
    pattern: str,
    tiles: int | None = None,
    message_bytes: int = 1024,
    *,
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """Among the first `tiles` tiles, by default one IPU's. More reach on to further IPUs."""
    chip = Target.load(target)
    count = chip.tiles if tiles is None else tiles
    check_sizes(2, tiles=count)
    check_sizes(message_bytes=message_bytes)

    def build() -> Kernel:
        g = Graph(chip, ipus=-(-count // chip.tiles))
        source, destination = add_pattern(g, pattern, np.arange(count), message_bytes)
        messages = {"p2p": 1, "broadcast": 1 / chip.exchange_pair_speedup}.get(pattern, count - 1)
        ideal = messages * message_bytes / chip.exchange_bytes_per_cycle
        return Kernel(g, destination, lambda: contents(source), ideal, destination.size)

    return measure(build, check)


def add_pattern(g: Graph, pattern: str, tiles: Ints, message_bytes: int) -> tuple[Tensor, Tensor]:
    """Append one copy. Returns its source and destination, with a message in each row. The root is tile 0."""
    roots = np.zeros_like(tiles)
    match pattern:
        case "p2p":
            ring = np.random.default_rng(0).permutation(tiles)
            return add_messages(g, tiles, np.roll(ring, 1)[ring.argsort()], message_bytes, pattern)
        case "gather":
            return add_messages(g, tiles, roots, message_bytes, pattern)
        case "scatter":
            return add_messages(g, roots, tiles, message_bytes, pattern)
        case "broadcast":
            source = _rows_on(g, operand(g, "source", _BYTE, (1, message_bytes)), roots[:1])
            takers = tiles[tiles != 0]
            destination = _rows_on(g, g.variable(_BYTE, (len(takers), message_bytes), "destination"), takers)
            g.append(Copy(source.broadcast(destination.shape), destination, pattern))
            return source, destination
        case "all-to-all":
            if (count := len(tiles)) > _MOST_ALL_TO_ALL:
                raise Error(f"all-to-all is limited to {_MOST_ALL_TO_ALL} tiles, not {count}")
            shape = (count, count, message_bytes)
            source = _rows_on(g, operand(g, "source", _BYTE, shape), tiles)
            destination = _rows_on(g, g.variable(_BYTE, shape, "destination"), tiles).transpose((1, 0, 2))
            g.append(Copy(source, destination, pattern))
            return source, destination
    raise unknown("pattern", pattern, PATTERNS)


def add_messages(
    g: Graph, senders: Ints, receivers: Ints, message_bytes: int, reason: str
) -> tuple[Tensor, Tensor]:
    shape = (len(senders), message_bytes)
    source = _rows_on(g, operand(g, "source", _BYTE, shape), senders)
    destination = _rows_on(g, g.variable(_BYTE, shape, "destination"), receivers)
    g.append(Copy(source, destination, reason))
    return source, destination


def rows_layout(shape: Sequence[int], tiles: Array) -> Layout:
    """Row i is on `tiles[i]`."""
    cuts = [np.arange(shape[0] + 1), *(np.array([0, extent]) for extent in shape[1:])]
    return Layout(cuts, tiles.reshape(-1, *[1] * (len(shape) - 1)), len(shape) - 1)


def _rows_on(g: Graph, x: Tensor, tiles: Array) -> Tensor:
    g.set_tile_mapping(x, rows_layout(x.shape, tiles))
    return x


def collective(
    kind: str,
    size: int,
    replicas: int = 4,
    ipus: int = 1,
    *,
    dtype: DTypeLike = "half",
    target: Chip = "gc200",
    check: bool = False,
) -> Result:
    """Over the replicas. `size` is that of the whole tensor, and each IPU of a replica has its own."""
    if kind not in COLLECTIVES:
        raise unknown("collective", kind, COLLECTIVES)
    check_sizes(size=size, ipus=ipus)
    check_sizes(2, replicas=replicas)

    def build() -> Kernel:
        g = Graph(target, ipus=ipus, replicas=replicas)
        if not is_float(element := dtype_of(dtype)) or element.itemsize == 1:
            raise Error(f"a collective is benchmarked in half and float, not {element}")
        result, reference = _add_collective(g, kind, size, element)
        passed = (1 + (kind == "all-reduce")) * (replicas - 1) / replicas * size * device_bytes(element)
        links = g.target.rung_links if (replicas, ipus) == (2, 1) else 2
        ideal = passed / (links * g.target.link_bytes_per_second) * g.target.clock_hz
        return Kernel(g, result, reference, ideal, size * device_bytes(element))

    return measure(build, check)


def _add_collective(g: Graph, kind: str, size: int, dtype: DType) -> tuple[Tensor, Callable[[], Array]]:
    """On the first IPU, which is costed as if the others did the same. All replicas hold equal operands."""
    if kind == "all-reduce":
        x = operand(g, "x", dtype, (size,))
        g.map_linearly(x)
        g.append(AllReduce(x))
        return x, lambda: g.replicas * contents(x)
    if size % g.replicas:
        raise Error(f"{size} elements do not divide among {g.replicas} replicas")
    shape = (g.replicas, size // g.replicas)
    if kind == "all-gather":
        shard, whole = operand(g, "x", dtype, shape[1:]), g.variable(dtype, shape, "whole")
    else:
        whole, shard = operand(g, "x", dtype, shape), g.variable(dtype, shape[1:], "shard")
    g.map_linearly(shard)
    g.set_tile_mapping(whole, shard.broadcast(shape).layout)
    if kind == "all-gather":
        g.append(AllGather(shard, whole))
        return whole, lambda: contents(shard)
    g.append(ReduceScatter(whole, shard))
    return shard, lambda: g.replicas * contents(whole)


all_reduce, reduce_scatter, all_gather = (partial(collective, kind) for kind in COLLECTIVES)

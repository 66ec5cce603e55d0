"""What a step asks of each tile. The caches here only save time: nothing asks whether two are one object."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np

from ipusim.dtypes import Array, device_bytes
from ipusim.errors import Error
from ipusim.target import Target
from ipusim.tile.boxes import Boxes, holdings, joined, projected
from ipusim.tile.collective_traffic import CollectiveTraffic, collective_traffic
from ipusim.tile.compute import Access, Codelet, Operand, Vertex, Workload
from ipusim.tile.layout import Layout, distinct
from ipusim.tile.pertile import NOTHING, PerTile
from ipusim.tile.program import (
    Collective,
    Copy,
    CopyPrefetched,
    Execute,
    If,
    RemoteLoad,
    RemoteStore,
    Step,
    StreamIn,
    StreamOut,
    Sync,
    Test,
    While,
)
from ipusim.tile.system import ONE_IPU, System
from ipusim.tile.tensor import Fill, Tensor
from ipusim.tile.traffic import Traffic, fetch

_COPY_WORDS = 3  # of state: a source, a destination and a count
_Need: TypeAlias = tuple[Layout, Boxes, int]  # the arguments of `fetch`
_Needs: TypeAlias = tuple[_Need, ...]
_Structure: TypeAlias = tuple[tuple[tuple[Codelet, Workload], ...], _Needs, _Needs, _Needs]


@dataclass(frozen=True, eq=False)
class Work:
    inbound: tuple[Traffic, ...] = ()
    outbound: tuple[Traffic, ...] = ()  # outputs that live on other tiles than their vertices
    compute_cycles: PerTile = NOTHING
    flops: int = 0
    copied_bytes: PerTile = NOTHING  # within a tile
    buffer_bytes: PerTile = NOTHING  # needed during the step alone
    host_bytes: PerTile = NOTHING
    is_remote: bool = False  # the host bytes go no further than the streaming memory
    is_output: bool = False  # they go to the host, and so from the first shard alone
    collective: CollectiveTraffic | None = None
    state_bytes: PerTile = NOTHING  # the vertices' pointers and counts
    code: dict[Hashable, PerTile] = field(default_factory=dict)  # bytes of each codelet
    preparing_cycles: PerTile = NOTHING  # padding or repeating operands for the vertices

    @property
    def traffic(self) -> tuple[Traffic, ...]:
        return self.inbound + self.outbound

    @property
    def reduced_bytes(self) -> PerTile:
        return self.collective.held_bytes if self.collective else NOTHING

    @cached_property
    def messages(self) -> PerTile:
        """Those sent and those received."""
        return PerTile.sum(port.messages for each in self.traffic for port in (each.sent, each.received))

    def ipus(self, target: Target) -> list[int]:
        """Those that take part."""
        ports = (port.bytes for each in self.traffic for port in (each.sent, each.received))
        terms = (self.compute_cycles, self.copied_bytes, self.host_bytes, self.reduced_bytes, *ports)
        ends = {tile // target.tiles for x in terms if x for tile in (x.first, x.end - 1)}
        if len(ends) < 2:
            return list(ends)
        return np.flatnonzero(np.bincount(PerTile.sum(terms).tiles() // target.tiles)).tolist()


def work_of(step: Step | Test, target: Target, system: System = ONE_IPU) -> Work:
    """Only a collective depends on the system round it."""
    match step:
        case Execute():
            return _execute(*structure_of(step), target)
        case CopyPrefetched(pairs=pairs):
            wanted = (Operand(x, holdings(mapped(y).with_inner(None))) for x, y in pairs)
            return _copy(_needs(wanted), _written(pairs), target)
        case Copy(pairs=pairs):
            return _copy(_needs(Operand(x, holdings(mapped(y))) for x, y in pairs), _written(pairs), target)
        case StreamIn(stream, tensor):
            return _stream(mapped(tensor), device_bytes(tensor.dtype), is_remote=stream.prefetched)
        case StreamOut(source=tensor):
            return _stream(mapped(tensor), device_bytes(tensor.dtype), is_output=True)
        case RemoteLoad(tensor=tensor, indices=Tensor() as indices):  # the indices go out first
            asked = mapped(indices.before_broadcast()).elements * device_bytes(indices.dtype)
            return Work(
                host_bytes=mapped(tensor).elements * device_bytes(tensor.dtype) + asked, is_remote=True
            )
        case RemoteLoad(tensor=tensor) | RemoteStore(tensor=tensor):
            return _stream(mapped(tensor), device_bytes(tensor.dtype), is_remote=True)
        case Collective():
            for x in step.wholes + step.shards:
                mapped(x)
            return _collective(collective_traffic(step, target, system))
        case If(predicate) | While(predicate):
            mapped(predicate)
            return _IDLE
        case Sync():
            return _IDLE


_IDLE = Work()


def structure_of(step: Execute) -> _Structure:
    """All that its code depends on: the vertices, and the layouts that it reads, writes, and only writes."""
    families = step.compute_set.families
    operands = [x for family in families for x in family.operands]
    return (
        tuple((family.codelet, family.workload) for family in families),
        _needs(x for x in operands if x.access is not Access.OUTPUT),
        _needs(x for x in operands if x.access is not Access.INPUT),
        _needs(x for x in operands if x.access is Access.OUTPUT),
    )


def as_stored(operand: Operand) -> Operand:
    """Without its broadcast, since a repeated element travels once."""
    stored = operand.tensor.before_broadcast()
    return operand if stored is operand.tensor else Operand(stored, projected(operand.boxes, stored.shape))


def traffic_of(operands: Iterable[Operand], target: Target) -> list[Traffic]:
    """Of bringing these operands to their vertices."""
    return [fetch(*need, target) for need in _needs(operands) if not _in_place(need)]


def mapped(tensor: Tensor) -> Layout:
    if not (layout := tensor.layout).is_complete:
        raise Error(
            f"{tensor} is not wholly mapped to tiles; use set_tile_mapping, map_linearly or complete_mappings"
        )
    return layout


def _needs(operands: Iterable[Operand]) -> tuple[_Need, ...]:
    """Operands that are the same view are served together, so that their common blocks are multicast."""
    by_view: dict[Hashable, tuple[Tensor, list[Boxes]]] = {}
    for x in map(as_stored, operands):
        if not isinstance(x.tensor.source, Fill):
            by_view.setdefault((x.tensor.key, x.boxes.inner), (x.tensor, []))[1].append(x.boxes)
    return tuple((mapped(x), joined(boxes), device_bytes(x.dtype)) for x, boxes in by_view.values())


def _written(pairs: Iterable[tuple[Tensor, Tensor]]) -> tuple[tuple[Layout, int], ...]:
    return tuple((y.layout, device_bytes(y.dtype)) for _, y in pairs)


@lru_cache(4096)
def _execute(
    families: tuple[tuple[Codelet, Workload], ...],
    reads: tuple[_Need, ...],
    writes: tuple[_Need, ...],
    write_only: tuple[_Need, ...],
    target: Target,
) -> Work:
    inbound = tuple(fetch(*need, target) for need in reads if not _in_place(need))
    outbound = tuple(fetch(*need, target).reversed() for need in writes if not _in_place(need))
    staged = [*inbound, *(fetch(*need, target) for need in write_only if not _in_place(need))]
    code: dict[Hashable, PerTile] = {}
    for codelet, work in families:
        key, size = codelet.code(target, work)
        tiles = distinct(work.tiles, code.get(key, NOTHING).tiles())
        code[key] = PerTile.tally(tiles, size)
    prepared = [(work.tiles, *codelet.preparation(target, work)) for codelet, work in families]
    scratch = PerTile.sum(PerTile.tally(tiles, size) for tiles, _, size in prepared if np.any(size))
    step = Work(
        inbound,
        outbound,
        _compute_cycles(families, target),
        flops=sum(codelet.flops(work) for codelet, work in families),
        copied_bytes=PerTile.sum(each.copied_bytes for each in inbound + outbound),
        buffer_bytes=PerTile.sum(each.staged_bytes + each.reordered_bytes for each in staged) + scratch,
        state_bytes=PerTile.sum(
            PerTile.tally(work.boxes[0].tiles, target.pointer_bytes * (len(work.boxes) + 1))
            for _, work in families
        ),
        code=code,
        preparing_cycles=PerTile.sum(PerTile.tally(t, cycles) for t, cycles, _ in prepared if np.any(cycles)),
    )
    return _with_copying_vertices(step, target)


def _with_copying_vertices(work: Work, target: Target) -> Work:
    """What a tile copies takes a vertex, and what it reorders takes one for each worker."""
    reordered = PerTile.sum(each.reordered_bytes for each in work.traffic)
    code, state = dict(work.code), [work.state_bytes]
    for name, size, vertices in (("copy", work.copied_bytes, 1), ("reorder", reordered, target.workers)):
        if size:
            here = PerTile(size.first, np.sign(size.counts))
            code[name] = here * target.vertex_code_bytes
            state.append(here * (vertices * _COPY_WORDS * target.pointer_bytes))
    return replace(work, code=code, state_bytes=PerTile.sum(state))


def _in_place(need: _Need) -> bool:
    """The commonest case, known without counting: the vertices follow the operand's own layout."""
    layout, boxes, _ = need
    return len(boxes) <= layout.tiles.size and holdings(layout) is boxes


def _compute_cycles(families: tuple[tuple[Codelet, Workload], ...], target: Target) -> PerTile:
    costs = [(codelet, work, codelet.cycles(target, work)) for codelet, work in families]
    total = PerTile.sum(
        PerTile.tally(work.tiles, cycles) for c, work, cycles in costs if not isinstance(c, Vertex)
    )
    if single := [(work.boxes[0].tiles, cycles) for c, work, cycles in costs if isinstance(c, Vertex)]:
        tiles, cycles = map(np.concatenate, zip(*single, strict=True))
        total += _on_workers(tiles, cycles, target.workers)
    return total + PerTile.tally(total.tiles(), target.launch_cycles)


def _on_workers(tiles: Array, cycles: Array, workers: int) -> PerTile:
    """Deal each tile's vertices to its workers, longest first. An idle worker's turns are lost."""
    order = np.lexsort((-cycles, tiles))
    tiles, cycles = tiles[order], cycles[order]
    first_dealt = (np.arange(len(tiles)) - np.searchsorted(tiles, tiles)) % workers == 0
    return PerTile.tally(tiles[first_dealt], cycles[first_dealt] * workers)


@lru_cache(4096)
def _copy(reads: tuple[_Need, ...], written: tuple[tuple[Layout, int], ...], target: Target) -> Work:
    """Messages land in the destination itself. The tile fills in the rest, repeats included."""
    inbound = tuple(fetch(*need, target) for need in reads)
    filled = PerTile.sum(layout.elements * item_bytes for layout, item_bytes in written)
    work = Work(
        inbound,
        copied_bytes=filled + PerTile.sum(each.received.bytes + each.looped_bytes for each in inbound) * -1,
        buffer_bytes=PerTile.sum(each.reordered_bytes for each in inbound),
    )
    return _with_copying_vertices(work, target)


@lru_cache(4096)
def _stream(layout: Layout, item_bytes: int, is_remote: bool = False, is_output: bool = False) -> Work:
    return Work(host_bytes=layout.elements * item_bytes, is_remote=is_remote, is_output=is_output)


@lru_cache(4096)
def _collective(x: CollectiveTraffic) -> Work:
    return Work(
        compute_cycles=x.adding_cycles, copied_bytes=x.copied_bytes, buffer_bytes=x.buffer_bytes, collective=x
    )

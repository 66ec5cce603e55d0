"""Per-tile mode: a vertex sees its own tile's memory alone, and every byte that it lacks is moved there.

It takes layouts and addresses from the compiler, but finds what to move element by element, and shares no
code with the cost model. So equal byte counts are evidence for both.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ipusim.dtypes import Array, DType, Ints, device_bytes
from ipusim.errors import Error
from ipusim.kernels.numerics import Launch
from ipusim.tile.boxes import holdings
from ipusim.tile.compute import Access, Family, Operand, Site
from ipusim.tile.layout import Layout
from ipusim.tile.memory import MemoryMap
from ipusim.tile.pertile import PerTile
from ipusim.tile.program import Copy, Execute, accesses
from ipusim.tile.tensor import Fill, Tensor, Variable, view_of
from ipusim.tile.work import as_stored

_POISON = 0xFF  # NaN in half and float, and -1 in integers
_FILL_SLOTS = 4096  # distinct fills; the first words of the store, which belong to no tile


class TileMemory:
    """The tiles' memories lie end to end, so one number gives an element's tile and its address there."""

    def __init__(self, plan: MemoryMap, loaded: Mapping[Variable, Array]) -> None:
        self._plan = plan
        self._tile_count = plan.graph.tile_count
        self._bases = 8 * np.cumsum([_FILL_SLOTS, *-(-plan.peak_bytes // 8)])
        self._planes: list[Array] = []
        self._fills: dict[tuple[DType, float], int] = {}
        starts = np.array(list(plan.addresses(range(self._tile_count)))).T + self._bases[:-1]
        buffers = plan.always + plan.temporaries
        self._starts = {buffer.owner: row for buffer, row in zip(buffers, starts, strict=True)}
        self._room = {buffer.owner: buffer.bytes for buffer in buffers}
        for variable in plan.liveness.always:
            if variable.initial:
                self.write(view_of(variable), loaded[variable] if variable in loaded else variable.initial())
        self.reset_counts()

    def reset_counts(self) -> None:
        self.sent_bytes, self.received_bytes = np.zeros((2, self._tile_count), np.int64)

    def bind(self, step: Execute | Copy, site: Site) -> Launch:
        if isinstance(step, Copy):
            return lambda seed: self._copy(step)
        return lambda seed: self._execute(step, site, seed)

    def read(self, tensor: Tensor) -> Array:
        return self._load(self._addresses(tensor), tensor.dtype)

    def write(self, tensor: Tensor, contents: Array) -> None:
        self._store(self._addresses(tensor), contents)

    def _copy(self, step: Copy) -> None:
        exchange = _Exchange(self._bases)
        for x, y in step.pairs:
            operand = as_stored(Operand(x, holdings(y.layout)))
            addresses = self._addresses(operand.tensor)
            for vertex in range(len(operand.boxes)):
                exchange.request(operand, vertex, addresses)
        for (_, y), contents in zip(step.pairs, [self.read(x) for x, _ in step.pairs], strict=True):
            self.write(y, contents)
        exchange.count(self.sent_bytes, self.received_bytes)

    def _execute(self, step: Execute, site: Site, seed: int) -> None:
        inbound, outbound = _Exchange(self._bases), _Exchange(self._bases)
        buffer = _ExchangeBuffer(
            self._starts.get(step), self._room.get(step), self._plan.graph.target.vector_bytes
        )
        vertices, deliveries = [], []
        for family in step.compute_set.families:
            operands = [as_stored(x) for x in family.operands]
            homes = [self._addresses(x.tensor) for x in operands]
            for vertex, tile in enumerate(operands[0].boxes.tiles.tolist()):
                places = []
                for operand, addresses in zip(operands, homes, strict=True):
                    home = place = operand.boxes.block(vertex, addresses)
                    if ((home >= self._bases[0]) & ~self._is_on(tile, home)).any():
                        dtype = operand.tensor.dtype
                        place = buffer.place(operand, vertex, home)
                        if Access.INPUT in operand.access and inbound.request(operand, vertex, addresses):
                            self._store(place, self._load(home, dtype))
                        if Access.OUTPUT in operand.access:
                            outbound.request(operand, vertex, addresses)
                            deliveries.append((home, place, dtype))
                    places.append((home, place))
                vertices.append((family, vertex, places))
        _check_independent(step, vertices)

        for family, vertex, places in vertices:
            arrays = []
            for x, (_, place) in zip(family.operands, places, strict=True):
                array, shape = self._load(place, x.tensor.dtype), tuple(x.boxes.extents[vertex].tolist())
                arrays.append(array if array.shape == shape else np.broadcast_to(array, shape))
            shapes = tuple(x.tensor.shape for x in family.operands)
            family.codelet.bind(replace(site, shapes=shapes, corners=family.corners(vertex)), *arrays)(seed)
            for x, (_, place), array in zip(family.operands, places, arrays, strict=True):
                if Access.OUTPUT in x.access:
                    self._store(place, array)

        for home, place, dtype in deliveries:
            self._store(home, self._load(place, dtype))
        inbound.count(self.sent_bytes, self.received_bytes)
        outbound.count(self.received_bytes, self.sent_bytes)

    def _is_on(self, tile: int, addresses: Ints) -> Array:
        return np.asarray((self._bases[tile] <= addresses) & (addresses < self._bases[tile + 1]))

    def _addresses(self, tensor: Tensor) -> Ints:
        return tensor.gather(self._source_addresses)

    def _source_addresses(self, source: Variable | Fill) -> Ints:
        if isinstance(source, Variable):
            owners, ranks = _places(source.layout)
            return np.asarray(self._starts[source][owners] + ranks * device_bytes(source.dtype))
        if len(self._fills) == _FILL_SLOTS:
            self._fills.clear()  # they are needed only within a step
        address = np.array(self._fills.setdefault((source.dtype, source.value), 8 * len(self._fills)))
        self._store(address, np.array(source.value).astype(source.dtype))
        return np.broadcast_to(address, source.shape)

    def _words(self, dtype: DType) -> list[Array]:
        """A 64-bit element has room for 32 bits, so its other half has the same address in a second plane."""
        planes = dtype.itemsize // device_bytes(dtype)
        while len(self._planes) < planes:
            self._planes.append(np.full(self._bases[-1], _POISON, np.uint8))
        return [plane.view(f"u{device_bytes(dtype)}") for plane in self._planes[:planes]]

    def _load(self, addresses: Ints, dtype: DType) -> Array:
        indices = addresses.ravel() // device_bytes(dtype)
        words = [plane[indices] for plane in self._words(dtype)]
        return (words[0] if len(words) == 1 else np.column_stack(words)).view(dtype).reshape(addresses.shape)

    def _store(self, addresses: Ints, contents: Array) -> None:
        planes = self._words(contents.dtype)
        words = np.ascontiguousarray(contents).reshape(-1).view(planes[0].dtype)
        for half, plane in enumerate(planes):
            plane[addresses.ravel() // plane.itemsize] = words[half :: len(planes)]


class _Exchange:
    """Counts bytes. A tile fetches a block once, and each element of it leaves its holder once."""

    def __init__(self, bases: Ints) -> None:
        self._bases = bases
        self._blocks: dict[Hashable, tuple[Ints, int, set[int]]] = {}

    def request(self, operand: Operand, vertex: int, addresses: Ints) -> bool:
        """Whether the vertex's tile had yet to ask for this block."""
        block = operand.boxes.block(vertex, addresses)
        entry = block, device_bytes(operand.tensor.dtype), set[int]()
        takers = self._blocks.setdefault(_block_key(operand, vertex), entry)[2]
        is_new = (tile := int(operand.boxes.tiles[vertex])) not in takers
        takers.add(tile)
        return is_new

    def count(self, sent: Ints, received: Ints) -> None:
        for addresses, item_bytes, takers in self._blocks.values():
            holders = np.searchsorted(self._bases, addresses[addresses >= self._bases[0]], "right") - 1
            held = np.bincount(holders, minlength=len(sent)) * item_bytes
            tiles = list(takers)
            received[tiles] += held.sum() - held[tiles]
            if len(tiles) == 1:
                held[tiles] = 0
            sent += held


class _ExchangeBuffer:
    """Hands out the room that the memory map set aside for one step."""

    def __init__(self, starts: Ints | None, room: PerTile | None, alignment: int) -> None:
        self._starts, self._room, self._alignment = starts, room, alignment
        self._used: dict[int, int] = {}
        self._places: dict[Hashable, Ints] = {}

    def place(self, operand: Operand, vertex: int, home: Ints) -> Ints:
        tile, item_bytes = int(operand.boxes.tiles[vertex]), device_bytes(operand.tensor.dtype)
        key = tile, operand.access is Access.OUTPUT, _block_key(operand, vertex)
        if key not in self._places:
            start = self._used.get(tile, 0)
            self._used[tile] = start + -(-home.size * item_bytes // self._alignment) * self._alignment
            if (
                self._starts is None
                or self._room is None
                or self._used[tile] > self._room.dense(tile, tile + 1)[0]
            ):
                raise AssertionError(f"{operand.tensor} overruns the exchange buffer of tile {tile}")
            self._places[key] = (
                self._starts[tile] + start + np.arange(home.size).reshape(home.shape) * item_bytes
            )
        return self._places[key]


def _block_key(operand: Operand, vertex: int) -> Hashable:
    boxes = operand.boxes
    return operand.tensor.key, boxes.inner, boxes.low[vertex].tobytes(), boxes.high[vertex].tobytes()


def _check_independent(step: Execute, vertices: list[tuple[Family, int, list[tuple[Ints, Ints]]]]) -> None:
    """No element may be written twice, or be read by any vertex but the one that writes it."""
    written = {v for tensor, access in accesses(step) if Access.OUTPUT in access for v in tensor.variables()}
    touched: dict[bool, list[tuple[Ints, int]]] = {True: [], False: []}
    for number, (family, _, places) in enumerate(vertices):
        for x, (home, _) in zip(family.operands, places, strict=True):
            if not written.isdisjoint(x.tensor.variables()):
                touched[Access.OUTPUT in x.access].append((home.ravel(), number))
    if not any(home.size for home, _ in touched[True]):
        return
    addresses = np.concatenate([home for home, _ in touched[True]])
    order = addresses.argsort()
    writers = np.concatenate([np.full(home.size, number) for home, number in touched[True]])[order]
    addresses = addresses[order]
    clash = (np.diff(addresses) == 0).any()
    for home, number in touched[False]:
        nearest = np.searchsorted(addresses, home).clip(max=len(addresses) - 1)
        clash |= ((addresses[nearest] == home) & (writers[nearest] != number)).any()
    if clash:
        raise Error(f"in the compute set {step.compute_set.name!r}, a vertex writes what another touches")


@lru_cache(32)
def _places(layout: Layout) -> tuple[Array, Ints]:
    """Each element's tile, and its rank among that tile's elements."""
    owners = layout.owners()
    order = owners.ravel().argsort(kind="stable")
    counts = np.bincount(owners.ravel())
    ranks = np.empty(owners.size, np.int64)
    ranks[order] = np.arange(owners.size) - np.repeat(np.cumsum(counts) - counts, counts)
    return owners, ranks.reshape(owners.shape)

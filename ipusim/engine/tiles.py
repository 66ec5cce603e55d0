"""Per-tile mode: a vertex sees its own tile's memory alone, and every byte that it lacks is moved there.

It takes layouts and addresses from the compiler, but finds what to move element by element, and shares no
code with the cost model's traffic. So equal byte counts are evidence for both. A step is bound once, to copy
descriptors and kernels that `csrc/tiles.cpp` then runs.
"""

from __future__ import annotations

import mmap
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice

import numpy as np

from ipusim.dtypes import Array, DType, Ints
from ipusim.engine.places import Leaf, blocks_of, sources_of
from ipusim.engine.vertices import Field, Races, bind_family
from ipusim.errors import Error
from ipusim.kernels import _native
from ipusim.kernels.numerics import Launch
from ipusim.tile.boxes import Boxes, holdings, joined
from ipusim.tile.compute import Access, Operand, Site, in_turn
from ipusim.tile.memory import MemoryMap
from ipusim.tile.pertile import NOTHING
from ipusim.tile.program import Copy, Execute, Step
from ipusim.tile.tensor import Fill, Tensor, Variable, view_of
from ipusim.tile.work import as_stored

_POISON = 0xFF  # NaN in half and float, and -1 in integers


class TileMemory:
    """The tiles' memories lie end to end, so one number gives an element's tile and its address there."""

    def __init__(self, plan: MemoryMap, loaded: Mapping[Variable, Array]) -> None:
        self.tile_count = plan.graph.tile_count
        self._alignment = plan.graph.target.vector_bytes
        self._bounds = 8 * np.cumsum([0, *-(-plan.peak_bytes // 8)])
        size = int(self._bounds[-1])
        self._bytes = np.full(size, _POISON, np.uint8)
        # For `Store` in csrc/tiles.hpp. Little of it is used, and NumPy would take it in huge pages.
        self._high_halves = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self._counts = np.zeros((2, self.tile_count), np.int64)
        self.sent_bytes, self.received_bytes = self._counts
        buffers = plan.always + plan.temporaries
        starts = np.empty((len(buffers), self.tile_count), np.int64)
        for tile, addresses in enumerate(plan.addresses(range(self.tile_count))):
            starts[:, tile] = self._bounds[tile] + addresses
        self._starts = {buffer.owner: row for buffer, row in zip(buffers, starts, strict=True)}
        self._room = {buffer.owner: buffer.bytes for buffer in buffers}
        self._races = Races(self.tile_count)
        self._wholes: dict[Hashable, _native.Placed] = {}
        for variable in plan.liveness.always:
            if variable.initial:
                self.write(view_of(variable), loaded[variable] if variable in loaded else variable.initial())

    def reset_counts(self) -> None:
        self._counts.fill(0)

    def bind(self, step: Execute | Copy, site: Site) -> Launch:
        return self._bind_copy(step) if isinstance(step, Copy) else self._bind_execute(step, site)

    def read(self, tensor: Tensor) -> Array:
        contents = np.empty(tensor.shape, tensor.dtype)
        self.whole(tensor).read(contents)
        return contents

    def write(self, tensor: Tensor, contents: Array) -> None:
        self.whole(tensor).write(np.require(np.reshape(contents, tensor.shape), tensor.dtype, ["C", "A"]))

    def whole(self, tensor: Tensor) -> _native.Placed:
        if (placed := self._wholes.get(view := _view(tensor))) is None:
            placed = self._wholes[view] = self._placed(tensor, Boxes.whole(tensor.shape, 0))
        return placed

    def place(self, blocks: _native.Blocks, sources: Sequence[Leaf | Step], dtype: DType) -> _native.Placed:
        """The blocks at this replica's addresses. A step stands for its exchange buffer."""
        homes = (np.array(x.value).astype(dtype) if isinstance(x, Fill) else self._starts[x] for x in sources)
        planes = self._bytes, self._high_halves
        return _native.Placed(planes, self._bounds, self._counts, blocks, tuple(homes), dtype.itemsize)

    def check_room(self, step: Step, tensor: Tensor, needed: Ints) -> None:
        """That each tile's exchange buffer for the step has so many bytes."""
        room = self._room.get(step, NOTHING).dense(0, self.tile_count)
        if (short := np.flatnonzero(needed > room)).size:
            raise AssertionError(f"{tensor} overruns the exchange buffer of tile {short[0]}")

    def _bind_copy(self, step: Copy) -> Launch:
        fields = self._fields([as_stored(Operand(x, holdings(y.layout))) for x, y in step.pairs])
        sources = {placed: n for n, placed in enumerate(dict.fromkeys(x.placed for x in fields))}
        destinations = (self._placed(y, holdings(y.layout)) for _, y in step.pairs)
        transfers = [(sources[x.placed], x.first, y) for x, y in zip(fields, destinations, strict=True)]
        return _native.bind_copy(list(sources), transfers)

    def _bind_execute(self, step: Execute, site: Site) -> Launch:
        families = step.compute_set.families
        fields = self._fields([as_stored(x) for family in families for x in family.operands])
        operands = {x.placed: x.operand for x in fields}
        starts = self._starts.get(step, self._bounds[:-1])
        free = starts.copy()
        for placed, operand in operands.items():
            placed.reserve(free, self._alignment)
            self.check_room(step, operand.tensor, free - starts)

        remaining = iter(fields)
        by_family = [list(islice(remaining, len(family.operands))) for family in families]
        if self._races.found_in(by_family):
            raise Error(f"in the compute set {step.compute_set.name!r}, a vertex writes what another touches")

        launches: list[Launch] = [
            _native.bind_fetch(placed) for placed, x in operands.items() if Access.INPUT in x.access
        ]
        for family, own in zip(families, by_family, strict=True):
            launches += bind_family(family, own, site, self._bytes)
        launches += [
            _native.bind_delivery(x.placed, x.first, len(x.operand.boxes)) for x in fields if x.writes
        ]
        return in_turn(launches)

    def _fields(self, operands: Sequence[Operand]) -> list[Field]:
        """Operands that read one view are placed together, so that their common blocks are multicast."""
        groups: dict[Hashable, list[int]] = {}
        for number, x in enumerate(operands):
            groups.setdefault((_view(x.tensor), x.boxes.inner, Access.INPUT in x.access), []).append(number)
        fields = {}
        for numbers in groups.values():
            placed = self._placed(operands[numbers[0]].tensor, joined([operands[n].boxes for n in numbers]))
            first = 0
            for number in numbers:
                fields[number] = Field(operands[number], placed, first)
                first += len(operands[number].boxes)
        return [fields[number] for number in range(len(operands))]

    def _placed(self, tensor: Tensor, boxes: Boxes) -> _native.Placed:
        return self.place(blocks_of(tensor, boxes, self.tile_count), sources_of(tensor), tensor.dtype)


def _view(tensor: Tensor) -> Hashable:
    """Equal for tensors that show the same elements. The keys of the fills 0.0 and -0.0 are equal too."""
    return tensor if isinstance(tensor.source, Fill) else tensor.key

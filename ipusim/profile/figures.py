"""The cycles and the memory of one run. The verdict is found at once, and the detail when it is asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self, TypeVar

import numpy as np

from ipusim.dtypes import Ints
from ipusim.errors import Error, unknown
from ipusim.profile.measured_error import MeasuredError
from ipusim.profile.memory_use import MemoryUse, memory_use
from ipusim.profile.occupancy import Occupancy, peak_moments
from ipusim.profile.ops import OpCost, gather_ops
from ipusim.profile.phases import STREAMING, Cycles, guessed_constants
from ipusim.profile.records import (
    STASHES,
    VARIABLE_CATEGORIES,
    Block,
    Execution,
    Memory,
    Placement,
    Setup,
    Step,
    Variable,
)
from ipusim.profile.shards import real_block, real_op, real_step
from ipusim.profile.tile_memory import TileMemory, tile_memory
from ipusim.profile.verdict import Verdict
from ipusim.tile.allocator import Regions
from ipusim.tile.pertile import PerTile

RecordT = TypeVar("RecordT")


@dataclass(frozen=True)
class TileCounts:
    """Arrays indexed [ipu, tile], for one replica."""

    compute_cycles: Ints
    """The cycles that each tile computes for."""
    received_bytes: Ints
    """The bytes that each tile receives, over the exchange and the links."""
    sent_bytes: Ints
    """The bytes that each tile sends. A multicast is sent once."""


@dataclass(frozen=True)
class TileTotals(TileCounts):
    """The counts of one run, by [ipu, tile]."""

    peak_bytes: Ints
    """The bytes that each tile needs."""


@dataclass(frozen=True)
class Parts:
    setup: Callable[[], Setup]
    execution: Callable[[], Execution]
    memory: Callable[[], Memory]
    placement: Callable[[range], Placement]  # of at least these tiles
    measured_error: Callable[[], MeasuredError]
    streaming_cycles: Callable[[], int]


@dataclass(frozen=True, eq=False, repr=False)
class Figures(Verdict):
    """The figures of one run. docs/reference/profile.md lists them."""

    replicas: int
    """The number of replicas."""
    shards: int
    """The IPUs that share each stage's layers, under tensor parallelism."""
    cycles: Cycles
    """The cycles of one run by phase, along the critical path."""
    _parts: Parts

    @property
    def seconds(self) -> float:
        """The time of one run."""
        return self.cycles.total / self.target.clock_hz

    @property
    def ipus(self) -> int:
        """The number of IPUs in one replica."""
        return len(self.peak_bytes)

    @cached_property
    def one_shard(self) -> Self:
        """The first shard's figures alone, in which an IPU is one of the graph's."""
        if (shards := self.shards) == 1:
            return self
        parts = Parts(
            lambda: self.setup,
            lambda: self._execution,
            lambda: self._memory,
            self._placement_of,
            lambda: self.measured_error,
            self._parts.streaming_cycles,
        )
        peak_bytes, code_bytes = self.peak_bytes[::shards], self.code_bytes[::shards]
        return replace(self, peak_bytes=peak_bytes, code_bytes=code_bytes, shards=1, _parts=parts)

    @property
    def bottleneck(self) -> str:
        """The one of `phases` with the most cycles."""
        return max(self.phases, key=self.phases.__getitem__)

    @cached_property
    def phases(self) -> dict[str, int]:
        """`cycles` by name, with those of streaming memory taken out of `host` as a phase of their own."""
        phases = self.cycles._asdict()
        if streaming := self._parts.streaming_cycles():
            phases |= {"host": self.cycles.host - streaming, STREAMING: streaming}
        return phases

    @property
    def throughput(self) -> float | None:
        """Samples a second, over all replicas. None if there are no samples, or they take no time."""
        return self.setup.samples / self.seconds if self.setup.samples and self.seconds else None

    @property
    def guessed(self) -> dict[str, str]:
        """The guessed constants of the target on which this profile rests, each with its basis."""
        return guessed_constants(self.target, self.cycles)

    @cached_property
    def setup(self) -> Setup:
        """What was compiled, and what the compiler chose."""
        return self._parts.setup()

    @cached_property
    def measured_error(self) -> MeasuredError:
        """How far the predicted time of this kind of job has been from measurements."""
        return self._parts.measured_error()

    @cached_property
    def ops(self) -> list[OpCost]:
        """The cost of each op."""
        return self._real(gather_ops(self._execution, self._memory, self.target.tiles), real_op)

    @cached_property
    def steps(self) -> list[Step]:
        """The steps of the program."""
        return self._real(self._execution.steps, real_step)

    @cached_property
    def blocks(self) -> list[Block]:
        """The blocks of the timeline. The last is the whole run."""
        return self._real(self._execution.blocks, real_block)

    @property
    def variables(self) -> list[Variable]:
        """The variables and exchange buffers."""
        return self._memory.variables

    @property
    def moments(self) -> list[str]:
        """The names of the steps in program order, for lifetimes. A loop's body or a stage is there once."""
        return self._memory.moments

    @cached_property
    def tiles(self) -> TileTotals:
        """Each tile's memory, work and traffic, in the first replica."""

        def total(field: str) -> Ints:
            uses: Counter[int] = Counter()
            for step in self._execution.steps:
                uses[getattr(step, field)] += step.executions
            rows = self._execution.counts.rows
            return self._dense(PerTile.sum(PerTile(rows[n].first, rows[n].counts * uses[n]) for n in uses))

        return TileTotals(total("compute_row"), total("received_row"), total("sent_row"), self.peak_bytes)

    @cached_property
    def worst_tile(self) -> TileMemory:
        """The memory of the fullest tile."""
        return self.tile(self.memory_need.ipu, self.memory_need.tile)

    @cached_property
    def peak_moments(self) -> Ints:
        """Each tile's `peak_moment`, by [ipu, tile]."""
        return peak_moments(self._memory, self._placement, self.one_shard.peak_bytes).repeat(self.shards, 0)

    @cached_property
    def idle_cycles(self) -> Ints:
        """The cycles that each IPU waits for the others in one run."""
        idle = [self.cycles.total] * self.one_shard.ipus
        for step in self._execution.steps:
            for ipu in step.ipus:
                idle[ipu] -= step.executions * step.cycles.total
        return np.repeat(idle, self.shards)

    @property
    def pipeline_cycles(self) -> dict[str, int]:
        """The cycles of a pipeline's fill, steady state, drain and update. Empty without one."""
        return self._execution.pipeline_cycles

    @cached_property
    def stash_bytes(self) -> Ints:
        """The bytes that each IPU stashes for a pipeline's backward passes."""
        rows = (self._memory.counts.rows[x.bytes_row] for x in self.variables if x.category == STASHES)
        return np.asarray(self._dense(PerTile.sum(rows)).sum(axis=1))

    @cached_property
    def link_bytes(self) -> Ints:
        """The bytes between a replica's IPUs in one run, by [source, destination]. Those of shards count."""
        copied = np.zeros((self.one_shard.ipus,) * 2, np.int64)
        for step in self._execution.steps:
            for link in step.links:
                copied[link.source, link.destination] += step.executions * link.bytes
        matrix = np.kron(copied, np.eye(self.shards, dtype=np.int64)).astype(np.int64)
        for ipu, sent in enumerate(self._execution.shard_bytes if self.shards > 1 else ()):
            group = slice(ipu * self.shards, (ipu + 1) * self.shards)
            matrix[group, group] += sent
        return matrix

    def op(self, name: str) -> OpCost:
        """The dearest op with this name, or else that does this ONNX node's work. Streams come last."""
        matches = [op for op in self.ops if name == op.name or name in op.sources]
        if not matches:
            raise unknown("op", name, (op.name for op in self.ops))
        return max(matches, key=lambda op: (bool(op.sources), op.name == name, op.busy_cycles))

    def tile(self, ipu: int, tile: int) -> TileMemory:
        """What one tile holds, and when it peaks."""
        return tile_memory(self._memory, self._occupancy(ipu, tile), ipu, tile)

    def memory_of(
        self,
        search: str = "",
        *,
        category: str | None = None,
        ipu: int | None = None,
        tile: int | None = None,
    ) -> MemoryUse:
        """What a module's variables take, or those with some text in their names.

        Each word of `search` must match. A module's name finds that module and those inside it. Any other
        word is looked for in names, modules and categories, in any case. "layer1" never finds `layer10`.
        The bytes are those of one replica, or of one IPU, or of one tile of that IPU.
        """
        if category is not None and category not in VARIABLE_CATEGORIES:
            raise unknown("category", category, VARIABLE_CATEGORIES)
        count = self.target.tiles
        by_ipu = [range(start, start + count) for start in self._all_tiles[::count]]
        if ipu is None:
            if tile is not None:
                raise Error(f"say which IPU tile {tile} is on, as in memory_of(ipu=0, tile={tile})")
            return memory_use(self._memory, search, category, by_ipu, self.shards)
        self._check_tile(ipu, tile or 0)
        tiles = by_ipu[ipu // self.shards]
        return memory_use(
            self._memory, search, category, [tiles if tile is None else tiles[tile : tile + 1]], 1
        )

    def addresses(self, ipu: int, tile: int, absolute: bool = False) -> Ints:
        """The address of each of `variables` on a tile, or -1 if it is not there.

        The highest ends at `peak_bytes`. Only `absolute` addresses count the free memory that lies
        below the interleaved variables.
        """
        held, addresses = self._occupancy(ipu, tile), np.full(len(self.variables), -1)
        addresses[held.numbers] = np.where(held.sizes > 0, held.addresses, -1)[:, 0]
        if absolute:
            lift = Regions.of(self.target).lift(int(self.peak_bytes[ipu, tile]))
            addresses[np.array([x.interleaved for x in self.variables], bool) & (addresses >= 0)] += lift
        return addresses

    def step_tiles(self, step: Step) -> TileCounts:
        """What one execution of the step asks of each tile."""
        rows = (step.compute_row, step.received_row, step.sent_row)
        return TileCounts(*(self._dense(self._execution.counts.rows[row]) for row in rows))

    def variable_tiles(self, variable: Variable) -> Ints:
        """A variable's bytes, by [ipu, tile]."""
        return self._dense(self._memory.counts.rows[variable.bytes_row])

    def reserved_tiles(self, category: str) -> Ints:
        """The bytes of a category that is not variables, such as "exchange code", by [ipu, tile]."""
        if category not in self._memory.reserved_rows:
            raise unknown("category", category, self._memory.reserved_rows)
        return self._dense(self._memory.counts.rows[self._memory.reserved_rows[category]])

    @cached_property
    def _execution(self) -> Execution:
        return self._parts.execution()

    @cached_property
    def _memory(self) -> Memory:
        return self._parts.memory()

    @property
    def _placement(self) -> Placement:
        return self._placement_of(self._all_tiles)

    @property
    def _all_tiles(self) -> range:
        return range(self.one_shard.peak_bytes.size)

    @cached_property
    def _placement_of(self) -> Callable[[range], Placement]:
        return cache(self._parts.placement)

    def _occupancy(self, ipu: int, tile: int) -> Occupancy:
        self._check_tile(ipu, tile)
        number = ipu // self.shards * self.target.tiles + tile
        tiles = range(number, number + 1)
        # Findings and advice look only at each IPU's fullest tile, so they need not wait for all the others.
        placement = self._placement_of(tiles) if tile == self.peak_bytes[ipu].argmax() else self._placement
        return Occupancy(self._memory, placement, tiles, self.one_shard.peak_bytes)

    def _dense(self, counts: PerTile) -> Ints:
        recorded = self.one_shard.peak_bytes
        return counts.dense(0, recorded.size).reshape(recorded.shape).repeat(self.shards, 0)

    def _real(self, records: list[RecordT], real: Callable[[RecordT, int], RecordT]) -> list[RecordT]:
        return records if self.shards == 1 else [real(each, self.shards) for each in records]

    def _check_tile(self, ipu: int, tile: int) -> None:
        if not (0 <= ipu < self.ipus and 0 <= tile < self.target.tiles):
            raise Error(
                f"there is no tile {tile} of IPU {ipu}: the IPUs go from 0 to {self.ipus - 1}, "
                f"and their tiles from 0 to {self.target.tiles - 1}"
            )

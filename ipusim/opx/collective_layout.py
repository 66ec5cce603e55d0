"""The tiles on which a collective of tensor parallelism is done.

Only so many tiles have packets on a link at once. So a token's activations cross far sooner from a few dozen
tiles than from the thousand on which a matmul has left them, and that repays gathering them first.
"""

from functools import lru_cache

from ipusim.dtypes import DType, device_bytes
from ipusim.profile.phases import step_cycles
from ipusim.target import Target
from ipusim.tile import Graph, Layout, Shards, mapping
from ipusim.tile.boxes import holdings
from ipusim.tile.collective_plan import Kind
from ipusim.tile.collective_traffic import phases_for
from ipusim.tile.system import System
from ipusim.tile.traffic import fetch
from ipusim.tile.work import Work

_MOST_BYTES = 1024  # of the whole on one tile; a backward pass may keep every layer's result there


def quickest_layout(g: Graph, kind: Kind, given: Layout, dtype: DType) -> Layout:
    """For one shard's operand or result, whichever is the smaller: as given, or on fewer tiles."""
    return _quickest(kind, given, device_bytes(dtype), g.tiles, g.target, g.system)


@lru_cache(256)
def _quickest(
    kind: Kind, given: Layout, item_bytes: int, tiles: range, target: Target, system: System
) -> Layout:
    slices, grain = 1 if kind == "all-reduce" else system.shards, target.vector_bytes // item_bytes

    def cycles(layout: Layout) -> int:
        phases = phases_for(kind, Shards(), mapping.stacked(layout, slices), item_bytes, target, system)
        moved = () if layout is given else (fetch(given, holdings(layout), item_bytes, target),)
        there_and_back = 2 * step_cycles(Work(moved), target, system).total
        return sum(phase.cycles for phase in phases) + there_and_back

    counts = (2**power for power in range(len(given.elements.tiles()).bit_length()))
    compact = (mapping.balanced(given.shape, tiles[:count], grain, grain) for count in counts)
    roomy = [x for x in compact if x.elements.max() * slices * item_bytes <= _MOST_BYTES]
    return min([given, *roomy], key=cycles)

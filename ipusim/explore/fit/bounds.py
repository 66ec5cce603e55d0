"""What the profiles so far rule out for a mix that has had none.

Stages and replicas only share out the work on a micro-batch, and the weights. So the least that any profile
spent on those bounds every mix with as many shards. More shards at best divide both evenly, and fewer have no
less to do on their tiles. The host, the links between stages, the update and recomputation count as free.
A batch takes no less time than a part of it does.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ipusim.explore.fit.mixes import Job
from ipusim.profile import Profile
from ipusim.profile.records import MODEL_STATE, WEIGHTS

_SLACK = 0.05  # another split lays some tensors out differently, which can save this share
_SMALLER_BATCH = 0.5  # of the cycles for each sample, at best, since its ops may need fewer slices


class _Needs(NamedTuple):
    """Of one shard, over all its stages."""

    tile_cycles: float  # for a micro-batch
    collective_cycles: float
    stored_ipus: float  # that its weights and state would fill


class Bounds:
    def __init__(self) -> None:
        self._least: dict[tuple[int, int], _Needs] = {}  # by a job's shards and parts

    def learn(self, job: Job, profile: Profile, forward_names: Collection[str]) -> None:
        needs = _needs(profile.one_shard, job.options.iterations * job.options.accumulation, forward_names)
        key = job.shards, job.parts
        self._least[key] = _Needs(*map(min, needs, self._least.get(key, needs)))

    def least_cycles(self, job: Job) -> float:
        """From one micro-batch of the given size to the next, over all replicas."""
        cycles = [0.0]
        for (shards, parts), needs in self._least.items():
            share = 1 if parts >= job.parts else _SMALLER_BATCH * parts / job.parts
            if job.shards % shards == 0:
                cycles.append(share * (needs.tile_cycles + needs.collective_cycles) * shards / job.shards)
            elif shards % job.shards == 0:
                cycles.append(share * needs.tile_cycles)
        return (1 - _SLACK) * max(cycles) * job.parts / job.concurrency

    def is_too_small(self, job: Job) -> bool:
        """Whether the weights and state alone overflow a replica."""
        return any(
            job.shards % shards == 0 and (1 - _SLACK) * needs.stored_ipus * shards > job.ipus
            for (shards, _), needs in self._least.items()
        )


def _needs(shard: Profile, micro_batches: int, forward_names: Collection[str]) -> _Needs:
    on_tiles = collectives = 0
    for step in shard.steps:
        name, added_by = step.origin.name, step.origin.added_by
        if step.executions < micro_batches or added_by == "Recompute":
            continue
        if step.across_shards:
            collectives += step.executions * step.cycles.total
        elif step.kind == "compute" and not step.links and (name in forward_names or added_by == "Autodiff"):
            on_tiles += step.executions * step.cycles.total
    stored = (x for x in shard.variables if x.category in (WEIGHTS, MODEL_STATE))
    size = sum(int(shard.variable_tiles(x).sum()) for x in stored)
    capacity = shard.target.tiles * shard.target.tile_bytes
    return _Needs(on_tiles / micro_batches, collectives / micro_batches, size / capacity)

"""The ways to share IPUs among stages, tensor parallelism and replicas that the given options leave open."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ipusim.compiler.batch import Batch
from ipusim.compiler.distribution import in_flight, most_stages
from ipusim.compiler.options import LENGTHS, Options
from ipusim.compiler.plan import overridden
from ipusim.errors import Error
from ipusim.profile.words import counted

_ITERATIONS_A_STAGE = 32  # filling and draining then take less than 3% of a run
_FILLINGS = 4  # of a training pipeline in each update, for which its ramps take about a tenth of the time

_Choice: TypeAlias = tuple[dict[str, Any], int]  # a job's keywords and parts, before they are checked


class Job(NamedTuple):
    """One mix, as the options of a search."""

    keywords: dict[str, Any]
    options: Options
    parts: int = 1
    """How many of its micro-batches make one of the size that was given."""

    @property
    def stages(self) -> int:
        return self.options.ipu_groups or 1

    @property
    def shards(self) -> int:
        return self.options.tensor_parallel

    @property
    def ipus(self) -> int:
        """In one replica."""
        return self.stages * self.shards

    @property
    def micro_batches(self) -> int:
        """Of the given size, in one run over all replicas. Mixes are compared by the cycles for each."""
        return self.options.iterations * self.options.accumulation * self.options.replicas // self.parts

    @property
    def concurrency(self) -> float:
        """The most micro-batches that are worked on at once, on average over a run."""
        if self.keywords.get("pipeline") is False:
            return self.options.replicas
        depth = in_flight(self.options)
        return self.options.replicas * self.stages * depth / (depth + self.stages - 1)


def jobs_of(
    given: Mapping[str, Any], total_ipus: int | None, decodes: bool, batch: Batch | None = None
) -> list[Job]:
    """Without `total_ipus`, only a decoder has a choice: how many of its IPUs share each layer.

    In training, `batch` may be divided among replicas, or into the micro-batches of a pipeline.
    """
    if total_ipus:
        choices = list(_within(total_ipus, given, batch))
    elif decodes and "ipus" in given and not given.keys() & {"tensor_parallel", "split", "stage_ipus"}:
        choices = [({**given, "tensor_parallel": shards}, 1) for shards in _divisors(given["ipus"])]
    else:
        choices = [(dict(given), 1)]
    jobs, refusals = [], []
    for keywords, parts in choices:
        try:
            jobs.append(Job(keywords, Options.of(keywords), parts))
        except Error as error:  # as when shard_state is given, and this mix has one replica
            refusals.append(error)
    if not jobs:
        raise refusals[0]
    if not total_ipus:
        return jobs
    jobs = [_with_full_pipeline(job) for job in jobs]
    possible = [job for job in jobs if not job.options.pipeline or 1 < job.stages <= most_stages(job.options)]
    return possible or [max(jobs, key=lambda job: job.stages)]  # the compiler then says what is wrong with it


def _within(total: int, given: Mapping[str, Any], batch: Batch | None) -> Iterator[_Choice]:
    """Each shape of a replica, with each number of replicas that is worth weighing."""
    fewest = given.get("replicas") or given.get("norm_replicas", 1)
    for stages, shards in _replica_shapes(total, fewest, given):
        keywords = {**given, "ipus": stages * shards, "tensor_parallel": shards}
        counts = range(fewest, total // (stages * shards) + 1, fewest)
        if "replicas" in given:
            yield keywords, 1
        elif "optimizer" not in given:  # the replicas never meet, so more of them are no slower
            yield keywords | {"replicas": counts[-1]}, 1
        elif choices := [each for count in counts for each in _sharings(keywords, count, stages, batch)]:
            yield from choices
        else:
            raise Error(
                f"norm_replicas is {fewest}, but that many replicas cannot share the samples of an update "
                "equally; give replicas too"
            )


def _sharings(keywords: dict[str, Any], replicas: int, stages: int, batch: Batch | None) -> Iterator[_Choice]:
    """The replicas share the samples of an update: its micro-batches as far as those go, and then the batch.

    So 4 replicas turn 2 micro-batches of 16 into one of 8 for each. There is no way if they do not divide.
    """
    by_accumulation = math.gcd(replicas, total := keywords.get("accumulation", 1))
    accumulation, parts = total // by_accumulation, replicas // by_accumulation
    keywords = keywords | {"replicas": replicas, "accumulation": accumulation}
    if parts == 1:
        yield keywords, 1
    if not batch or batch.size % parts:
        return
    size = batch.size // parts
    if parts > 1:
        # One sample alone gives a batch norm next to no statistics.
        shared_norms = {"norm_replicas": parts} if batch.is_normalised and size == 1 else {}
        yield overridden(shared_norms | keywords, batch.changed_to(size)), parts
    if keywords.get("pipeline") is not False and keywords.keys().isdisjoint(
        ("stale_weights", "norm_replicas")
    ):
        for factor in _filling_factors(stages, accumulation, size, batch.is_normalised):
            changes = batch.changed_to(size // factor) | {"accumulation": accumulation * factor}
            yield overridden(keywords, changes), parts * factor


def _filling_factors(stages: int, accumulation: int, size: int, is_normalised: bool) -> list[int]:
    """By which to divide a batch of this size, if there are too few micro-batches for a pipeline.

    The least that fills it has the most efficient micro-batches, and a larger one has shorter ramps.
    """
    depth = 2 * stages - 1
    factors = [x for x in _divisors(size) if accumulation * x >= depth and not (is_normalised and x == size)]
    if accumulation >= depth or not factors:
        return []
    ample = next((x for x in factors if accumulation * x >= _FILLINGS * depth), factors[-1])
    return sorted({factors[0], ample})


def _replica_shapes(total: int, replicas: int, given: Mapping[str, Any]) -> list[tuple[int, int]]:
    """Stages and shards. A model's heads and widths seldom divide by other numbers of shards than these."""
    room, proportions = total // replicas, given.get("memory_proportion")
    ipus = given.get("ipus") or (len(proportions) if isinstance(proportions, Sequence) else None)
    placed = _placed_stages(given)
    if shards := given.get("tensor_parallel"):
        widths = [shards]
    else:
        widths = sorted({*_divisors(ipus or room), *(1 << n for n in range(room.bit_length()))})
    if (least := ipus or (placed or 1) * (shards or 1)) > room:
        raise Error(
            f"total_ipus is {total}, but the other options need at least {least * replicas}: "
            f"{counted(replicas, 'replica')} of {counted(least, 'IPU')}; raise it, or give fewer of them"
        )
    shapes = [
        (stages, shards)
        for shards in widths
        for stages in range(1, room // shards + 1)
        if ipus in (None, stages * shards) and placed in (None, stages)
    ]
    if ipus and not shapes:  # the given ones disagree, or leave IPUs idle; that is for the compiler to judge
        return [(Options.of({"ipus": ipus, "tensor_parallel": shards}).ipu_groups or 1, shards or 1)]
    return shapes


def _placed_stages(given: Mapping[str, Any]) -> int | None:
    """The IPUs, or groups of them, that the given split occupies."""
    if "stage_ipus" in given:
        return int(max(given["stage_ipus"])) + 1
    return len(given["split"]) + 1 if "split" in given else None


def _with_full_pipeline(job: Job) -> Job:
    """In inference, a pipeline gets the batches that fill it, or it could not compete with replicas.

    Host transfers that overlap compute are a pipeline too. Where the micro-batches are fixed and too few, the
    stages take turns.
    """
    has_stages = job.stages > 1 and job.keywords.get("pipeline") is not False
    overlaps = job.options.prefetch or job.options.io_tiles
    if (has_stages or overlaps) and not job.keywords.keys() & {"optimizer", "iterations", *LENGTHS}:
        keywords = job.keywords | {"iterations": _ITERATIONS_A_STAGE * job.stages}
    elif has_stages and job.stages > most_stages(job.options):
        keywords = {"pipeline": False} | job.keywords
    else:
        return job
    return Job(keywords, Options.of(keywords), job.parts)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]

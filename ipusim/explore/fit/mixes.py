"""The ways to share IPUs among stages, tensor parallelism and replicas that the given options leave open."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ipusim.compiler.distribution import in_flight, most_stages
from ipusim.compiler.options import LENGTHS, Options
from ipusim.errors import Error
from ipusim.profile.words import counted

_ITERATIONS_A_STAGE = 32  # filling and draining then take less than 3% of a run


class Job(NamedTuple):
    """One mix, as the options of a search."""

    keywords: dict[str, Any]
    options: Options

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
        """In one run, over all replicas."""
        return self.options.iterations * self.options.accumulation * self.options.replicas

    @property
    def concurrency(self) -> float:
        """The most micro-batches that are worked on at once, on average over a run."""
        if self.keywords.get("pipeline") is False:
            return self.options.replicas
        depth = in_flight(self.options)
        return self.options.replicas * self.stages * depth / (depth + self.stages - 1)


def jobs_of(given: Mapping[str, Any], total_ipus: int | None, decodes: bool) -> list[Job]:
    """Without `total_ipus`, only a decoder has a choice: how many of its IPUs share each layer."""
    if total_ipus:
        choices = list(_within(total_ipus, given))
    elif decodes and "ipus" in given and not given.keys() & {"tensor_parallel", "split", "stage_ipus"}:
        choices = [{**given, "tensor_parallel": shards} for shards in _divisors(given["ipus"])]
    else:
        choices = [dict(given)]
    jobs, refusals = [], []
    for keywords in choices:
        try:
            jobs.append(Job(keywords, Options.of(keywords)))
        except Error as error:  # as when shard_state is given, and this mix has one replica
            refusals.append(error)
    if not jobs:
        raise refusals[0]
    if not total_ipus:
        return jobs
    jobs = [_with_full_pipeline(job) for job in jobs]
    possible = [job for job in jobs if not job.options.pipeline or 1 < job.stages <= most_stages(job.options)]
    return possible or [max(jobs, key=lambda job: job.stages)]  # the compiler then says what is wrong with it


def _within(total: int, given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A chosen replica takes its share of the micro-batches, so an update keeps its samples."""
    fewest = given.get("replicas") or given.get("norm_replicas", 1)
    for stages, shards in _replica_shapes(total, fewest, given):
        keywords = {**given, "ipus": stages * shards, "tensor_parallel": shards}
        if "replicas" in given:
            yield keywords
            continue
        counts = range(fewest, total // (stages * shards) + 1, fewest)
        if "optimizer" not in given:  # the replicas never meet, so more of them are no slower
            yield keywords | {"replicas": counts[-1]}
            continue
        if (accumulation := given.get("accumulation", 1)) % fewest:
            raise Error(
                f"norm_replicas is {fewest}, but that many replicas cannot share the {accumulation} "
                "micro-batches of an update equally; give replicas too"
            )
        for replicas in (each for each in counts if accumulation % each == 0):
            yield keywords | {"replicas": replicas, "accumulation": accumulation // replicas}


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
    return Job(keywords, Options.of(keywords))


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]

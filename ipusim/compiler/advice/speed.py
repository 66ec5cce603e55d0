"""The remedies for each kind of finding about time. A remedy's `slowdown` is its forecast, and is below 1.

The factors in these forecasts are rough guesses. They only rank the advice, and weed out what cannot pay.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from ipusim.compiler.advice import memory
from ipusim.compiler.advice.caveats import LARGER_UPDATE, TAKES_IPUS, WHOLE_PIXELS
from ipusim.compiler.advice.forecast import is_update, scaling
from ipusim.compiler.advice.job import SHARE_OF_BITS, Job
from ipusim.compiler.remedies import PROPORTIONS, Remedy
from ipusim.profile import Finding, Step
from ipusim.profile.findings.finding import LARGE_INPUT, LATENCY, LAYOUTS, SHORT_STEPS
from ipusim.profile.records import LOADED_WEIGHTS, OPTIMIZER_STATE, WEIGHTS
from ipusim.target.links import host_seconds

_WORTHWHILE = 0.02  # of the run; a forecast of less is within its own error
_SPARE = 0.02  # of a tile, which a forecast must leave free
_SPARE_IF_SCALED = 0.08  # other sizes get other plans, so such a forecast is rougher
_ROUNDS = 8  # micro-batches for each stage of a pipeline, so that it is full for most of a run
_LONGER = 4  # times the micro-batches
_OVERLAPPED = 16  # micro-batches in a run, of which one's transfers stay exposed
_IO_SHARES = [tiles / 1472 for tiles in (16, 32, 64, 128, 256)]  # of the tiles, for host I/O
_LOADING_SHARE = 128 / 1472  # of the tiles, for loading weights
_TRUSTED = 0.8  # of a gain that ideal arithmetic gives
_SAVED_IN_HALF = 0.4  # of a step's cycles: a little under half, since casts are added
_STEP_CYCLES = 1000  # that a step takes however little it does, with the casts that it may gain
_FEW_ROWS = 0.25  # of peak; a matmul below it mostly waits for its weights


def for_finding(job: Job, finding: Finding) -> list[Remedy]:
    """By their gains, which count half with a caveat. Those that take more IPUs come last."""

    def rank(remedy: Remedy) -> tuple[bool, float]:
        return TAKES_IPUS in remedy.caveats, (remedy.slowdown - 1) / (2 if remedy.caveats else 1)

    remedies = (each for propose in _proposers(finding) for each in propose(job, finding))
    least = 0 if finding.kind == "bfloat16" else _WORTHWHILE  # which half is sure to speed up
    return sorted((x for x in remedies if x.slowdown < 1 - least and _has_room(job, x)), key=rank)


def by_hand(job: Job, finding: Finding) -> str:
    """What no option can do. The profiler's own words stand where they ask for a change to the model."""
    if _larger_batch in _proposers(finding) and job.batch is None and job.profile.fits:
        return "This model's shapes are fixed, so build it with more samples in its inputs."
    match finding.kind:
        case "mapping":
            return finding.remedy
        case "rearrangement" if LAYOUTS not in finding.causes:
            return finding.remedy
        case "host" if not finding.causes:
            return finding.remedy
        case "pipeline balance" | "links" if job.partition.by_attributes:
            return finding.remedy
        case "pipeline balance" if not for_finding(job, finding):
            return f"No faster split is likely to fit, so the model itself must change. {finding.remedy}"
    return ""


def _proposers(finding: Finding) -> tuple[Callable[[Job, Finding], Iterable[Remedy]], ...]:
    match finding.kind:
        case "host" if LATENCY in finding.causes:
            return _larger_batch, _io_tiles
        case "host":
            return _bytes_for_images, _prefetch, _io_tiles, _half
        case "utilisation":
            return _half, _larger_batch, _half_partials, _higher_proportion, _more_replicas
        case "op type" if SHORT_STEPS in finding.causes:
            return (_larger_batch,)
        case "op type" | "bfloat16":
            return (_half,)
        case "tile balance":
            return (_larger_batch,)
        case "streaming memory" if LOADED_WEIGHTS in finding.causes:
            return _weights_on_chip, _larger_batch, _fewer_bits, _half, _overlapped_loads
        case "streaming memory":
            return _state_on_chip, _rarer_updates, _less_state
        case "all-reduce":
            return (_rarer_updates,)
        case "serial IPUs":
            return _pipeline, _shards_for_stages
        case "pipeline balance" | "links":
            return (_another_split,)
        case "pipeline ramp":
            return (_longer_pipeline,)
        case "shard collectives":
            return _larger_batch, _replicas_for_shards
    return ()


def _has_room(job: Job, remedy: Remedy) -> bool:
    """It should fit afterwards, or at least need no more than it does."""
    if not remedy.scale and not remedy.saved_bytes:
        return True
    room = (1 - (_SPARE_IF_SCALED if remedy.scale else _SPARE)) * job.profile.target.tile_bytes
    return job.tile().peak(remedy) <= max(room, job.tile().memory.peak_bytes)


def _saving(job: Job, remedy: Remedy, cycles: float) -> Remedy:
    return replace(remedy, slowdown=1 - cycles / max(job.profile.cycles.total, 1))


def _cycles(steps: Iterable[Step]) -> int:
    return sum(step.critical_executions * step.cycles.total for step in steps)


def _keeping_samples(job: Job, remedy: Remedy, factor: int) -> Remedy:
    """For one that takes `factor` times the samples at once. It accumulates less, or says that it cannot."""
    options = job.options
    if not options.optimizer:
        return remedy
    if options.accumulation % factor or options.pipeline:  # a pipeline needs its micro-batches to stay full
        return replace(remedy, caveats=(*remedy.caveats, LARGER_UPDATE))
    return replace(remedy, changes={**remedy.changes, "accumulation": options.accumulation // factor})


def _larger_batch(job: Job, finding: Finding) -> Iterator[Remedy]:
    """More samples share what a micro-batch costs at any size: latencies, syncs and loading the weights."""
    options, profile, target = job.options, job.profile, job.profile.target
    if not job.batch or job.is_prefill or not profile.fits:
        return
    latency, fixed = target.cycles(target.host_latency_seconds), 0.0
    for step in profile.steps:
        if step.executions < options.iterations * options.accumulation:
            continue
        if step.is_remote:
            own: float = step.cycles.total
        elif step.kind.startswith("stream"):
            own = min(step.cycles.host, latency)
        else:
            own = min(
                step.cycles.total, step.cycles.sync + target.launch_cycles + target.exchange_latency_cycles
            )
            is_starved = (
                step.plan and step.cycles_at_peak < _FEW_ROWS * step.cycles.total and not job.has_slices
            )
            own = max(own, step.cycles.total / 3 if is_starved else 0)
        fixed += step.critical_executions * own
    for factor in (4, 2):
        changes = job.batch.changed_to(factor * job.batch.size)
        scale = job.tile().for_batch(factor, job.is_decoder)
        remedy = _keeping_samples(job, Remedy(changes, caveats=job.batch_caveats, scale=scale), factor)
        if _has_room(job, remedy):
            yield _saving(job, remedy, fixed * (1 - 1 / factor))
            return


def _half(job: Job, finding: Finding) -> Iterator[Remedy]:
    """Transfers halve, and arithmetic more than halves. What each step costs to start stays."""
    target = job.profile.target
    start = target.cycles(target.host_latency_seconds)
    saved = 0.0
    concerned = set(finding.ops)
    for step in job.profile.steps:
        if not (step.is_remote if finding.kind == "streaming memory" else step.origin.name in concerned):
            continue
        if is_update(step.origin):  # which stays in float
            continue
        fixed = start if step.cycles.host else _STEP_CYCLES
        saved += step.critical_executions * max(step.cycles.total - fixed, 0) * _SAVED_IN_HALF
    return (_saving(job, each, saved) for each in islice(memory.half(job), 1))


def _half_partials(job: Job, finding: Finding) -> Iterator[Remedy]:
    target, steps = job.profile.target, job.profile.steps
    gathering = sum(x.critical_executions * y.cycles for x in steps for y in x.moves if y.cause == "partials")
    at_peak = sum(x.critical_executions * x.cycles_at_peak for x in steps if x.plan and x.kind == "compute")
    computing = at_peak * (1 - target.amp_units_half / target.amp_units_half_partials)
    return (_saving(job, each, gathering / 3 + computing) for each in memory.half_partials(job))


def _higher_proportion(job: Job, finding: Finding) -> Iterator[Remedy]:
    """Fewer slices. Each op's temporaries may grow by all that it is newly allowed."""
    now, tile_bytes = float(np.max(job.options.memory_proportion)), job.profile.target.tile_bytes
    sliced = {step.origin for step in job.profile.steps if "serial" in step.plan}
    moving = sum(x.critical_executions * x.cycles.exchange for x in job.profile.steps if x.origin in sliced)
    for share in (each for each in reversed(PROPORTIONS) if each > 1.5 * now):
        remedy = Remedy({"memory_proportion": share}, saved_bytes=(now - share) * tile_bytes)
        if _has_room(job, remedy):
            yield _saving(job, remedy, 0.3 * moving * (1 - now / share))
            return


def _more_replicas(job: Job, finding: Finding) -> Iterator[Remedy]:
    """The IPUs of a machine share the host and the streaming memory, and training sums the gradients."""
    options, profile, target = job.options, job.profile, job.profile.target
    if job.is_prefill or not profile.fits:
        return
    weights = job.tile().memory.categories.get(WEIGHTS, 0)
    summing = options.iterations * target.cycles(4 * weights * target.tiles / target.link_bytes_per_second)
    added = profile.cycles.host + (summing if options.optimizer else 0)
    buffers = weights if options.optimizer and options.replicas == 1 else 0
    remedy = Remedy({"replicas": 2 * options.replicas}, saved_bytes=-buffers / 2, caveats=(TAKES_IPUS,))
    remedy = _keeping_samples(job, remedy, 2)
    if "accumulation" in remedy.changes:  # so each update's own cost comes twice as often
        added += summing + _cycles(step for step in profile.steps if step.executions <= options.iterations)
    if 2 * added < profile.cycles.total:
        yield _saving(job, remedy, (profile.cycles.total - added) / 2)


def _streams(job: Job, kind: str = "stream") -> list[Step]:
    return [step for step in job.profile.steps if step.kind.startswith(kind)]


def _bytes_for_images(job: Job, finding: Finding) -> Iterator[Remedy]:
    images = [name for name in job.survey.images if name not in job.options.uint8_inputs]
    if images and LARGE_INPUT in finding.causes:
        streams = [step for step in _streams(job, "stream in") if step.origin.name in images]
        waiting = sum(step.critical_executions * step.cycles.host for step in streams)
        casting = sum(x.critical_executions * x.host_bytes for x in streams) / job.profile.target.tiles
        changes = {"uint8_inputs": [*job.options.uint8_inputs, *images]}
        remedy = Remedy(changes, caveats=(WHOLE_PIXELS,))
        yield _saving(job, remedy, waiting * (0.7 if job.survey.can_narrow else 0.45) - casting)


def _overlapping(job: Job) -> tuple[dict[str, int], int]:
    """The change that gives a run enough micro-batches to overlap, if it needs one, and their number."""
    options = job.options
    count = options.iterations * options.accumulation
    factor = math.ceil(_OVERLAPPED / count)
    return ({"iterations": factor * options.iterations} if factor > 1 else {}), factor * count


def _io_tiles(job: Job, finding: Finding) -> Iterator[Remedy]:
    """More of them pass the data on sooner, and leave fewer to compute."""
    profile, target, streams = job.profile, job.profile.target, _streams(job)
    if job.is_decoder or job.options.io_tiles or job.options.prefetch:
        return
    changes, count = _overlapping(job)
    host = sum(step.critical_executions * step.cycles.host for step in streams)
    chip, moved = profile.cycles.total - host, sum(x.critical_executions * x.host_bytes for x in streams)
    buffers, choices = sum(step.host_bytes for step in streams), []
    for tiles in {math.ceil(share * target.tiles) for share in _IO_SHARES}:
        if 4 * tiles <= target.tiles and 3 * buffers < tiles * target.tile_bytes:
            crowding = target.tiles / (target.tiles - tiles)
            copying = moved / tiles / target.exchange_bytes_per_cycle
            busy = (chip * 1.05 * crowding, host + copying)
            choices.append((max(busy[0] + copying, busy[1]) + min(busy) / count, tiles, crowding))
    if choices:
        cycles, tiles, crowding = min(choices)
        remedy = Remedy({"io_tiles": tiles} | changes, scale=lambda _: crowding)
        yield _saving(job, remedy, profile.cycles.total - cycles)


def _prefetch(job: Job, finding: Finding) -> Iterator[Remedy]:
    """It pays where the IPUs read streaming memory faster than the host's link can feed them all."""
    options, profile, target = job.options, job.profile, job.profile.target
    if job.is_decoder or options.io_tiles or options.prefetch or not target.streaming_bytes:
        return
    (changes, count), inputs = _overlapping(job), _streams(job, "stream in")
    host = sum(step.critical_executions * step.cycles.host for step in inputs)
    moved = sum(step.critical_executions * step.host_bytes for step in inputs)
    readers = range(0, profile.ipus * profile.replicas, profile.ipus)
    reading = target.cycles(host_seconds(target, dict.fromkeys(readers, moved), is_remote=True))
    cycles = max(profile.cycles.total - host + reading, host) + host / count
    yield _saving(job, Remedy({"prefetch": True} | changes), profile.cycles.total - cycles)


def _remote_bytes(job: Job) -> float:
    """On a tile, were all that is loaded kept there."""
    loads = (step for step in job.profile.steps if step.kind == "remote load")
    return 1.1 * sum(step.host_bytes for step in loads) / job.profile.target.tiles


def _weights_on_chip(job: Job, finding: Finding) -> Iterator[Remedy]:
    if job.options.offload_weights:
        yield _saving(
            job, Remedy({"offload_weights": False}, saved_bytes=-_remote_bytes(job)), finding.cycles
        )


def _state_on_chip(job: Job, finding: Finding) -> Iterator[Remedy]:
    if job.options.offload_state:
        yield _saving(job, Remedy({"offload_state": False}, saved_bytes=-_remote_bytes(job)), finding.cycles)


def _fewer_bits(job: Job, finding: Finding) -> Iterator[Remedy]:
    for remedy in memory.fewer_bits(job):
        share = SHARE_OF_BITS[remedy.changes["weight_bits"]] / job.weight_share
        yield _saving(job, remedy, _TRUSTED * finding.cycles * (1 - share))


def _overlapped_loads(job: Job, finding: Finding) -> Iterator[Remedy]:
    target, cycles = job.profile.target, job.profile.cycles
    if not job.options.io_tiles and (tiles := round(_LOADING_SHARE * target.tiles)):
        copying = finding.cycles * target.streaming_ipu_bytes_per_second / target.clock_hz
        copying /= tiles * target.exchange_bytes_per_cycle
        remedy = Remedy({"io_tiles": tiles}, scale=lambda _: target.tiles / (target.tiles - tiles))
        yield _saving(job, remedy, min(cycles.compute, finding.cycles) / 2 - 0.1 * cycles.compute - copying)


def _rarer_updates(job: Job, finding: Finding) -> Iterator[Remedy]:
    options = job.options
    if options.optimizer and not (options.stale_weights and options.accumulation == 1):
        at_updates = (x for x in job.profile.steps if x.executions <= options.iterations)
        cycles = _cycles(step for step in at_updates if step.is_remote or step.reduced_bytes)
        accumulators = job.tile().memory.categories.get(WEIGHTS, 0) * (options.accumulation == 1)
        changes = {"accumulation": _LONGER * options.accumulation}
        remedy = Remedy(changes, saved_bytes=-accumulators, caveats=(LARGER_UPDATE,))
        yield _saving(job, remedy, cycles * (1 - 1 / _LONGER))


def _less_state(job: Job, finding: Finding) -> Iterator[Remedy]:
    options = job.options
    if options.replicas > 1 and not options.shard_state:
        yield _saving(
            job, Remedy({"shard_state": True}), _TRUSTED * finding.cycles * (1 - 1 / options.replicas)
        )
    yield from (_saving(job, each, 0.3 * finding.cycles) for each in memory.half_state(job))


def _pipeline(job: Job, finding: Finding) -> Iterator[Remedy]:
    """In training, with recomputation if the stashes would not fit without."""
    options, profile, stages = job.options, job.profile, job.partition.ipus
    if not job.survey.can_pipeline or not job.splits:
        return
    name, count = job.micro_batches
    wanted = _ROUNDS * stages * (2 if options.optimizer else 1)
    longer = count if 2 * count >= wanted else count * math.ceil(wanted / count)
    caveats = (LARGER_UPDATE,) if options.optimizer and longer > count else ()
    accumulators = job.tile().memory.categories.get(WEIGHTS, 0) * (bool(options.optimizer) and count == 1)
    for recomputed in dict.fromkeys([bool(options.recompute), bool(options.optimizer)]):
        if not (after := job.splits.pipelined(stages, longer, recomputed)):
            return
        changes = {"pipeline": True} | ({name: longer} if longer > count else {})
        changes |= {"recompute": True} if recomputed and not options.recompute else {}
        saved_bytes = min(job.tile().memory.peak_bytes - after.peak_bytes - accumulators, 0)
        slowdown = (after.cycles / longer) / (profile.cycles.total / count)
        remedy = Remedy(changes, saved_bytes=saved_bytes, slowdown=slowdown, caveats=caveats)
        if _has_room(job, remedy):
            yield remedy
            return


def _shards_for_stages(job: Job, finding: Finding) -> Iterator[Remedy]:
    """All IPUs then work on each layer, and meet after about every third matmul."""
    profile, target = job.profile, job.profile.target
    products = [step for step in profile.steps if step.plan and step.origin.type.endswith("MatMul")]
    meeting = 4 * target.external_sync_cycles + target.cycles(4 * profile.ipus * target.link_latency_seconds)
    divided = sum(x.critical_executions * (max(x.cycles.total - _STEP_CYCLES, 0)) for x in products)
    divided += _cycles(step for step in profile.steps if step.is_remote)
    meetings = sum(step.critical_executions for step in products) / 3
    if job.is_decoder and not job.partition.by_attributes:
        saved = 0.7 * divided * (1 - 1 / job.partition.ipus) - meetings * meeting
        yield _saving(job, Remedy(job.with_ipus(1, profile.ipus)), saved)


def _replicas_for_shards(job: Job, finding: Finding) -> Iterator[Remedy]:
    """Twice as many copies, each on half as many IPUs."""
    options = job.options
    if options.tensor_parallel % 2 == 0 and not job.is_prefill and not options.optimizer:
        changes = job.with_ipus(job.partition.ipus, options.tensor_parallel // 2)
        scale = scaling(lambda x: x.category != OPTIMIZER_STATE, 2)
        remedy = Remedy(changes | {"replicas": 2 * options.replicas}, scale=scale)
        yield _saving(job, remedy, finding.cycles / 2 - job.profile.cycles.host / 2)


def _another_split(job: Job, finding: Finding) -> Iterator[Remedy]:
    if job.partition.ipus > 1 and not job.is_decoder and job.splits and job.splits.best:
        changes, (cycles, peak) = job.splits.best
        remedy = Remedy(changes, saved_bytes=min(job.tile().memory.peak_bytes - peak, 0))
        yield _saving(job, remedy, _TRUSTED * (job.profile.cycles.total - cycles))


def _longer_pipeline(job: Job, finding: Finding) -> Iterator[Remedy]:
    name, count = job.micro_batches
    remedy = Remedy({name: _LONGER * count}, caveats=(LARGER_UPDATE,) if name == "accumulation" else ())
    yield _saving(job, remedy, finding.cycles * (1 - 1 / _LONGER))

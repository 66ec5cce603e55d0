"""The remedies for a tile that is too full, or has too much code. doses.py chooses among them.

Each `slowdown` is a rough guess, which only decides the order. Each `scale` is for the forecast of memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ipusim.compiler.advice import forecast
from ipusim.compiler.advice.caveats import (
    LARGER_UPDATE,
    RELOADS_WEIGHTS,
    ROUNDS_MORE,
    SHORTER_PROMPTS,
    SHORTER_TEXTS,
    TAKES_IPUS,
)
from ipusim.compiler.advice.forecast import Tile, scaling
from ipusim.compiler.advice.job import SHARE_OF_BITS, Job
from ipusim.compiler.distribution import memory_proportions
from ipusim.compiler.remedies import (
    PROPORTIONS,
    Remedy,
    less_code,
    more_attention_pieces,
    offloading,
    training_savings,
)
from ipusim.compiler.survey import PIECES
from ipusim.passes.globs import matches
from ipusim.profile import Finding, Variable
from ipusim.profile.records import (
    EXCHANGE_BUFFERS,
    LOADED_WEIGHTS,
    MODEL_STATE,
    OPTIMIZER_STATE,
    STASHES,
    TEMPORARIES,
    WEIGHTS,
)

_CODE_GROWTH = 0.3  # of the exchange code, each time that the memory proportion is halved
_FACTORS = (2, 4, 8, 16)
_STORED = (WEIGHTS, OPTIMIZER_STATE, MODEL_STATE)


def for_code(job: Job) -> Iterator[Remedy]:
    options = job.options
    if "Outline" in options.disable_passes:
        yield Remedy({"disable_passes": [name for name in options.disable_passes if name != "Outline"]})
    for remedy in less_code(job.profile, options):
        if "serialize" in remedy.changes:
            yield remedy
        elif job.has_slices:
            yield Remedy({"memory_proportion": float(np.max(remedy.changes["memory_proportion"]))})
    yield from _more_stages(job, job.tile(job.profile.code_need.ipu))


def by_hand(job: Job, finding: Finding) -> str:
    """What no option can do."""
    if finding.kind == "mapping":
        return finding.remedy
    if finding.causes[0] in (STASHES, TEMPORARIES, EXCHANGE_BUFFERS) and job.batch is None:
        return "This model's shapes are fixed, so build it with fewer samples in its inputs."
    return "Choose an optimiser that keeps less state." if finding.causes[0] == OPTIMIZER_STATE else ""


def half(job: Job) -> Iterator[Remedy]:
    if job.survey.can_narrow and job.options.precision not in ("half", "fp8"):
        yield Remedy(
            {"precision": "half"}, caveats=(ROUNDS_MORE,), scale=forecast.in_half_with_float_partials
        )
        if job.options.partials != "half" and not job.is_decoder:
            changes = {"precision": "half", "partials": "half"}
            yield Remedy(changes, slowdown=1.2, caveats=(ROUNDS_MORE,), scale=forecast.in_half)


def half_partials(job: Job) -> Iterator[Remedy]:
    """A decoder's steps have too few rows to gain."""
    options = job.options
    if not (
        job.survey.can_narrow or job.is_decoder or options.partials == "half" or options.precision == "fp8"
    ):
        scale = scaling(forecast.is_partials, 0.75)
        yield Remedy({"partials": "half"}, slowdown=1.2, caveats=(ROUNDS_MORE,), scale=scale)


def fewer_bits(job: Job) -> Iterator[Remedy]:
    """Only the weights of matmuls shrink, and not those that the file has quantised."""
    options, variables = job.options, job.profile.variables
    if options.optimizer or options.precision == "fp8":
        return
    products = (x for x in job.profile.steps if x.origin.type in ("MatMul", "QuantizedMatMul"))
    read = {variables[n] for step in products for n in step.variables}
    weights = {x for x in read if x.category in (WEIGHTS, LOADED_WEIGHTS)}
    weights = weights if options.weight_bits else set(filter(forecast.is_floating, weights))
    for bits, share in SHARE_OF_BITS.items():
        if job.survey.can_quantize and share < job.weight_share:
            scale = scaling(weights.__contains__, share / job.weight_share)
            yield Remedy({"weight_bits": bits}, slowdown=1.2, caveats=(ROUNDS_MORE,), scale=scale)


def _more_shards(job: Job, tile: Tile) -> Iterator[Remedy]:
    def is_divided(x: Variable) -> bool:
        is_cache = job.is_decoder and x.category == MODEL_STATE
        follows_a_weight = x.category in (*_STORED, LOADED_WEIGHTS) or tile.is_for_an_update(x)
        return is_cache or (follows_a_weight and job.is_of_a_matrix(x))

    for factor in () if job.partition.by_attributes else _FACTORS:
        changes = job.with_ipus(job.partition.ipus, factor * job.options.tensor_parallel)
        slowdown = 1.1 * factor**0.25
        yield Remedy(
            changes, slowdown=slowdown, caveats=(TAKES_IPUS,), scale=scaling(is_divided, 1.1 / factor)
        )


def half_state(job: Job) -> Iterator[Remedy]:
    options = job.options
    if options.optimizer and (moments := options.optimizer.moments) and options.state_precision != "half":
        kept = 1 if options.offload_state else 1 - moments / (moments + (options.accumulation > 1)) / 2
        scale = scaling(lambda x: x.category == OPTIMIZER_STATE and forecast.is_in_float(x), kept)
        yield Remedy({"state_precision": "half"}, caveats=(ROUNDS_MORE,), scale=scale)


def ladders(job: Job, tile: Tile) -> Iterator[Iterable[Remedy]]:
    """Each is one remedy, in ever larger doses."""
    yield from ([each] for each in _training_savings(job, tile))
    for of_tile in (
        _lower_proportions,
        _attention_pieces,
        _serialization,
        _another_split,
        _smaller_batches,
        _more_stages,
        _more_shards,
        _streamed_weights,
    ):
        yield of_tile(job, tile)
    for of_job in (
        half,
        half_partials,
        half_state,
        _narrower_stashes,
        fewer_bits,
        _shorter_texts,
        _shorter_prompts,
    ):
        yield of_job(job)


def _training_savings(job: Job, tile: Tile) -> Iterator[Remedy]:
    for remedy in training_savings(job.profile, job.options, tile.memory):
        if "recompute" in remedy.changes:
            scale = tile.for_recomputation(job.options.pipeline)
            yield replace(remedy, saved_bytes=0, scale=scale)
        elif "pipeline" in remedy.changes:  # one micro-batch's worth still waits for its gradients
            yield replace(remedy, saved_bytes=remedy.saved_bytes / 2, slowdown=2 * remedy.slowdown)
        elif "offload_state" not in remedy.changes:
            yield remedy
        elif job.can_stream(tile, OPTIMIZER_STATE):  # each weight's state comes back for its update
            largest = max(size for x, size in tile.held() if x.category == OPTIMIZER_STATE)
            yield replace(remedy, saved_bytes=remedy.saved_bytes - 2 * largest)


def _lower_proportions(job: Job, tile: Tile) -> Iterator[Remedy]:
    """More slices take more code, which must still fit."""
    profile, now = job.profile, float(np.min(job.options.memory_proportion))
    effective = float(np.min(memory_proportions(job.model.graph, job.options, profile.target)))
    for share in (each for each in reversed(PROPORTIONS) if each < now):
        code = _CODE_GROWTH * math.log2(now / share) * tile.memory.categories.get("exchange code", 0)
        if profile.code_need.bytes + code < profile.code_need.limit:
            scale = tile.for_proportion(effective * profile.target.tile_bytes, share / now)
            yield Remedy(
                {"memory_proportion": share}, saved_bytes=-code, slowdown=1 + 0.03 / share, scale=scale
            )


def _attention_pieces(job: Job, tile: Tile) -> Iterator[Remedy]:
    scale = scaling(lambda x: x.origin.name in job.profile.setup.attention_pieces, 0.5)
    return (
        replace(each, saved_bytes=0, scale=scale) for each in more_attention_pieces(job.profile, tile.memory)
    )


def _serialization(job: Job, tile: Tile) -> Iterator[Remedy]:
    """The planner slices a matmul by itself. Pieces save only a loss's logits, or a weight's gradient."""
    options, pieces = job.options, job.survey.pieces
    projections = job.survey.projections if options.tensor_parallel == 1 else []
    last = min((pieces.of(origin) or 0 for origin in projections), default=len(pieces.chain))

    def is_logits(x: Variable) -> bool:
        is_late = forecast.is_passing(x) and (pieces.of(x.origin) or 0) >= last
        return is_late and not forecast.is_planned(x) and not tile.is_weight_sized(x)

    def is_gradient(x: Variable) -> bool:
        return options.accumulation > 1 and x.origin.added_by == "Autodiff" and tile.is_weight_sized(x)

    origins = [x.origin for x in tile.at_peak if is_gradient(x)]
    origins += projections if any(map(is_logits, tile.at_peak)) else []
    names = {x for origin in origins for name in origin.sources for x in pieces.serializable.get(name, ())}
    names = {x for x in names & job.survey.long_enough if not any(matches(x, y) for y in options.serialize)}

    def shrinks(x: Variable) -> bool:
        return is_logits(x) or (is_gradient(x) and not names.isdisjoint(x.origin.sources))

    if names:
        changes = {"serialize": {**options.serialize, **dict.fromkeys(sorted(names), PIECES)}}
        yield Remedy(changes, slowdown=1.3, scale=scaling(shrinks, 1 / PIECES))


def _another_split(job: Job, tile: Tile) -> Iterator[Remedy]:
    """Only if some IPU has room for what this one lacks."""
    profile = job.profile
    has_room = profile.peak_bytes.max(axis=1).min() < min(profile.target.tile_bytes, tile.memory.peak_bytes)
    if has_room and job.partition.ipus > 1 and job.splits and job.splits.best:
        changes, (cycles, peak) = job.splits.best
        slowdown = max(cycles / profile.cycles.total, 1.1)
        yield Remedy(changes, saved_bytes=tile.memory.peak_bytes - peak, slowdown=slowdown)


def _narrower_stashes(job: Job) -> Iterator[Remedy]:
    options = job.options
    if options.optimizer and options.pipeline and options.stash_precision != "fp8":
        narrower = "half" if job.survey.can_narrow and not options.stash_precision else "fp8"
        scale = scaling(lambda x: x.category == STASHES and forecast.is_floating(x), 0.7)
        yield Remedy({"stash_precision": narrower}, slowdown=1.1, caveats=(ROUNDS_MORE,), scale=scale)


def _smaller_batches(job: Job, tile: Tile) -> Iterator[Remedy]:
    """In training, an update keeps its samples."""
    if not job.batch:
        return
    options, batch = job.options, job.batch.size
    accumulators = tile.memory.categories.get(WEIGHTS, 0) if options.accumulation == 1 else 0
    for factor in (each for each in _FACTORS if each <= batch):
        size = batch // factor
        if options.optimizer:
            size = next(each for each in range(size, 0, -1) if batch % each == 0)
        changes, scale = job.batch.changed_to(size), tile.for_batch(size / batch, job.is_decoder)
        remedy = Remedy(
            changes, slowdown=1.1 * (batch / size) ** 0.15, caveats=job.batch_caveats, scale=scale
        )
        if options.optimizer:
            changes = changes | {"accumulation": options.accumulation * batch // size}
            remedy = replace(remedy, changes=changes, saved_bytes=-accumulators)
        yield remedy


def _shorter_texts(job: Job) -> Iterator[Remedy]:
    length, prompt = job.options.max_length or 0, job.options.prompt_length or 0
    for factor in (each for each in _FACTORS if length // each > prompt):
        scale = scaling(lambda x: x.category == MODEL_STATE, 1 / factor)
        yield Remedy({"max_length": length // factor}, slowdown=1.5, caveats=(SHORTER_TEXTS,), scale=scale)


def _shorter_prompts(job: Job) -> Iterator[Remedy]:
    """With `max_length`, whose default follows the prompt's."""
    if (prompt := job.options.prompt_length or 0) > 1:
        changes = {"max_length": job.options.max_length, "prompt_length": prompt // 2}
        scale = scaling(lambda x: x.category == TEMPORARIES and prompt in forecast.extents(x), 0.6)
        yield Remedy(changes, slowdown=1.5, caveats=(SHORTER_PROMPTS,), scale=scale)


def _more_stages(job: Job, tile: Tile) -> Iterator[Remedy]:
    """No split parts a piece, so some IPU keeps at least the largest.

    A decoder's new stages would only wait for each other, so it gets more shards instead.
    """
    options, pieces = job.options, job.survey.pieces
    stored: Counter[int | None] = Counter()
    for x, size in tile.held():
        stored[pieces.of(x.origin)] += size * (x.category in _STORED)

    def is_shared_out(x: Variable) -> bool:
        return x.category in _STORED or (not options.pipeline and tile.waits(x))

    largest = max(stored.values(), default=0) / max(stored.total(), 1)
    for factor in () if job.partition.by_attributes or job.is_decoder else _FACTORS:
        if (stages := factor * job.partition.ipus) > len(pieces.chain):
            return
        changes, caveats = job.with_ipus(stages, options.tensor_parallel), [TAKES_IPUS]
        if options.pipeline:
            name, count = job.micro_batches
            if not (job.splits and job.splits.pipelined(stages, count, bool(options.recompute))):
                return
            if count < (depth := job.pipeline_depth(stages)):
                changes[name] = count * math.ceil(depth / count)
                caveats += [LARGER_UPDATE] * (name == "accumulation")
        scale = scaling(is_shared_out, min(1.2 * max(1 / factor, largest), 1))
        yield Remedy(changes, slowdown=factor**0.25, caveats=tuple(caveats), scale=scale)


def _streamed_weights(job: Job, tile: Tile) -> Iterator[Remedy]:
    """Each still comes to the tiles when it is needed: for an update whole, and else in pieces."""
    largest = max((size for x, size in tile.held() if x.category == WEIGHTS), default=0)
    loaded = largest if job.options.optimizer else largest / 2
    for remedy in offloading(job.profile, job.options) if job.can_stream(tile, WEIGHTS) else ():
        saved = 0.8 * tile.memory.categories.get(WEIGHTS, 0) - loaded
        yield replace(remedy, saved_bytes=saved, slowdown=10, caveats=(RELOADS_WEIGHTS,))

"""Changes of options that save memory, or give it back for speed, and which of them a profile calls for.

`fit` searches over them, `--suggest` profiles them one by one, and findings name them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.compiler.options import SCHEMA, Options, as_flags
from ipusim.dtypes import Array
from ipusim.profile import TileMemory, Variable
from ipusim.profile.figures import Figures
from ipusim.profile.records import (
    EXCHANGE_BUFFERS,
    LOADED_WEIGHTS,
    MODEL_STATE,
    OPTIMIZER_STATE,
    STASHES,
    TEMPORARIES,
    WEIGHTS,
)
from ipusim.tile.graph import MOST_IPUS

PROPORTIONS = (0.05, 0.1, 0.2, 0.35, 0.6, 0.9)
_MATMULS = ("MatMul", "QuantizedMatMul")
_PLANNED = (*_MATMULS, "Conv")  # the types of op that heed the memory proportion start with these
_TIGHT = 0.9  # of a tile, or of the fullest one
_WORTHWHILE, _SUBSTANTIAL = 0.02, 0.1  # of a tile
_PIECES, _MOST_PIECES = 4, 64  # of a serialised op
_WEIGHTS = (WEIGHTS, LOADED_WEIGHTS)
_STORED = (WEIGHTS, MODEL_STATE, OPTIMIZER_STATE)
_ACTIVATIONS = (STASHES, TEMPORARIES, EXCHANGE_BUFFERS)


@dataclass(frozen=True)
class Remedy:
    """Its figures are guesses, and only decide what is profiled first."""

    changes: Mapping[str, Any]  # keywords of `compile`
    relieves: tuple[str, ...] = ()  # categories of memory
    saved_bytes: float = 0  # on the tile
    slowdown: float = 1  # as a factor
    runs: float = 1  # that it takes for the samples of one run
    caveat: str = ""  # what changes besides time and memory

    def __post_init__(self) -> None:
        for name, value in self.changes.items():
            SCHEMA[name].check(value)

    def __str__(self) -> str:
        return as_flags(self.changes)

    @property
    def is_by_ipu(self) -> bool:
        return isinstance(self.changes.get("memory_proportion"), list)


def savings(
    profile: Figures, options: Options, tile: TileMemory, serializable: Mapping[str, Collection[str]]
) -> Iterator[Remedy]:
    """Each trades time for memory on this tile, and changes no value."""
    yield from _training_savings(profile, options, tile)
    yield from _lower_proportions(profile, options, tile)
    yield from _serializations(profile, options, tile, serializable)
    yield from _more_attention_pieces(profile, tile)


def compromises(profile: Figures, options: Options) -> Iterator[Remedy]:
    """Each saves memory by changing the job itself."""
    if options.precision not in ("half", "fp8"):
        yield Remedy({"precision": "half"}, (*_STORED, LOADED_WEIGHTS, *_ACTIVATIONS), caveat="rounds more")
    elif options.partials != "half":
        yield Remedy({"partials": "half"}, (TEMPORARIES, EXCHANGE_BUFFERS), caveat="rounds more")
    yield from _narrower_storage(options)
    yield from _fewer_bits(profile, options)
    if (batch := options.batch or options.dims.get("batch", 1)) > 1:
        smaller = next(size for size in range(batch // 2, 0, -1) if batch % size == 0)
        changes = {"dims": {"batch": smaller}}
        if options.batch:
            yield Remedy({"batch": smaller}, (MODEL_STATE, *_ACTIVATIONS), runs=batch / smaller)
        elif options.optimizer:
            yield Remedy({**changes, "accumulation": options.accumulation * batch // smaller}, _ACTIVATIONS)
        else:
            yield Remedy(changes, _ACTIVATIONS, runs=batch / smaller)
    yield from _shorter_texts(options)
    yield from _more_ipus(profile, options)


def offloading(profile: Figures, options: Options) -> Iterator[Remedy]:
    """It changes no value, but costs so much time that it is a last resort."""
    if profile.target.streaming_bytes and not options.offload_weights:
        yield Remedy({"offload_weights": True}, (WEIGHTS,))


def _fewer_bits(profile: Figures, options: Options) -> Iterator[Remedy]:
    """Only the weights of matmuls shrink."""
    if options.optimizer or options.precision == "fp8":
        return
    read = {n for step in profile.steps if step.origin.type.startswith(_MATMULS) for n in step.variables}
    weights = [n for n in read if profile.variables[n].category in _WEIGHTS]
    if profile.worst_tile.variable_bytes[weights].sum() > _SUBSTANTIAL * profile.target.tile_bytes:
        for bits in (each for each in (8, 4) if each < (options.weight_bits or 16)):
            yield Remedy({"weight_bits": bits}, _WEIGHTS, caveat="rounds more")


def _shorter_texts(options: Options) -> Iterator[Remedy]:
    length, prompt = options.max_length or 0, options.prompt_length or 0
    if length // 2 > prompt:
        yield Remedy({"max_length": length // 2}, (MODEL_STATE,), caveat="makes shorter texts")
    if prompt > 1:
        yield Remedy({"prompt_length": prompt // 2}, _ACTIVATIONS, caveat="takes shorter prompts")


def _more_ipus(profile: Figures, options: Options) -> Iterator[Remedy]:
    """More stages would leave a decoder's new IPUs waiting, so it gets more shards first."""
    if (ipus := 2 * profile.ipus) > MOST_IPUS:
        return
    stages = Remedy({"ipus": ipus}, _STORED, caveat="takes more IPUs")
    changes = {"ipus": ipus, "tensor_parallel": 2 * options.tensor_parallel}
    shards = Remedy(changes, (*_STORED, LOADED_WEIGHTS), caveat=stages.caveat)
    yield from (shards, stages) if options.decoder_sizes else (stages, shards)


def _narrower_storage(options: Options) -> Iterator[Remedy]:
    if options.optimizer and options.optimizer.moments and options.state_precision != "half":
        yield Remedy({"state_precision": "half"}, (OPTIMIZER_STATE,), caveat="rounds more")
    if options.optimizer and options.pipeline and options.stash_precision != "fp8":
        is_half = "half" in (options.precision, options.stash_precision)
        yield Remedy({"stash_precision": "fp8" if is_half else "half"}, (STASHES,), caveat="rounds more")


def relaxations(options: Options) -> Iterator[Remedy]:
    """Each gives memory back for speed, which a later remedy may have left room for."""
    needs_recompute = options.checkpoints or (options.stash_precision and not options.pipeline)
    for name, speedup in (("recompute", 1.25), ("offload_state", 1.1), ("shard_state", 1.01)):
        if getattr(options, name) and not (name == "recompute" and needs_recompute):
            yield Remedy({name: False}, slowdown=1 / speedup)
    if options.serialize:
        yield Remedy({"serialize": {}}, slowdown=0.98)


def more_room(profile: Figures, options: Options) -> Iterator[Remedy]:
    """A higher memory proportion, on all IPUs or on those with room. Often no plan of a matmul changes."""
    now = _proportions(options, profile.ipus)
    higher = np.array([next((each for each in PROPORTIONS if each > own), own) for own in now])
    yield Remedy(_proportion(higher), slowdown=0.99)
    if len(set(now)) > 1:
        yield Remedy(_proportion(np.where(_tight(profile), now, higher)), slowdown=0.995)


def less_code(profile: Figures, options: Options) -> Iterator[Remedy]:
    """Each slice or piece of an op has its own exchanges, so these give memory for code."""
    now = _proportions(options, profile.ipus)
    is_tight = profile.code_bytes.max(axis=1) >= _TIGHT * profile.target.executable_bytes
    for proportion in [each for each in PROPORTIONS if each > 1.5 * now[profile.code_need.ipu]][:2]:
        yield Remedy(_proportion(np.where(is_tight, np.maximum(now, proportion), now)), slowdown=0.99)
    if options.serialize:
        yield Remedy({"serialize": {}}, slowdown=0.98)


def _training_savings(profile: Figures, options: Options, tile: TileMemory) -> Iterator[Remedy]:
    if not options.optimizer:
        return
    target, stashes = profile.target, tile.categories.get(STASHES, 0)
    moments = 0 if options.offload_state else options.optimizer.moments
    share = moments / (options.replicas if options.shard_state else 1)
    accumulators = options.accumulation > 1  # which are in the same category, and stay
    state = share and tile.categories.get(OPTIMIZER_STATE, 0) * share / (share + accumulators)
    if not options.recompute:
        saved = 0.8 * (stashes + tile.categories.get(TEMPORARIES, 0))
        yield Remedy({"recompute": True}, (STASHES, TEMPORARIES), saved, 1.25)
    if state and options.replicas > 1 and not options.shard_state:
        yield Remedy({"shard_state": True}, (OPTIMIZER_STATE,), state * (1 - 1 / options.replicas))
    if state and target.streaming_bytes:
        sharers = min(profile.ipus * options.replicas, target.machine_ipus)
        seconds = options.iterations * 2 * state * target.tiles * sharers / target.streaming_bytes_per_second
        yield Remedy({"offload_state": True}, (OPTIMIZER_STATE,), 0.9 * state, 1 + seconds / profile.seconds)
    if options.pipeline and stashes and (options.recompute or not options.stash_precision):
        yield Remedy({"pipeline": False}, (STASHES,), stashes, profile.ipus)


def _lower_proportions(profile: Figures, options: Options, tile: TileMemory) -> Iterator[Remedy]:
    """The next two down: each on the IPUs that are tight, and on all."""
    tile_bytes, now = profile.target.tile_bytes, _proportions(options, profile.ipus)
    planned = sum(
        size
        for x, size in _temporaries(profile, tile)
        if x.first <= tile.peak_moment <= x.last and x.origin.type.startswith(_PLANNED)
    )
    limit = min(now[tile.ipu], planned / tile_bytes if planned else 1)
    lower = [each for each in PROPORTIONS if each < limit] or [each for each in [0.0] if each < now[tile.ipu]]
    for proportion in lower[:-3:-1]:
        saved = max(planned - proportion * tile_bytes, 0)
        for ipus in (_tight(profile), np.ones(profile.ipus, bool)):
            changes = _proportion(np.where(ipus, np.minimum(now, proportion), now))
            yield Remedy(
                changes, (EXCHANGE_BUFFERS,), saved, 1 + 0.3 * saved / tile_bytes + 0.01 * ipus.mean()
            )


def _serializations(
    profile: Figures, options: Options, tile: TileMemory, serializable: Mapping[str, Collection[str]]
) -> Iterator[Remedy]:
    """Of the ops with the largest temporaries, each with the others of its group."""
    largest: dict[str, int] = {}
    for x, size in _temporaries(profile, tile):
        for name in set(x.origin.sources).intersection(serializable):
            largest[name] = max(largest.get(name, 0), size)
    if (most := max(largest.values(), default=0)) > _WORTHWHILE * profile.target.tile_bytes:
        names = {each for name, size in largest.items() if 2 * size >= most for each in serializable[name]}
        pieces = {x: min(_PIECES * options.serialize.get(x, 1), _MOST_PIECES) for x in sorted(names)}
        changes = {"serialize": {**options.serialize, **pieces}}
        yield Remedy(changes, (TEMPORARIES, EXCHANGE_BUFFERS), most * (1 - 1 / _PIECES), 1.05)


def _more_attention_pieces(profile: Figures, tile: TileMemory) -> Iterator[Remedy]:
    """The compiler chose their number from shapes alone."""
    pieces = profile.setup.attention_pieces
    scores = sum(
        size
        for x, size in _temporaries(profile, tile)
        if x.first <= tile.peak_moment <= x.last and x.origin.name in pieces
    )
    if scores > _WORTHWHILE * profile.target.tile_bytes:
        yield Remedy(
            {"attention_pieces": 2 * max(pieces.values())}, (TEMPORARIES, EXCHANGE_BUFFERS), scores, 1.03
        )


def _temporaries(profile: Figures, tile: TileMemory) -> Iterator[tuple[Variable, int]]:
    """With their bytes on the tile."""
    sizes = zip(profile.variables, tile.variable_bytes.tolist(), strict=True)
    return ((x, size) for x, size in sizes if size and not x.always_live)


def _tight(profile: Figures) -> Array:
    peaks = profile.peak_bytes.max(axis=1)
    return np.asarray(peaks >= _TIGHT * min(profile.target.tile_bytes, peaks.max()))


def _proportions(options: Options, ipus: int) -> Array:
    return np.broadcast_to(np.array(options.memory_proportion, float), ipus)


def _proportion(by_ipu: Array) -> dict[str, Any]:
    return {"memory_proportion": by_ipu.tolist() if len(set(by_ipu)) > 1 else float(by_ipu[0])}

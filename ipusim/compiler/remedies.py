"""Changes of options that save memory, or give it back for speed, and which of them a profile calls for.

`fit` searches over those here, which change no value. It profiles each, so it takes small steps and rough
figures. Advice (compiler/advice) must be right without a profile, so it forecasts variable by variable, and
adds the changes that alter results.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np

from ipusim.compiler.options import SCHEMA, Options
from ipusim.dtypes import Array
from ipusim.profile import TileMemory, Variable
from ipusim.profile.figures import Figures
from ipusim.profile.records import OPTIMIZER_STATE, STASHES, TEMPORARIES

PROPORTIONS = (0.05, 0.1, 0.2, 0.35, 0.6, 0.9)
PLANNED = ("MatMul", "QuantizedMatMul", "Conv")  # the types that heed the memory proportion start with these
_TIGHT = 0.9  # of a tile, or of the fullest one
_WORTHWHILE = 0.02  # of a tile
_PIECES, _MOST_PIECES = 4, 64  # of a serialised op
_RECOMPUTED = 0.8  # of the activations; the checkpoints stay
_RECOMPUTING = 1.25  # times the cycles, for most of a second forward pass
_OFFLOADED = 0.9  # of the state; that of the weight being updated is on the tiles

Scale: TypeAlias = Callable[[Variable], float]
"""The factor by which a change would multiply each variable's bytes."""


@dataclass(frozen=True)
class Remedy:
    """Its figures are guesses, and only decide what comes first."""

    changes: Mapping[str, Any]  # keywords of `compile`
    _: KW_ONLY
    saved_bytes: float = 0  # on the tile
    slowdown: float = 1  # as a factor
    caveats: tuple[str, ...] = ()  # what changes besides time and memory
    scale: Scale | None = None  # for advice's forecast, which takes `saved_bytes` off as well

    def __post_init__(self) -> None:
        for name, value in self.changes.items():
            SCHEMA[name].check(value)


def savings(
    profile: Figures, options: Options, tile: TileMemory, serializable: Mapping[str, Collection[str]]
) -> Iterator[Remedy]:
    """Each trades time for memory on this tile, and changes no value."""
    yield from training_savings(profile, options, tile)
    yield from _lower_proportions(profile, options, tile)
    yield from _serializations(profile, options, tile, serializable)
    yield from more_attention_pieces(profile, tile)


def offloading(profile: Figures, options: Options) -> Iterator[Remedy]:
    """It changes no value, but costs so much time that it is a last resort."""
    if profile.target.streaming_bytes and not options.offload_weights:
        yield Remedy({"offload_weights": True})


def relaxations(options: Options) -> Iterator[Remedy]:
    """Each gives memory back for speed, which a later remedy may have left room for."""
    needs_recompute = options.checkpoints or (options.stash_precision and not options.pipeline)
    for name, speedup in (("recompute", _RECOMPUTING), ("offload_state", 1.1), ("shard_state", 1.01)):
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


def training_savings(profile: Figures, options: Options, tile: TileMemory) -> Iterator[Remedy]:
    if not options.optimizer:
        return
    target, stashes = profile.target, tile.categories.get(STASHES, 0)
    moments = 0 if options.offload_state else options.optimizer.moments
    share = moments / (options.replicas if options.shard_state else 1)
    accumulators = options.accumulation > 1  # which are in the same category, and stay
    state = share and tile.categories.get(OPTIMIZER_STATE, 0) * share / (share + accumulators)
    if not options.recompute:
        saved = _RECOMPUTED * (stashes + tile.categories.get(TEMPORARIES, 0))
        yield Remedy({"recompute": True}, saved_bytes=saved, slowdown=_RECOMPUTING)
    if state and options.replicas > 1 and not options.shard_state:
        yield Remedy({"shard_state": True}, saved_bytes=state * (1 - 1 / options.replicas))
    if state and target.streaming_bytes:
        sharers = min(profile.ipus * options.replicas, target.machine_ipus)
        seconds = options.iterations * 2 * state * target.tiles * sharers / target.streaming_bytes_per_second
        slowdown = 1 + seconds / profile.seconds
        yield Remedy({"offload_state": True}, saved_bytes=_OFFLOADED * state, slowdown=slowdown)
    if options.pipeline and stashes and (options.recompute or not options.stash_precision):
        yield Remedy({"pipeline": False}, saved_bytes=stashes, slowdown=profile.ipus)


def _lower_proportions(profile: Figures, options: Options, tile: TileMemory) -> Iterator[Remedy]:
    """The next two down: each on the IPUs that are tight, and on all."""
    tile_bytes, now = profile.target.tile_bytes, _proportions(options, profile.ipus)
    planned = sum(
        size
        for x, size in _temporaries(profile, tile)
        if x.first <= tile.peak_moment <= x.last and x.origin.type.startswith(PLANNED)
    )
    limit = min(now[tile.ipu], planned / tile_bytes if planned else 1)
    lower = [each for each in PROPORTIONS if each < limit] or [each for each in [0.0] if each < now[tile.ipu]]
    for proportion in lower[:-3:-1]:
        saved = max(planned - proportion * tile_bytes, 0)
        for ipus in (_tight(profile), np.ones(profile.ipus, bool)):
            changes = _proportion(np.where(ipus, np.minimum(now, proportion), now))
            slowdown = 1 + 0.3 * saved / tile_bytes + 0.01 * ipus.mean()  # so fewer IPUs come first
            yield Remedy(changes, saved_bytes=saved, slowdown=slowdown)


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
        yield Remedy(changes, saved_bytes=most * (1 - 1 / _PIECES), slowdown=1.05)


def more_attention_pieces(profile: Figures, tile: TileMemory) -> Iterator[Remedy]:
    """The compiler chose their number from shapes alone."""
    pieces = profile.setup.attention_pieces
    scores = sum(
        size
        for x, size in _temporaries(profile, tile)
        if x.first <= tile.peak_moment <= x.last and x.origin.name in pieces
    )
    if scores > _WORTHWHILE * profile.target.tile_bytes:
        yield Remedy({"attention_pieces": 2 * max(pieces.values())}, saved_bytes=scores, slowdown=1.03)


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

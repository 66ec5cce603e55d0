"""The options that trade time for memory and change no value, and which of them a profile calls for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ipusim.compiler.options import Options
from ipusim.dtypes import Array
from ipusim.profile import Profile, records

STATE_OPTIONS = {"offload_state", "shard_state"}
"""The remedies that shrink what is always in memory."""
PROPORTIONS = (0.05, 0.1, 0.2, 0.35, 0.6, 0.9)
_PLANNED = ("MatMul", "Conv")  # the types of op that heed the memory proportion start with these
_TIGHT = 0.9  # of a tile, or of the fullest one
_WORTHWHILE = 0.02  # of a tile
_PIECES, _MOST_PIECES = 4, 64  # of a serialised op


class Remedy(NamedTuple):
    """The figures are guesses, and only decide what is profiled first."""

    changes: Mapping[str, Any]
    saved_bytes: float  # on the fullest tile
    slowdown: float  # as a factor


def remedies(
    profile: Profile, options: Options, serializable: Mapping[str, Collection[str]]
) -> Iterator[Remedy]:
    """Each is one option that should save memory."""
    tile, target = profile.worst_tile, profile.target
    held = [(x, int(size)) for x, size in zip(profile.variables, tile.variable_bytes, strict=True) if size]
    at_peak = [(x, size) for x, size in held if x.first <= tile.peak_moment <= x.last]
    stashes = tile.categories.get(records.STASHES, 0)
    state = sum(
        size for x, size in held if x.category == records.OPTIMIZER_STATE and x.name.startswith("Accl")
    )
    if options.optimizer and not options.recompute:
        yield Remedy({"recompute": True}, 0.8 * (stashes + tile.categories.get(records.TEMPORARIES, 0)), 1.25)
    if state and options.replicas > 1 and not options.shard_state:
        yield Remedy({"shard_state": True}, state * (1 - 1 / options.replicas), 1)
    if state and not options.offload_state and target.streaming_bytes:
        sharers = min(profile.ipus * options.replicas, target.machine_ipus)
        seconds = options.iterations * 2 * state * target.tiles * sharers / target.streaming_bytes_per_second
        yield Remedy({"offload_state": True}, 0.9 * state, 1 + seconds / profile.seconds)
    if options.pipeline and stashes:
        yield Remedy({"pipeline": False}, stashes, profile.ipus)

    planned = sum(size for x, size in at_peak if not x.always_live and x.origin.type.startswith(_PLANNED))
    now = _proportions(options, profile.ipus)
    limit = min(now[tile.ipu], planned / target.tile_bytes if planned else 1)
    lower = [each for each in PROPORTIONS if each < limit] or [each for each in [0.0] if each < now[tile.ipu]]
    for proportion in lower[:-3:-1]:
        saved = max(planned - proportion * target.tile_bytes, 0)
        for ipus in (_tight(profile), np.ones(profile.ipus, bool)):
            changed = np.where(ipus, np.minimum(now, proportion), now)
            yield Remedy(
                _proportion(changed), saved, 1 + 0.3 * saved / target.tile_bytes + 0.01 * ipus.mean()
            )

    largest: dict[str, int] = {}
    for x, size in held:
        for name in () if x.always_live else set(x.origin.sources).intersection(serializable):
            largest[name] = max(largest.get(name, 0), size)
    if (most := max(largest.values(), default=0)) > _WORTHWHILE * target.tile_bytes:
        names = sorted(
            {each for name, size in largest.items() if 2 * size >= most for each in serializable[name]}
        )
        pieces = {name: min(_PIECES * options.serialize.get(name, 1), _MOST_PIECES) for name in names}
        yield Remedy({"serialize": {**options.serialize, **pieces}}, most * (1 - 1 / _PIECES), 1.05)


def relaxations(profile: Profile, options: Options) -> Iterator[Remedy]:
    """Each gives memory back for speed, which a later remedy may have left room for."""
    for name, speedup in (("recompute", 1.25), ("offload_state", 1.1), ("shard_state", 1.01)):
        if getattr(options, name):
            yield Remedy({name: False}, 0, 1 / speedup)
    if options.serialize:
        yield Remedy({"serialize": {}}, 0, 0.98)


def more_room(profile: Profile, options: Options) -> Iterator[Remedy]:
    """A higher memory proportion, on all IPUs or on those with room. Often no plan of a matmul changes."""
    now = _proportions(options, profile.ipus)
    higher = np.array([next((each for each in PROPORTIONS if each > own), own) for own in now])
    yield Remedy(_proportion(higher), 0, 0.99)
    if len(set(now)) > 1:
        yield Remedy(_proportion(np.where(_tight(profile), now, higher)), 0, 0.995)


def _tight(profile: Profile) -> Array:
    peaks = profile.peak_bytes.max(axis=1)
    return np.asarray(peaks >= _TIGHT * min(profile.target.tile_bytes, peaks.max()))


def _proportions(options: Options, ipus: int) -> Array:
    return np.broadcast_to(np.array(options.memory_proportion, float), ipus)


def _proportion(by_ipu: Array) -> dict[str, Any]:
    return {"memory_proportion": by_ipu.tolist() if len(set(by_ipu)) > 1 else float(by_ipu[0])}

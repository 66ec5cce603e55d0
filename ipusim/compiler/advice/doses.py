"""How much of each remedy a full tile needs, which to combine, and in what order to give them.

A ladder is one remedy in ever larger doses, such as a half, a quarter and an eighth of the batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import combinations, dropwhile

from ipusim.compiler.advice import memory
from ipusim.compiler.advice.caveats import TAKES_IPUS
from ipusim.compiler.advice.forecast import Tile
from ipusim.compiler.advice.job import Job
from ipusim.compiler.remedies import Remedy

_WORTHWHILE = 0.03  # of the peak; a forecast of less is within its own error
_WORTH_DOUBLING = 0.08  # of the peak, which each further dose must save
_SPARE = 0.03  # of a tile, which a forecast must leave free to count as enough
_CAVEAT = 1.5  # a remedy that changes more than time and memory ranks as if it were this much slower
_MOST_COMBINED = 6  # remedies, among which combinations are sought


def for_tile(job: Job, tile: Tile) -> list[Remedy]:
    """First those that should be enough, cheapest first. Then the others, by what they save."""
    peak = tile.memory.peak_bytes
    room = min((1 - _SPARE) * job.profile.target.tile_bytes, (1 - _WORTHWHILE) * peak)
    ladders = [
        doses for ladder in memory.ladders(job, tile) if (doses := list(_doses(job, tile, ladder, room)))
    ]
    # Streaming the weights saves the most, but is so slow that it comes last.
    ladders.sort(key=lambda doses: ("offload_weights" in doses[0].changes, tile.peak(doses[0])))
    enough = sorted((doses[-1] for doses in ladders if tile.peak(doses[-1]) <= room), key=_cost)
    short = [doses[0] for doses in ladders if tile.peak(doses[-1]) > room]
    if enough and TAKES_IPUS not in enough[0].caveats:
        return enough + short
    # No remedy is enough alone, or only one that takes more IPUs, of which a combination may need fewer.
    mild = [each for doses in ladders[:_MOST_COMBINED] for each in doses[:2] if tile.peak(each) > room]
    combined = _together(job, tile, [each for each in mild if "split" not in each.changes], room)
    return enough[:1] + combined + enough[1:] + short


def _doses(job: Job, tile: Tile, ladder: Iterable[Remedy], room: float) -> Iterator[Remedy]:
    """Those that are worthwhile, up to the first that should be enough."""
    accepted = (each for each in ladder if job.accepts(each.changes))
    before = math.inf
    for remedy in dropwhile(lambda x: tile.peak(x) > (1 - _WORTHWHILE) * tile.memory.peak_bytes, accepted):
        if (after := tile.peak(remedy)) > (1 - _WORTH_DOUBLING) * before:
            return
        yield remedy
        if (before := after) <= room:
            return


def _together(job: Job, tile: Tile, remedies: list[Remedy], room: float) -> list[Remedy]:
    """The cheapest two that should be enough, or else the cheapest three."""
    for count in (2, 3):
        for group in sorted(combinations(remedies, count), key=lambda group: math.prod(map(_cost, group))):
            changes = {name: value for each in group for name, value in each.changes.items()}
            is_apart = len(changes) == sum(len(each.changes) for each in group)
            if is_apart and tile.peak(*group) <= room and job.accepts(changes):
                caveats = dict.fromkeys(caveat for each in group for caveat in each.caveats)
                return [Remedy(changes, caveats=tuple(caveats))]
    return []


def _cost(remedy: Remedy) -> float:
    return remedy.slowdown * (_CAVEAT if remedy.caveats else 1)

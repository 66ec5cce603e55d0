"""When nothing fits: what cannot be split, and how many IPUs would do."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ipusim.compiler.plan import overridden
from ipusim.decoder.either import Subject
from ipusim.errors import Error
from ipusim.explore.fit.contest import Outcome
from ipusim.explore.fit.pieces import Pieces
from ipusim.explore.fit.search import Clock, Search, Trial
from ipusim.profile.words import counted, quoted

_MOST_IPUS = 64
_DOUBT = 1.5  # a part can need this much less alone, where it shares no code and so copies no weights


class Shortfall(NamedTuple):
    notes: list[str]
    ipus: int | None  # on which a profile fitted


def shortfall(model: Subject, outcome: Outcome, clock: Clock) -> Shortfall:
    given, pieces, closest = outcome.job.keywords, outcome.pieces, outcome.trial
    tile_bytes = closest.profile.target.tile_bytes
    free = {name: x for name, x in given.items() if name not in ("split", "stage_ipus")}
    what, stored, needed = _largest_part(pieces, closest)
    part = "stage" if pieces.options.split else "part that cannot be split"
    notes = [
        f"The largest {part} is {what}: alone it needs about {needed:,.0f} of a tile's {tile_bytes:,} bytes."
    ]

    recipe = {name: x for name, x in closest.recipe.items() if name != "pipeline"}
    if isinstance(proportions := recipe.get("memory_proportion"), list):
        recipe["memory_proportion"] = min(proportions)
    shards = pieces.options.tensor_parallel
    ipus = tried = allowed = max(mix.ipus for mix in outcome.mixes)
    least = shards * closest.costs.pieces.stored.sum() / tile_bytes
    may_fit = stored < tile_bytes and needed < _DOUBT * tile_bytes
    while ipus < _MOST_IPUS and (may_fit or pieces.options.split):
        if (ipus := shards << (ipus // shards).bit_length()) < min(least, _MOST_IPUS):
            continue
        if not clock.allows_another():
            guess = max(ipus, shards << int(least / shards).bit_length())
            return Shortfall([*notes, f"About {guess} IPUs may do; there was no time to profile that."], None)
        try:
            trial = Search(model, overridden(free, {"ipus": ipus}), clock, recipe).any_that_fits()
        except Error as error:
            return Shortfall([*notes, f"{ipus} IPUs could not be tried: {error}."], None)
        if trial.profile.fits:
            return Shortfall([*notes, f"{ipus} IPUs would do: a profile on that many fits."], ipus)
        tried, stuck, closest = ipus, trial.overflow > 0.98 * closest.overflow, trial
        if stuck and not pieces.options.split:
            break
    verdict = (
        "No number of IPUs would do" if tried == allowed else f"Even {counted(tried, 'IPU')} would not do"
    )
    cures = "more tensor parallelism, a smaller batch, a narrower precision or larger tiles"
    return Shortfall([*notes, f"{verdict} as stages; it takes {cures}."], None)


def _largest_part(pieces: Pieces, trial: Trial) -> tuple[str, float, float]:
    """With the bytes a tile that it stores, and needs. A pipeline keeps a tied weight's readers together."""
    costs = trial.costs
    parts = [(f"the node {quoted(pieces.name(piece))}", [piece]) for piece in range(len(pieces.chain))]
    if pieces.options.split:
        parts = [
            (f"the one from {quoted(pieces.name(piece))}", [piece]) for piece in range(len(pieces.chain))
        ]
    elif trial.keywords.get("pipeline"):
        parts += [
            (f"the tied weight {quoted(tie.weight.name)} with its readers", tie.pieces)
            for tie in pieces.chain.ties
            if tie.is_trained
        ]
    sizes = [costs.pieces.stored[members].sum() + costs.pieces.passing[members].max() for _, members in parts]
    what, members = parts[int(np.argmax(sizes))]
    return (
        what,
        float(costs.pieces.stored[members].sum()),
        float(max(sizes) + max(costs.unexplained.min(), 0)),
    )

"""Single changes for a model that does not fit, each profiled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ipusim.compiler.plan import overridden
from ipusim.compiler.remedies import compromises, less_code, offloading, savings
from ipusim.decoder.either import Subject, main_program, profile_of
from ipusim.errors import Error
from ipusim.explore.fit.pieces import Pieces
from ipusim.profile import Profile


@dataclass(frozen=True)
class Suggestion:
    changes: Mapping[str, Any]  # keywords of `compile`
    fits: bool
    peak_bytes: int  # of the fullest tile
    saved_bytes: int
    cycles: int  # for as many samples as before
    added_cycles: int
    caveat: str  # what changes besides time and memory
    marginal: bool


def suggest(model: Subject, keywords: Mapping[str, Any], profile: Profile) -> list[Suggestion]:
    """Those that save memory or code: first the ones that fit, fastest first, and then by what they save."""
    keywords = {name: x for name, x in keywords.items() if x is not None}
    before, found = int(profile.peak_bytes.max()), []
    pieces = Pieces(model, keywords)
    options, serializable = pieces.options, pieces.serializable
    remedies = [*savings(profile, options, profile.worst_tile, serializable), *compromises(profile, options)]
    remedies += offloading(profile, options)
    remedies += less_code(profile, options) if profile.code_need.share > 1 else ()
    for remedy in {str(each): each for each in remedies if not each.is_by_ipu}.values():
        try:
            after = main_program(profile_of(model, overridden(keywords, remedy.changes)))
        except Error:  # not every option suits every model
            continue
        peak, cycles = int(after.peak_bytes.max()), round(remedy.runs * after.cycles.total)
        if after.fullness < profile.fullness:
            saved, added = before - peak, cycles - profile.cycles.total
            found.append(
                Suggestion(
                    remedy.changes, after.fits, peak, saved, cycles, added, remedy.caveat, after.marginal
                )
            )
    return sorted(found, key=lambda each: (0, each.cycles) if each.fits else (1, each.peak_bytes))

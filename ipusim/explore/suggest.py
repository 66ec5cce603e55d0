"""Single changes for a model that does not fit, each profiled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ipusim.compiler.compile import compile
from ipusim.compiler.options import Options
from ipusim.compiler.plan import overridden
from ipusim.errors import Error
from ipusim.explore.fit.pieces import Pieces
from ipusim.explore.fit.remedies import remedies
from ipusim.explore.fit.run import batch_size
from ipusim.onnx_io import Source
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


def suggest(model: Source, keywords: Mapping[str, Any], profile: Profile) -> list[Suggestion]:
    """Those that save memory: first the ones that fit, fastest first, and then by what they save."""
    keywords = {name: x for name, x in keywords.items() if x is not None}
    before, found = int(profile.peak_bytes.max()), []
    for changes, runs, caveat in _changes(model, keywords, profile):
        try:
            after = compile(model, **overridden(keywords, changes)).profile()
        except Error:  # not every option suits every model
            continue
        peak, cycles = int(after.peak_bytes.max()), round(runs * after.cycles.total)
        if peak < before:
            added = cycles - profile.cycles.total
            found.append(Suggestion(changes, after.fits, peak, before - peak, cycles, added, caveat))
    return sorted(found, key=lambda each: (0, each.cycles) if each.fits else (1, each.peak_bytes))


def _changes(
    model: Source, keywords: Mapping[str, Any], profile: Profile
) -> Iterator[tuple[Mapping[str, Any], float, str]]:
    """Each with the runs that it takes for the same samples, and its caveat."""
    options = Options.of(keywords)
    for remedy in remedies(profile, options, Pieces(model, keywords).serializable):
        if not isinstance(remedy.changes.get("memory_proportion"), list):
            yield remedy.changes, 1, ""
    if options.precision not in ("half", "fp8"):
        yield {"precision": "half"}, 1, "rounds more"
    elif options.partials != "half":
        yield {"partials": "half"}, 1, "rounds more"
    if (batch := batch_size(model, options.dims, "batch") or 1) > 1:
        smaller = next(size for size in range(batch // 2, 0, -1) if batch % size == 0)
        if options.optimizer:
            yield {"dims": {"batch": smaller}, "accumulation": options.accumulation * batch // smaller}, 1, ""
        else:
            yield {"dims": {"batch": smaller}}, batch / smaller, ""
    yield {"ipus": 2 * profile.ipus}, 1, "takes more IPUs"

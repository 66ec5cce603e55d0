"""Two profiles as one page. Their figures are paired up here, and the page's scripts only draw them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ipusim.files import write_all
from ipusim.profile.comparison import diff
from ipusim.profile.decoding import DecoderProfile
from ipusim.profile.profile import Profile
from ipusim.profile.words import duration

Either: TypeAlias = Profile | DecoderProfile
Pair: TypeAlias = tuple[Profile, Profile]
_Row: TypeAlias = tuple[dict[str, str], dict[str, int]]
"""The labels by which the two sides' rows are matched, and the figures of one side."""

_VIEWS = {"diff_time": "Time", "diff_memory": "Memory", "diff_ops": "Operations", "diff_traffic": "Traffic"}


class Headline(NamedTuple):
    name: str
    before: str
    after: str
    change: str
    judgement: str  # "better", "worse" or empty


def save_diff(
    before: Either, after: Either, path: str | os.PathLike[str], labels: tuple[str, str] = ("", "")
) -> None:
    """Write a page with two profiles side by side, which needs no network.

    `path` is a folder for diff.html, or a name that ends in .html. `labels` tell a reader which is which.
    """
    from ipusim.profile.report import render  # Jinja is slow to import

    programs = paired_programs(before, after)
    page = render(
        "diff",
        _VIEWS,
        labels=[label.encode(errors="replace").decode() for label in labels],  # a path need not be Unicode
        programs=programs,
        diffs={name: diff(*pair) for name, pair in programs.items()},
        headlines=headlines(before, after),
        paired={name: _paired(pair) for name, pair in programs.items()},
    )
    write_all({page_at(path): page})


def page_at(path: str | os.PathLike[str]) -> Path:
    is_page = Path(path).suffix.lower() in (".html", ".htm") and not os.path.isdir(path)
    return Path(path) if is_page else Path(path, "diff.html")


def paired_programs(before: Either, after: Either) -> dict[str, Pair]:
    """By name, the main one first. Beside a model that is not a decoder, a decoder has only `decode`."""
    if isinstance(before, DecoderProfile) and isinstance(after, DecoderProfile):
        return {"decode": (before.decode, after.decode), "prefill": (before.prefill, after.prefill)}
    old, new = (x.decode if isinstance(x, DecoderProfile) else x for x in (before, after))
    return {"": (old, new)}


def headlines(before: Either, after: Either) -> list[Headline]:
    """The figures of speed, which compare fairly whatever the clocks."""
    main, *prefill = paired_programs(before, after).values()
    run, rate = ("each token", "tokens/s") if prefill else ("one run", "samples/s")
    is_same_work = main[0].setup.samples == main[1].setup.samples
    rows = [_headline("first token", [x.seconds for x in pair], duration, -1) for pair in prefill]
    rows.append(_headline(run, [x.seconds for x in main], duration, -1 if is_same_work else 0))
    if all(rates := [x.throughput or 0 for x in main]):
        rows.append(_headline(rate, rates, "{:,.1f}".format, 1))
    return rows


def _headline(name: str, figures: list[float], text: Callable[[float], str], better_way: int) -> Headline:
    """`better_way` is 1 if more is better, -1 if less is, and 0 if neither."""
    old, new = figures
    change, gain = f"{new / old - 1:+.1%}" if old and old != new else "", (new - old) * better_way
    return Headline(name, text(old), text(new), change, "better" if gain > 0 else "worse" if gain else "")


def _paired(pair: Pair) -> dict[str, Any]:
    has_modules = [any(op.module for op in side.ops) for side in pair]
    return {
        "sides": list(map(_side, pair)),
        "has_modules": has_modules,
        "phases": _joined(_named(side.phases, "cycles") for side in pair),
        "categories": _joined(_named(side.worst_tile.categories, "bytes") for side in pair),
        "ops": _joined(_ops(side, all(has_modules)) for side in pair),
        "traffic": _joined(map(_traffic, pair)),
    }


def _side(profile: Profile) -> dict[str, Any]:
    return {
        "clock_hz": profile.target.clock_hz,
        "tile_bytes": profile.target.tile_bytes,
        "samples": profile.setup.samples,
        "replicas": profile.replicas,
        "peak_bytes": profile.peak_bytes.tolist(),
        "worst_ipu": profile.worst_tile.ipu,
        "worst_tile": profile.worst_tile.tile,
    }


def _named(counts: dict[str, int], figure: str) -> Iterator[_Row]:
    return (({"name": name}, {figure: count}) for name, count in counts.items() if count)


def _ops(profile: Profile, with_modules: bool) -> Iterator[_Row]:
    for op in profile.ops:
        place = {"module": op.module, "layer": op.layer} if with_modules else {}
        yield {"name": op.name, "type": op.type, **place}, {"cycles": op.cycles.total, "busy": op.busy_cycles}


def _traffic(profile: Profile) -> Iterator[_Row]:
    for x in profile.traffic:
        labels = {"name": x.tensor or x.op, "kind": x.kind, "cause": x.cause}
        yield labels, {"cycles": x.cycles.total, "busy": x.busy_cycles, "bytes": x.bytes}


def _joined(sides: Iterable[Iterable[_Row]]) -> list[dict[str, Any]]:
    """A row for each set of labels, with the sums of each side's figures. A side may have none."""
    joined: dict[tuple[str, ...], dict[str, Any]] = {}
    for side, rows in enumerate(sides):
        for labels, figures in rows:
            row = joined.setdefault(tuple(labels.values()), {**labels, "sides": [Counter(), Counter()]})
            row["sides"][side].update(figures)
    return list(joined.values())

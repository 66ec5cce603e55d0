"""Why the fullest tile is as full as it is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ipusim.errors import listed
from ipusim.profile import records
from ipusim.profile.findings.balance import crowding, even_share, is_crowded, spreading_remedy
from ipusim.profile.findings.finding import Evidence, Finding, op_names
from ipusim.profile.shards import ipus_named
from ipusim.profile.tile_memory import TileMemory
from ipusim.profile.variables import code_bytes_of
from ipusim.profile.verdict import Need
from ipusim.profile.words import named, percent, quoted, size
from ipusim.tile.memory import CODE

_NEARLY_FULL = 0.9
_SUBSTANTIAL = 0.1  # of a tile
_REMEDY = "Spread the variables over more IPUs, or work on a part of them at a time."
_CODE_REMEDY = "Use fewer and larger steps, share repeated ones as a function, or spread them over more IPUs."


def overflow(e: Evidence) -> Iterator[Finding]:
    """One finding for each cause, on the IPU that suffers most from it."""
    by_cause: dict[str, list[tuple[int, Finding]]] = {}
    for ipu, peaks in enumerate(e.peak_bytes):
        if peaks.max() > e.target.tile_bytes:
            cause, finding = _overflow(e, e.tile(ipu, int(peaks.argmax())))
            by_cause.setdefault(cause, []).append((ipu, finding))
    for found in by_cause.values():
        worst, finding = max(found, key=lambda each: each[1].bytes)
        if others := [ipus_named(ipu, e.shards) for ipu, _ in found if ipu != worst]:
            finding = replace(
                finding, evidence=f"{finding.evidence} The same cause overflows {listed(others)}."
            )
        yield finding


def _overflow(e: Evidence, tile: TileMemory) -> tuple[str, Finding]:
    limit = e.target.tile_bytes
    over, peaks = tile.peak_bytes - limit, e.peak_bytes[tile.ipu]
    evidence = (
        f"Tile {tile.tile} of IPU {e.real(tile.ipu)} is {size(over)} over its {size(limit)}; "
        f"{(peaks > limit).sum():,} of that IPU's {len(peaks):,} tiles overflow."
    )
    live = (x for group in tile.groups for x in group.variables)
    crowded = [x for x in live if is_crowded(e, x) and _held(e, tile, x.bytes_row) > 2 * even_share(e, x)]
    if 2 * sum(_held(e, tile, x.bytes_row) - even_share(e, x) for x in crowded) >= over:
        largest = max(_held(e, tile, x.bytes_row) for x in crowded)
        cause = min((x for x in crowded if 2 * _held(e, tile, x.bytes_row) >= largest), key=lambda x: x.first)
        title, why = crowding(e, cause)
        title, ops = f"{title}, which overflows", op_names([cause.origin])
        return title, Finding(
            "mapping",
            "blocker",
            title,
            f"{why} {evidence} {tile.peak_reason}",
            spreading_remedy(e),
            0,
            over,
            ops,
        )
    # Weights are a given, so a stash that makes the difference is blamed even if it is the smaller.
    stashes = tile.categories.get(records.STASHES, 0)
    category = records.STASHES if stashes >= max(over, _SUBSTANTIAL * limit) else _largest_category(tile)
    kind = "stash" if category == records.STASHES else "memory"
    contents, ops = _contents(e, tile, category)
    title = f"IPU {e.real(tile.ipu)} is out of memory, because of its {category}"
    if category != records.GAPS and (gaps := tile.categories[records.GAPS]) >= over:
        contents += f" Gaps between variables, and for the memory banks, add {size(gaps)}."
    also = [records.EXCHANGE_BUFFERS] * (tile.categories.get(records.EXCHANGE_BUFFERS, 0) > over)
    causes = tuple(dict.fromkeys([category, *also]))
    evidence = f"{evidence} {contents}"
    return category, Finding(
        kind, "blocker", title, evidence, _REMEDY, 0, over, ops, causes, e.real(tile.ipu)
    )


def too_much_code(e: Evidence) -> Iterator[Finding]:
    code = code_bytes_of(e.memory, e.peak_bytes.shape)
    if (need := Need.of(code, e.target.executable_bytes)).share <= _NEARLY_FULL:
        return
    parts = {x: _held(e, need, e.memory.reserved_rows[x]) for x in CODE}
    causes = tuple(sorted(CODE, key=lambda category: -parts[category]))
    evidence = (
        f"Instructions are fetched from the first {size(need.limit)} of a tile alone. Tile {need.tile} has "
        f"{size(need.bytes)} of code: {listed([f'{size(parts[x])} of {x}' for x in causes])}."
    )
    if need.share > 1:
        severity, title = "blocker", f"The code of IPU {e.real(need.ipu)} does not fit its executable memory"
        evidence += f" {(code[need.ipu] > need.limit).sum():,} of that IPU's tiles have too much."
    else:
        severity, title = "cost", f"The code of IPU {e.real(need.ipu)} nearly fills its executable memory"
    stake = int(need.bytes - need.limit * (1 if need.share > 1 else _NEARLY_FULL))
    yield Finding(
        "code", severity, title, evidence, _CODE_REMEDY, 0, stake, causes=causes, ipu=e.real(need.ipu)
    )


def little_headroom(e: Evidence) -> Iterator[Finding]:
    limit, peak = e.target.tile_bytes, int(e.peak_bytes.max())
    if _NEARLY_FULL * limit < peak <= limit:
        tile = e.tile(*divmod(int(e.peak_bytes.argmax()), e.target.tiles))
        contents, ops = _contents(e, tile, category := _largest_category(tile))
        yield Finding(
            "headroom",
            "cost",
            f"Tile {tile.tile} of IPU {e.real(tile.ipu)} is {percent(peak, limit)} full",
            f"Only {size(limit - peak)} is free, and the sizes of code are estimates. {contents}",
            _REMEDY,
            bytes=int(peak - _NEARLY_FULL * limit),
            ops=ops,
            causes=(category,),
            ipu=e.real(tile.ipu),
        )


def _held(e: Evidence, tile: TileMemory | Need, row: int) -> int:
    number = tile.ipu * e.target.tiles + tile.tile
    return int(e.memory.counts.rows[row].dense(number, number + 1)[0])


def _largest_category(tile: TileMemory) -> str:
    return max(tile.categories, key=tile.categories.__getitem__)


def _contents(e: Evidence, tile: TileMemory, category: str) -> tuple[str, tuple[str, ...]]:
    ranked = sorted(tile.categories.items(), key=lambda each: (each[0] != category, -each[1]))
    main, *others = (f"{size(count)} of {name}" for name, count in ranked[:3])
    text = f"Beside {' and '.join(others)}, it holds {main}."
    members = [x for group in tile.groups if group.category == category for x in group.variables]
    members.sort(key=lambda x: -_held(e, tile, x.bytes_row))
    if members and category != records.EXCHANGE_BUFFERS:
        first = members[0]
        owner = f", of {named(first.origin)}" if first.origin.name not in first.name else ""
        which = f"Of those {len(members):,} variables, the largest is" if len(members) > 1 else "That is"
        text += f" {which} {quoted(first.name)}{owner} ({size(_held(e, tile, first.bytes_row))})."
    return f"{text} {tile.peak_reason}", op_names(x.origin for x in members[:10])

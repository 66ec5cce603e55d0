"""Tensors and work that a few tiles bear while the others wait."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ipusim.origin import Origin
from ipusim.profile.findings.finding import Evidence, Finding, op_names, several
from ipusim.profile.records import EXCHANGE_BUFFERS, IO_BUFFERS, Step, Variable
from ipusim.profile.words import counted, percent, quoted, size
from ipusim.tile.mapping import LEAST_BYTES

_CROWDED = 16  # times its even share, on its fullest tile
_LARGE = 0.05  # of a tile
_POOR_BALANCE, _BAD_BALANCE = 0.5, 0.1
_MUCH = 0.15  # of the time on the chip
_LAUNCHES = 6  # a step shorter than this many launches is overhead, however it is spread


@dataclass
class _Crowd:
    """The crowded variables of one tile. The first is the cause: results inherit their operands' layout."""

    variables: list[Variable] = field(default_factory=list)
    cycles: Counter[Origin] = field(default_factory=Counter)


def even_share(e: Evidence, variable: Variable) -> float:
    return max(e.memory.counts.totals[variable.bytes_row] / e.target.tiles, LEAST_BYTES)


def is_crowded(e: Evidence, variable: Variable) -> bool:
    ratio = e.memory.counts.maxima[variable.bytes_row] / even_share(e, variable)
    by_design = variable.category in (EXCHANGE_BUFFERS, IO_BUFFERS)
    return not by_design and ratio > max(min(_CROWDED, 0.75 * e.target.tiles), 1.5)


def crowding(e: Evidence, variable: Variable) -> tuple[str, str]:
    """A title and its evidence."""
    row = e.memory.counts.rows[variable.bytes_row]
    holders, (ipu, tile) = len(row.tiles()), divmod(_fullest_tile(e, variable), e.target.tiles)
    where = "is mapped to a single tile" if holders == 1 else f"is crowded onto {holders:,} tiles"
    return (
        f"{quoted(variable.name)} {where}",
        f"Tile {tile} of IPU {e.real(ipu)} holds {size(row.max())} of it ({variable.type}), "
        f"where an even spread would put {size(even_share(e, variable))} on a tile.",
    )


def spreading_remedy(e: Evidence) -> str:
    if e.is_model:
        return "Reshape the op that makes it, so that it has more independent rows to spread over the tiles."
    return "Spread it with map_linearly, or leave it unmapped so that its first reader lays it out."


def uneven_tiles(e: Evidence) -> Iterator[Finding]:
    crowds: dict[int, _Crowd] = {}
    crowd_of: dict[int, _Crowd] = {}
    for number, variable in sorted(enumerate(e.memory.variables), key=lambda each: each[1].first):
        if is_crowded(e, variable):
            crowd_of[number] = crowds.setdefault(_fullest_tile(e, variable), _Crowd())
    unexplained: list[Step] = []
    for step in e.execution.steps:
        if not (crowded := [number for number in step.variables if number in crowd_of]):
            unexplained.append(step)
            continue
        crowd = crowd_of[crowded[0]]
        crowd.variables += (e.memory.variables[n] for n in crowded if crowd_of[n] is crowd)
        names = {e.memory.variables[number].name for number in crowded}
        moving = sum(x.cycles for x in step.moves if x.tensor in names or step.kind == "copy")
        wire = e.target.cycles(e.target.host_latency_seconds) + e.wire_cycles(step)
        lost = _waiting(e, step) + moving + max(step.cycles.host - wire, 0)
        crowd.cycles[step.origin] += step.critical_executions * lost
    for number, crowd in crowd_of.items():
        crowd.variables.append(e.memory.variables[number])  # those that no step touches
    yield from (_crowded(e, crowd) for crowd in crowds.values())
    yield from _uneven_work(e, unexplained)


def _crowded(e: Evidence, crowd: _Crowd) -> Finding:
    maxima, variables = e.memory.counts.maxima, list(dict.fromkeys(crowd.variables))
    largest = max(maxima[x.bytes_row] for x in variables)
    cause = next(x for x in variables if 8 * maxima[x.bytes_row] >= largest)
    title, evidence = crowding(e, cause)
    origins, cycles = [origin for origin, _ in (+crowd.cycles).most_common()], crowd.cycles.total()
    if len(variables) > 1:
        evidence += f" The same goes for {counted(len(variables) - 1, 'other tensor')} there."
    if origins:
        evidence += f" The other tiles wait {e.of_run(cycles)}, in {several(origins)}."
    severity = "fault" if largest >= _LARGE * e.target.tile_bytes else e.severity(cycles)
    return Finding(
        "mapping", severity, title, evidence, spreading_remedy(e), cycles, largest, op_names(origins)
    )


def _uneven_work(e: Evidence, steps: list[Step]) -> Iterator[Finding]:
    by_type: dict[str, list[Step]] = {}
    for step in steps:
        long = step.cycles.compute > _LAUNCHES * e.target.launch_cycles
        if long and step.critical_executions and _balance(e, step) < _POOR_BALANCE:
            by_type.setdefault(step.origin.type, []).append(step)
    noticeable = max(_MUCH * e.chip_cycles, 10 * _LAUNCHES * e.target.launch_cycles)
    for kind, uneven in by_type.items():
        uneven.sort(key=lambda step: -step.critical_executions * _waiting(e, step))
        cycles = sum(step.critical_executions * _waiting(e, step) for step in uneven)
        worst, origins = uneven[0], [step.origin for step in uneven]
        row = e.execution.counts.rows[worst.compute_row]
        yield Finding(
            "tile balance",
            e.severity(cycles) if _balance(e, worst) < _BAD_BALANCE and cycles >= noticeable else "cost",
            f"{kind} leaves most tiles waiting",
            f"Tiles wait {e.of_run(cycles)} for the slowest, in {several(origins)}. The step "
            f"{quoted(worst.name)} runs on {len(row.tiles()):,} of {e.target.tiles:,} tiles, with a balance "
            f"of {percent(_balance(e, worst), 1)}.",
            "A larger batch gives it more rows to spread."
            if e.is_model
            else "Spread its vertices more evenly.",
            cycles,
            ops=op_names(origins),
        )


def _fullest_tile(e: Evidence, variable: Variable) -> int:
    row = e.memory.counts.rows[variable.bytes_row]
    return row.first + int(row.counts.argmax())


def _balance(e: Evidence, step: Step) -> float:
    """The mean tile's compute cycles over the slowest tile's."""
    counts, tiles = e.execution.counts, e.target.tiles * len(step.ipus)
    return (
        counts.totals[step.compute_row] / tiles / slowest
        if (slowest := counts.maxima[step.compute_row])
        else 1
    )


def _waiting(e: Evidence, step: Step) -> int:
    busy = max(e.execution.counts.maxima[step.compute_row] - e.target.launch_cycles, 0)
    return int(busy * (1 - _balance(e, step)))

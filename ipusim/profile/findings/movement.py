"""Where the time on the chip goes: rearrangements, matmuls and the other ops."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from ipusim.dtypes import BFLOAT16, short_name
from ipusim.origin import Origin
from ipusim.profile.findings.balance import is_crowded
from ipusim.profile.findings.finding import (
    LAYOUTS,
    PARTIAL_SUMS,
    SERIAL_SLICES,
    SHORT_STEPS,
    Evidence,
    Finding,
    op_names,
    several,
)
from ipusim.profile.ops import critical_cycles
from ipusim.profile.records import Move, Step
from ipusim.profile.words import counted, named, percent, quoted, size

_NUMBERS = re.compile(r"\d+")
_SPELT_OUT = {"Map": "Element-wise work (Map)"}
_LARGER_BATCH = "The steps are short, so a larger batch would spread that overhead."
_LARGER_STEPS = "Use fewer and larger steps, and map their operands on the tiles that read them."
_LESS_ARITHMETIC = "This is arithmetic on every element: it shrinks with narrower types or simpler functions."


def rearrangements(e: Evidence) -> Iterator[Finding]:
    """Those whose reasons differ only in numbers, as in repeated layers, are one finding."""
    groups: dict[str, list[tuple[Step, Move]]] = {}
    for step in e.critical_steps:
        moves = [x for x in step.moves if x.cause in ("layout", "view", "copy")]
        if moves and not any(is_crowded(e, e.memory.variables[number]) for number in step.variables):
            for move in moves:
                groups.setdefault(_NUMBERS.sub("#", move.reason), []).append((step, move))
    for group in groups.values():
        group.sort(key=lambda each: -each[0].critical_executions * each[1].cycles)
        step, move = group[0]
        cycles = sum(s.critical_executions * m.cycles for s, m in group)
        origins = [s.origin for s, _ in group]
        reader = _next_reader(e, step) if step.kind == "copy" else step.origin
        alike = f", with {len(set(origins)) - 1} more like it," if len(set(origins)) > 1 else ""
        transfers = "streaming memory's" if 2 * e.streaming_cycles > e.cycles.host else "host's"
        on_chip = f", or {percent(cycles, e.chip_cycles)} without the {transfers} transfers"
        on_chip *= e.is_host_bound
        verb = "copied" if move.cause == "copy" else "rearranged"
        yield Finding(
            "rearrangement",
            e.severity(cycles) if move.cause == "view" or not e.is_model else "cost",
            f"{quoted(move.tensor)} is {verb}" + (f" before {named(reader)}" if reader else ""),
            f"{move.reason[0].upper()}{move.reason[1:]}. "
            f"Moving {size(move.bytes)}{alike} takes {e.of_run(cycles)}{on_chip}.",
            _rearrangement_remedy(e, step, move),
            cycles,
            ops=op_names(origins),
            causes=(LAYOUTS,) * (move.cause != "view"),
        )


def _next_reader(e: Evidence, copy: Step) -> Origin | None:
    steps = e.execution.steps
    later = steps[next(number for number, step in enumerate(steps) if step is copy) + 1 :]
    return next((step.origin for step in later if copy.variables[-1] in step.variables), None)


def _rearrangement_remedy(e: Evidence, step: Step, move: Move) -> str:
    if move.cause == "view":
        return "Remove that view if the model allows, or apply it to the weights, whose layout costs nothing."
    if e.is_model:
        return "The two ops prefer different layouts."
    if step.kind == "copy":
        return "Drop the copy and read the original: a vertex fetches what it lacks by itself."
    return "Map the tensor as its reader wants it, or leave it unmapped until then."


def matmuls(e: Evidence) -> Iterator[Finding]:
    planned = {step.origin for step in e.critical_steps if step.plan}
    steps = [s for s in e.critical_steps if s.origin in planned and s.kind == "compute"]
    if not steps:
        return
    cycles, ideal = critical_cycles(steps), sum(s.critical_executions * s.cycles_at_peak for s in steps)
    moving: Counter[str] = Counter()
    for step in steps:
        for move in step.moves:
            moving[move.cause] += step.critical_executions * move.cycles
    origins = _dearest_first(steps)
    causes = {SERIAL_SLICES: any("serial" in step.plan for step in steps), PARTIAL_SUMS: moving["partials"]}
    what = "Convolutions" if "conv" in origins[0].type.lower() else "Matmuls"
    yield Finding(
        "utilisation",
        "cost",
        f"{what} run at {percent(ideal, cycles.total)} of peak",
        f"{e.of_run(cycles.total)} go on {several(origins)}: "
        f"{percent(cycles.compute, cycles.total)} of it "
        f"computing, {percent(moving['operand'] + moving['preparation'], cycles.total)} "
        f"fetching operands and {percent(moving['partials'], cycles.total)} gathering partial sums.",
        "If memory allows, try a larger batch, which uses each weight for more rows.",
        int(cycles.total - ideal),
        ops=op_names(origins),
        causes=tuple(cause for cause, applies in causes.items() if applies),
    )


def bfloat16_matmuls(e: Evidence) -> Iterator[Finding]:
    def reads_bfloat16(step: Step) -> bool:
        return any(e.memory.variables[n].type.startswith(short_name(BFLOAT16)) for n in step.variables)

    if steps := [s for s in e.critical_steps if s.kind == "compute" and s.plan and reads_bfloat16(s)]:
        cycles, origins = critical_cycles(steps).compute, _dearest_first(steps)
        yield Finding(
            "bfloat16",
            "fault",
            "Matmuls and convolutions in bfloat16 run at float's rate",
            f"The IPU has no such type, so their operands are widened. {e.of_run(cycles)} of compute go on "
            f"{several(origins)}.",
            "Use half, which the AMP units take as it is.",
            cycles // 2,  # half is at least twice as fast
            ops=op_names(origins),
        )


def other_ops(e: Evidence) -> Iterator[Finding]:
    planned = {step.origin for step in e.critical_steps if step.plan}
    computing = {step.origin for step in e.critical_steps if step.kind == "compute"} - planned
    by_type: dict[str, list[Step]] = {}
    for step in e.critical_steps:
        if step.origin in computing and step.kind in ("compute", "copy") and not step.links:
            by_type.setdefault(step.origin.type, []).append(step)
    for kind, steps in by_type.items():
        cycles, origins = critical_cycles(steps), _dearest_first(steps)
        count = sum(step.critical_executions for step in steps)
        launches = sum(step.critical_executions for step in steps if step.kind == "compute")
        overhead = cycles.total - cycles.compute + launches * e.target.launch_cycles
        small = 3 * overhead > cycles.total
        yield Finding(
            "op type",
            "cost",
            f"{_SPELT_OUT.get(kind, kind)} takes {percent(cycles.total, e.cycles.total)} of the run",
            f"{cycles.total:,} cycles go on {several(origins)}, in {counted(count, 'step')}. "
            f"{percent(min(overhead, cycles.total), cycles.total)} of that is launches, syncs and exchange.",
            (_LARGER_BATCH if e.is_model else _LARGER_STEPS) if small else _LESS_ARITHMETIC,
            cycles.total,
            ops=op_names(origins),
            causes=(SHORT_STEPS,) * small,
        )


def _dearest_first(steps: list[Step]) -> list[Origin]:
    cycles: Counter[Origin] = Counter()
    for step in steps:
        cycles[step.origin] += step.critical_executions * step.cycles.total
    return [origin for origin, _ in cycles.most_common()]

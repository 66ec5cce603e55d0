"""The steps and the variables, gathered by the op that they work for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any

from ipusim.files import csv_text
from ipusim.origin import Origin, Place
from ipusim.profile.collector import collector_paused
from ipusim.profile.phases import Cycles
from ipusim.profile.records import WEIGHTS, Execution, Memory, Step, Variable

_NUMBERED_SCOPE = re.compile(r"(?:\w+?___)?/?(.*?\d)(?:/|\.(?!\d))")  # encoder/layer3/..., /h.3/...
_OUTER_SCOPE = re.compile(r"(?:\w+?___)?/?([^/.]+)[/.]")
_NUMBERED_MODULE = re.compile(r"([\w.]+?\.\d+)\.")  # encoder.layer.3.output.bias
_REPEATED_MODULE = re.compile(r"(?:[^.]+\.)*?\d+(?![^.])")  # encoder.layer.3, of encoder.layer.3.output


@dataclass(frozen=True)
class OpCost:
    """The figures are for one run."""

    name: str
    type: str
    layer: str
    sources: tuple[str, ...]
    added_by: str | None
    ipus: tuple[int, ...]
    cycles: Cycles  # on the critical path
    busy_cycles: int  # on it or not
    flops: int
    peak_share: float
    tile_balance: float | None
    received_bytes: int
    memory_bytes: int  # the most at one time, over all tiles
    always_live_bytes: int
    plan: str
    module: str  # these two are empty unless the model is code
    line: str

    def to_dict(self) -> dict[str, Any]:
        lists = {"sources": list(self.sources), "ipus": list(self.ipus)}
        return {**vars(self), **lists, "cycles": self.cycles.total, "phases": self.cycles._asdict()}


def critical_cycles(steps: Iterable[Step]) -> Cycles:
    terms = [[step.critical_executions * each for each in step.cycles] for step in steps]
    return Cycles(*map(sum, zip(*terms, strict=True)))


@collector_paused()
def gather_ops(execution: Execution, memory: Memory, tiles: int) -> list[OpCost]:
    by_origin: dict[Origin, list[Step]] = {}
    for step in execution.steps:
        by_origin.setdefault(step.origin, []).append(step)
    owned: dict[Origin, list[Variable]] = {}
    for variable in memory.variables:
        owned.setdefault(variable.origin, []).append(variable)
    totals, maxima = execution.counts.totals, execution.counts.maxima
    ops, layer = [], ""
    for origin, steps in by_origin.items():
        place = _place_of(origin, execution.places)
        layer = _layer_of(place.module) if place else _guessed_layer(origin, steps, memory, layer)
        busy = sum(s.executions * s.cycles.total for s in steps)
        allotted = sum(s.executions * maxima[s.compute_row] * len(s.ipus) * tiles for s in steps)
        worked = sum(s.executions * totals[s.compute_row] for s in steps)
        ops.append(
            OpCost(
                name=origin.name,
                type=origin.type,
                layer=layer,
                sources=origin.sources,
                added_by=origin.added_by,
                ipus=tuple(sorted({ipu for s in steps for ipu in s.ipus})),
                cycles=critical_cycles(steps),
                busy_cycles=busy,
                flops=sum(s.executions * s.flops for s in steps),
                peak_share=sum(s.executions * s.cycles_at_peak / len(s.ipus) for s in steps) / (busy or 1),
                tile_balance=worked / allotted if allotted else None,
                received_bytes=sum(s.executions * totals[s.received_row] for s in steps),
                memory_bytes=_most_at_once(owned.get(origin, []), memory),
                always_live_bytes=_most_at_once([x for x in owned.get(origin, []) if x.always_live], memory),
                plan="; ".join(dict.fromkeys(s.plan for s in steps if s.plan)),
                module=place.module if place else "",
                line=place.line if place else "",
            )
        )
    return ops


def _place_of(origin: Origin, places: Mapping[str, Place]) -> Place | None:
    """A fused op has that of the node that it is named after, or else of its last."""
    placed = [name for name in origin.sources if name in places]
    return places[origin.name if origin.name in placed else placed[-1]] if placed else None


def _layer_of(module: str) -> str:
    return repeated[0] if (repeated := _REPEATED_MODULE.match(module)) else module


def _guessed_layer(origin: Origin, steps: list[Step], memory: Memory, previous: str) -> str:
    # An exporter may name the nodes by number alone, but it names the weights by their modules.
    weights = (x.name for s in steps for n in s.variables if (x := memory.variables[n]).category == WEIGHTS)
    own = _first_match([*origin.sources[-1:], origin.name], _NUMBERED_SCOPE, _OUTER_SCOPE)
    return own or _first_match(weights, _NUMBERED_MODULE) or (previous if origin.sources else "")


def _most_at_once(variables: list[Variable], memory: Memory) -> int:
    if len(variables) < 2:
        return sum(memory.counts.totals[x.bytes_row] for x in variables)
    changes: Counter[int] = Counter()
    for x in variables:
        changes[x.first] += memory.counts.totals[x.bytes_row]
        changes[x.last + 1] -= memory.counts.totals[x.bytes_row]
    return max(accumulate(changes[moment] for moment in sorted(changes)), default=0)


def _first_match(names: Iterable[str], *patterns: re.Pattern[str]) -> str | None:
    matches = (pattern.match(name) for name in names for pattern in patterns)
    return next((match[1] for match in matches if match), None)


def ops_csv(ops: Iterable[OpCost]) -> str:
    columns = [each.name for each in fields(OpCost)]
    rows = ((*map(_cell, (getattr(op, name) for name in columns)), *op.cycles) for op in ops)
    return csv_text([*columns, *(f"{phase}_cycles" for phase in Cycles._fields)], rows)


def _cell(value: object) -> object:
    if isinstance(value, Cycles):
        return value.total
    return " ".join(map(str, value)) if isinstance(value, tuple) else value

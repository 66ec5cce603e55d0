"""The steps and the variables, gathered by the op that they work for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any

from ipusim.files import csv_text
from ipusim.origin import Origin
from ipusim.profile.collector import collector_paused
from ipusim.profile.phases import Cycles
from ipusim.profile.places import layer_of, place_of, scopes_of
from ipusim.profile.records import Execution, Memory, Step, Variable


@dataclass(frozen=True)
class OpCost:
    """A node after all passes, or a host stream. The figures are for one run."""

    name: str
    """The node's name. A host stream has that of its input or output."""
    type: str
    """Such as `MatMul`. Fused element-wise nodes have the type `Map`."""
    layer: str
    """Its `module` up to the first number, such as `encoder.layer.3`."""
    sources: tuple[str, ...]
    """The model's nodes whose work it does."""
    added_by: str | None
    """The pass that made it, if any."""
    ipus: tuple[int, ...]
    """The IPUs that it runs on."""
    cycles: Cycles
    """Its cycles on the critical path. JSON has the total here, and the rest in `phases`."""
    busy_cycles: int
    """Its cycles on the critical path or off it."""
    flops: int
    """Floating-point operations. A multiply-add counts as two."""
    peak_share: float
    """Its FLOPs over what the IPU could do in `busy_cycles`."""
    tile_balance: float | None
    """The mean tile's compute cycles over the slowest tile's."""
    received_bytes: int
    """What all tiles receive for it."""
    memory_bytes: int
    """The most that its variables take at one time, over all tiles."""
    always_live_bytes: int
    """The always-live part of that. A weight counts for its first reader."""
    plan: str
    """How a matmul or a convolution is divided among tiles."""
    module: str
    """The module that it comes from, or empty if the model does not record one."""
    line: str
    """The line of PyTorch code that it comes from, such as `model.py:12`."""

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
    ops, is_model = [], any(origin.sources for origin in by_origin)
    for origin, steps in by_origin.items():
        place = place_of(origin, execution.places) if is_model else scopes_of(origin.name)
        busy = sum(s.executions * s.cycles.total for s in steps)
        allotted = sum(s.executions * maxima[s.compute_row] * len(s.ipus) * tiles for s in steps)
        worked = sum(s.executions * totals[s.compute_row] for s in steps)
        ops.append(
            OpCost(
                name=origin.name,
                type=origin.type,
                layer=layer_of(place.module),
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
                module=place.module,
                line=place.line,
            )
        )
    return ops


def _most_at_once(variables: list[Variable], memory: Memory) -> int:
    if len(variables) < 2:
        return sum(memory.counts.totals[x.bytes_row] for x in variables)
    changes: Counter[int] = Counter()
    for x in variables:
        changes[x.first] += memory.counts.totals[x.bytes_row]
        changes[x.last + 1] -= memory.counts.totals[x.bytes_row]
    return max(accumulate(changes[moment] for moment in sorted(changes)), default=0)


def ops_csv(ops: Iterable[OpCost]) -> str:
    columns = [each.name for each in fields(OpCost)]
    rows = ((*map(_cell, (getattr(op, name) for name in columns)), *op.cycles) for op in ops)
    return csv_text([*columns, *(f"{phase}_cycles" for phase in Cycles._fields)], rows)


def _cell(value: object) -> object:
    if isinstance(value, Cycles):
        return value.total
    return " ".join(map(str, value)) if isinstance(value, tuple) else value

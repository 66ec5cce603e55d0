"""What kind of number a sweep varies. A target field's name ends in its unit, which says that."""

from collections.abc import Collection
from dataclasses import fields

from ipusim.explore.sweep.grid import Axis
from ipusim.target import Target

FACTOR = 1000  # by which a probe moves a field: enough to lift any limit, or to expose any use

_RATES = ("_per_second", "_per_cycle", "_hz", "_in_flight")
_DELAYS = ("_seconds", "_cycles")
_CAPACITIES = ("tile_bytes", "executable_bytes", "streaming_bytes", "memory_proportion")
_ON_CHIP = ("exchange_bytes_per_cycle", "clock_hz")  # all data passes a tile's port, and may hide behind work
_FIELDS = {each.name: each for each in fields(Target) if each.metadata}


def is_speed(axis: Axis) -> bool:
    """A rate or a delay. The time can only follow it one way."""
    return axis.kind == "target" and axis.key.endswith(_RATES + _DELAYS)


def is_capacity(axis: Axis) -> bool:
    """A limit on memory. It has no effect on a job that stays under it."""
    return axis.kind != "dim" and axis.key in _CAPACITIES


def phase_of(field: str) -> str:
    return str(_FIELDS[field].metadata["phase"])


def rival_rates(field: str, phases: Collection[str]) -> list[str]:
    """The rates that could cap a speed, likeliest first: those of its own phase, then of these phases."""
    rates = [name for name in _FIELDS if name.endswith(_RATES)]
    own = [name for name in rates if phase_of(name) == phase_of(field) and name not in _ON_CHIP]
    own.sort(key=lambda name: name.partition("_")[0] != field.partition("_")[0])
    others = (name for name in rates if phase_of(name) in phases)
    return [name for name in dict.fromkeys([*own, *others, *_ON_CHIP]) if name != field]


def scaled(field: str, value: float, factor: float) -> float:
    """As far as the field's range allows. The table of vertices has no range that a probe would leave."""
    if field not in _FIELDS:
        return value * factor
    limits = _FIELDS[field].metadata
    within = min(max(value * factor, limits["least"]), limits["most"])
    return round(within) if _FIELDS[field].type == "int" else float(within)

"""Predict each row, in its own unit."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ipusim.accuracy import kernels, models, transfers
from ipusim.accuracy.measurements import Measurement, read_measurements
from ipusim.accuracy.workload import Outcome, Workload
from ipusim.errors import Error, unknown
from ipusim.target import Target

_TIMES = {"s": 1, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}
_SIZES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20}
_RATES = {
    **{f"{prefix}FLOP/s": ("flops", scale) for prefix, scale in (("G", 1e9), ("T", 1e12))},
    **{f"{prefix}B/s": ("bytes", scale) for prefix, scale in (("M", 1e6), ("G", 1e9), ("T", 1e12))},
    "Gbit/s": ("bytes", 1e9 / 8),
    "samples/s": ("samples", 1),
}
_COUNTS = {"fits": "bool", "largest_n_that_fits": "elements"}  # each with its one unit
_DURATIONS = ("latency", "time", "cycles", "run_duration")
_THROUGHPUTS = ("throughput", "bandwidth", "aggregate_bandwidth", "input_bandwidth")


@dataclass(frozen=True)
class Comparison:
    row: Measurement
    predicted: float | None
    fits: bool | None
    """Whether the workload fits the tiles' memory."""
    reason: str | None = None
    """Why there is no prediction."""

    @property
    def error(self) -> float | None:
        """Signed, and relative to the measurement."""
        if self.predicted is None or not self.row.value or self.row.metric == "fits":
            return None
        return self.predicted / self.row.value - 1

    def to_dict(self) -> dict[str, object]:
        row = self.row
        return {
            "id": row.id,
            "predicted": self.predicted,
            "measured": row.value,
            "unit": row.unit,
            "kind": row.kind,
            "use": row.use,
            "error": self.error,
            "fits": self.fits,
            "reason": self.reason,
        }


class Errors(NamedTuple):
    """Absolute relative errors over scored rows. They are None if no row has a prediction."""

    rows: int
    unpredicted: int
    median: float | None
    percentile90: float | None
    worst: float | None


def validate(
    rows: Iterable[Measurement] | None = None, overrides: Mapping[str, float] | None = None
) -> list[Comparison]:
    """By default, of the published rows. `overrides` changes fields of every row's target."""
    changes = dict(overrides or {})
    Target.load("gc200", **changes)  # refuses a bad override once, where each row would only report it
    targets = lru_cache(None)(lambda name: Target.load(name, **changes))
    outcomes = lru_cache(4)(_outcome)  # neighbouring rows often read one run in several ways
    comparisons = []
    for row in read_measurements() if rows is None else rows:
        try:
            outcome = outcomes(targets(row.target), row.kind, json.dumps(row.workload))
            comparisons.append(Comparison(row, _reading(outcome, row.metric, row.unit), outcome.profile.fits))
        except Error as error:
            comparisons.append(Comparison(row, None, None, str(error)))
    return comparisons


def errors_by_kind(comparisons: Iterable[Comparison]) -> dict[str, Errors]:
    kinds: dict[str, list[float | None]] = {}
    for each in comparisons:
        if each.row.is_scored:
            kinds.setdefault(each.row.kind, []).append(each.error)
    return {kind: _errors(errors) for kind, errors in kinds.items()}


def _errors(errors: list[float | None]) -> Errors:
    known = [abs(error) for error in errors if error is not None]
    figures = np.percentile(known, [50, 90, 100]).tolist() if known else [None] * 3
    return Errors(len(errors), len(errors) - len(known), *figures)


def outcome_of_row(row: Measurement) -> Outcome:
    return _outcome(Target.load(row.target), row.kind, json.dumps(row.workload))


def _outcome(target: Target, kind: str, text: str) -> Outcome:
    keys = json.loads(text)
    if "clock_hz" in keys:
        target = Target.load(target, clock_hz=keys["clock_hz"])
    return _builder(kind, keys)(Workload(target, keys))


def _builder(kind: str, keys: Mapping[str, object]) -> Callable[[Workload], Outcome]:
    if "model" in keys:
        return models.run
    if "op" in keys:
        return kernels.run
    if "pattern" in keys:
        return transfers.between_tiles
    if kind == "host":
        return transfers.with_host
    raise Error("the workload names no op, pattern or model")


def _reading(outcome: Outcome, metric: str, unit: str) -> float:
    peaks, clock_hz = outcome.profile.peak_bytes, outcome.profile.target.clock_hz
    memory = {"mean_tile_memory": peaks.mean(), "max_tile_memory": peaks.max(), "total_memory": peaks.sum()}
    readings = {
        **dict.fromkeys(_DURATIONS, outcome.cycles),
        **memory,
        "fits": outcome.profile.fits,
        **outcome.readings,
    }
    if metric.removesuffix("_per_tile") in _THROUGHPUTS:
        units = [name for name, (amount, _) in _RATES.items() if amount in outcome.amounts]
        if unit not in units:
            raise unknown(f"unit of this workload's {metric}", unit, units)
        amount, scale = _RATES[unit]
        tiles = outcome.amounts.get("tiles", peaks.size) if metric.endswith("_per_tile") else 1
        return outcome.amounts[amount] / tiles / scale * clock_hz / max(outcome.cycles, 1)
    if metric not in readings:
        raise unknown("metric of this workload", metric, [*readings, *_THROUGHPUTS])
    scales: Mapping[str, float] = _SIZES
    if metric in _COUNTS:
        scales = {_COUNTS[metric]: 1}
    elif not metric.endswith(("_memory", "_code")):
        scales = {"cycles": 1} | {name: seconds * clock_hz for name, seconds in _TIMES.items()}
    if unit not in scales:
        raise unknown(f"unit of {metric}", unit, scales)
    return float(readings[metric] / scales[unit])

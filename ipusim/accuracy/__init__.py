"""Predictions beside measurements from real IPUs."""

from ipusim.accuracy.compare import Comparison, Errors, errors_by_kind, validate
from ipusim.accuracy.figure import plot
from ipusim.accuracy.left_out import validate_left_out
from ipusim.accuracy.measurements import Measurement, read_measurements

__all__ = [
    "Comparison",
    "Errors",
    "Measurement",
    "errors_by_kind",
    "plot",
    "read_measurements",
    "validate",
    "validate_left_out",
]

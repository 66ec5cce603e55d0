"""Chips, as data."""

from ipusim.target.target import CONSTANTS, Target, builtin_names

__all__ = ["CONSTANTS", "Target", "builtin_names"]

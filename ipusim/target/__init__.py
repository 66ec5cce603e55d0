"""Chips, as data."""

from ipusim.target.target import Target, builtin_names

__all__ = ["Target", "builtin_names"]

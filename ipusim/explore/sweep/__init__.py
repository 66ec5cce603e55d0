"""Profile a model at every combination of some dims, options and target fields."""

from ipusim.explore.sweep.run import sweep

__all__ = ["sweep"]

"""What a tile program computes."""

from ipusim.engine.engine import Engine, Mode

__all__ = ["Engine", "Mode"]

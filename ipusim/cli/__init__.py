"""The `ipusim` command."""

from ipusim.cli.app import main

__all__ = ["main"]

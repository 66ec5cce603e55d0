"""Whether a program fits its tiles, and how sure that is."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ipusim.dtypes import Ints
from ipusim.target import Target


class Need(NamedTuple):
    """What the neediest tile asks of one limit."""

    ipu: int
    """The IPU of the neediest tile."""
    tile: int
    """That tile's number on its IPU."""
    bytes: int
    """What that tile needs."""
    limit: int
    """The bytes that a tile has for it."""

    @staticmethod
    def of(bytes_by_tile: Ints, limit: int) -> "Need":
        ipu, tile = np.unravel_index(bytes_by_tile.argmax(), bytes_by_tile.shape)
        return Need(int(ipu), int(tile), int(bytes_by_tile.max()), limit)

    @property
    def share(self) -> float:
        """`bytes` over `limit`."""
        return self.bytes / max(self.limit, 1)


@dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    target: Target
    """The chip that was simulated."""
    peak_bytes: Ints
    """The bytes that each tile needs, by [ipu, tile]."""
    code_bytes: Ints
    """The bytes of code on each tile, by [ipu, tile]. They must lie in executable memory."""
    memory_error: float
    """How far predicted bytes may be off, as a share of them."""

    @cached_property
    def memory_need(self) -> Need:
        """What the fullest tile needs of its memory."""
        return Need.of(self.peak_bytes, self.target.tile_bytes)

    @cached_property
    def code_need(self) -> Need:
        """What the tile with most code needs of its executable memory."""
        return Need.of(self.code_bytes, self.target.executable_bytes)

    @property
    def fullness(self) -> float:
        """The larger share of a limit that is needed. Above 1, it does not fit."""
        return max(self.memory_need.share, self.code_need.share)

    @property
    def fits(self) -> bool:
        """Whether every tile has room for all its bytes, and for its code."""
        return self.fullness <= 1

    @property
    def marginal(self) -> bool:
        """Whether the model's error could turn the verdict, either way."""
        return abs(self.fullness - 1) <= self.memory_error * self.fullness

    @property
    def code_decides(self) -> bool:
        """Whether the code is over its limit, or is what makes the verdict marginal."""
        return self.code_need.share > 1 or (self.marginal and self.code_need.share == self.fullness)

    @property
    def verdict(self) -> str:
        """The verdict in words, such as "does not fit (marginal, ±20%)"."""
        doubt = f" (marginal, ±{self.memory_error:.0%})" if self.marginal else ""
        return ("fits" if self.fits else "does not fit") + doubt

    @property
    def verdict_reason(self) -> str:
        """What the fullest tile needs, in words. The code comes first if it decides."""
        memory, code = self.memory_need, self.code_need
        reason = f"tile {memory.tile} of IPU {memory.ipu} needs {memory.bytes:,} of {memory.limit:,} bytes"
        if self.code_decides:
            reason = (
                f"tile {code.tile} of IPU {code.ipu} needs {code.bytes:,} bytes of code, and "
                f"{code.limit:,} are executable; in all, {reason}"
            )
        return reason

"""What one tile holds at its peak, and over the program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipusim.dtypes import Ints
from ipusim.errors import listed
from ipusim.profile.occupancy import Occupancy
from ipusim.profile.records import EXCHANGE_BUFFERS, GAPS, Memory, Variable
from ipusim.profile.words import quoted

_LARGEST_LISTED = 10
_LARGE = 0.1  # of the peak; such a variable gets a line of its own


@dataclass(frozen=True)
class Group:
    """A large variable, or the small ones with one cause, on one tile."""

    cause: str
    """The `cause` that its variables share."""
    category: str
    """The category of its variables."""
    bytes: int
    """What its variables take on the tile."""
    variables: list[Variable]
    """Its variables, largest first."""
    is_rest: bool
    """Whether larger variables with its cause are groups of their own."""

    @property
    def label(self) -> str:
        """The variable's name, or the cause and the number of variables."""
        count = len(self.variables)
        other = "other " * self.is_rest
        return self.variables[0].name if count == 1 else f"{self.cause} ({count:,} {other}variables)"


@dataclass(frozen=True)
class TileMemory:
    """The memory of one tile."""

    ipu: int
    """The number of the tile's IPU."""
    tile: int
    """The tile's number on its IPU."""
    peak_bytes: int
    """What the tile needs: its highest address in use."""
    peak_moment: int
    """The index in `moments` of the step that reaches `peak_bytes`.

    If several do, it is the first of those with the most bytes live.
    """
    peak_step: str
    """The name of the step that reaches `peak_bytes`."""
    top_variables: list[Variable]
    """The variables at the top of the tile during that step.

    They are the highest ordinary variable, and then any interleaved ones, which lie above it.
    """
    categories: dict[str, int]
    """The bytes at the peak by category, which add up to `peak_bytes`.

    The `gaps` are what lies unused below the highest address then, between variables or for the memory banks.
    """
    groups: list[Group]
    """The variables that are live at the peak, largest first."""
    live_bytes: Ints
    """The bytes that are live at each of `moments`, without gaps."""
    highest_addresses: Ints
    """The highest address in use at each of `moments`, gaps included."""
    variable_bytes: Ints
    """The tile's bytes of each of the profile's `variables`."""

    @property
    def largest_variables(self) -> dict[str, int]:
        """The bytes of the ten largest `groups`, by label."""
        return {group.label: group.bytes for group in self.groups[:_LARGEST_LISTED]}

    @property
    def peak_reason(self) -> str:
        """A sentence that names the peak's step and its top variables."""
        if all(x.always_live for group in self.groups for x in group.variables):
            return "All that the tile holds is always live, so every step reaches its peak."
        names = [self._described(x) for x in self.top_variables]
        top = " and ".join(names) if len(names) == 2 else listed(names, 3)
        return f"The peak comes at the step {quoted(self.peak_step)}, where the highest addresses hold {top}."

    def to_dict(self) -> dict[str, Any]:
        """What JSON has under `worst_tile`."""
        names = ("ipu", "tile", "peak_bytes", "peak_moment", "peak_step", "categories", "largest_variables")
        top = [x.name for x in self.top_variables]
        return {name: getattr(self, name) for name in names} | {"top_variables": top}

    def _described(self, variable: Variable) -> str:
        if variable.category != EXCHANGE_BUFFERS:
            return quoted(variable.name)
        return "its exchange buffer" if variable.first == self.peak_moment else f"the {variable.name}"


def tile_memory(memory: Memory, held: Occupancy, ipu: int, tile: int) -> TileMemory:
    """`held` is of that tile alone."""
    peak, moment, sizes = int(held.peak_bytes[0]), int(held.peak_moments[0]), held.sizes[:, 0]
    by_address = ((held.variables[n], int(sizes[n])) for n in held.addresses[:, 0].argsort().tolist())
    live = [(x, size) for x, size in by_address if size and x.first <= moment <= x.last]
    groups = _grouped(live, peak)
    categories = Counter(dict(zip(memory.reserved_rows, held.reserved[:, 0].tolist(), strict=True)))
    for group in groups:
        categories[group.category] += group.bytes
    categories[GAPS] = peak - categories.total()
    ordinary, interleaved = ([x for x, _ in live if x.interleaved == kind] for kind in (False, True))
    variable_bytes, moments = np.zeros(len(memory.variables), np.int64), np.arange(len(memory.moments))
    variable_bytes[held.numbers] = sizes
    return TileMemory(
        ipu=ipu,
        tile=tile,
        peak_bytes=peak,
        peak_moment=moment,
        peak_step=memory.moments[moment],
        top_variables=ordinary[-1:] + interleaved,
        categories=dict(categories),
        groups=groups,
        live_bytes=held.live_bytes(moments)[:, 0],
        highest_addresses=held.highest_addresses(moments)[:, 0],
        variable_bytes=variable_bytes,
    )


def _grouped(sized: Iterable[tuple[Variable, int]], peak_bytes: int) -> list[Group]:
    large: list[Group] = []
    small: dict[tuple[str, str], list[tuple[Variable, int]]] = {}
    for x, size in sorted(sized, key=lambda each: -each[1]):
        if size >= _LARGE * peak_bytes:
            large.append(Group(x.cause, x.category, size, [x], is_rest=False))
        else:
            small.setdefault((x.cause, x.category), []).append((x, size))
    divided = {group.cause for group in large}
    gathered = (
        Group(cause, category, sum(size for _, size in members), [x for x, _ in members], cause in divided)
        for (cause, category), members in small.items()
    )
    return sorted([*large, *gathered], key=lambda group: -group.bytes)

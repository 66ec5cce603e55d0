"""How a collective divides its tensors among the members of a group.

Each tile divides its own elements, so a message goes to the same tile of another IPU, and nothing is
rearranged first. The members get as many as if the elements were dealt out like cards, tile after tile:

    tile               0    1    2
    elements           6    4    6         Where a tile's elements do not divide evenly, the deal goes on
    member 0 of 4      2    1    1         from there on the next. So the members' totals differ by at most
    member 1           2    1    1         one, and member 0 has the most.
    member 2           1    1    2
    member 3           1    1    2
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache

import numpy as np

from ipusim.tile.layout import Layout
from ipusim.tile.pertile import PerTile


def share(held: PerTile, member: int, members: int) -> PerTile:
    """How many of the elements that each tile holds are in this member's share."""
    return PerTile(held.first, np.diff(-((member - held.counts.cumsum()) // members), prepend=0))


@lru_cache(1024)
def shard_layout(whole: Layout, members: int) -> Layout:
    """Of the flat tensor that holds one member's share."""
    own = share(whole.elements, 0, members)
    ends = own.counts.cumsum()[own.counts > 0]
    return Layout([np.append(0, ends)], own.tiles(), 0 if own.total() > 1 else None)


class Shares:
    """Of several tensors of one dtype. Each is dealt out by itself."""

    def __init__(self, layouts: Iterable[Layout], item_bytes: int) -> None:
        self._held = [(layout.elements, count * item_bytes) for layout, count in Counter(layouts).items()]
        self.bytes, self.most_bytes = cache(self._bytes), cache(self._most_bytes)
        self.held = self.bytes(0, 1)

    def _bytes(self, member: int, members: int) -> PerTile:
        return PerTile.sum(share(held, member, members) * size for held, size in self._held)

    def _most_bytes(self, members: int) -> PerTile:
        """That any member's share has on each tile."""
        return PerTile.sum(PerTile(x.first, -(-x.counts // members) * size) for x, size in self._held)

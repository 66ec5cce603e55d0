"""Operations on tensors, planned and costed for the tiles: the part that PopLibs plays.

Each function appends its steps to the graph's open sequence, and maps the operands that are still unmapped.
`map`, `map_in_place`, `reduce` and `pool` stay on their operand's tiles, unless another grid saves more than
the move costs. `with g.on_tiles(...)` confines any of them.
"""

from ipusim.tilelib.conv import conv, matmul
from ipusim.tilelib.elementwise import cast, copy, map, map_in_place, scaled_add_to
from ipusim.tilelib.gather import gather, scatter_add
from ipusim.tilelib.normalize import log_softmax, normalize, softmax
from ipusim.tilelib.pool import pool
from ipusim.tilelib.reduce import reduce

__all__ = [
    "cast",
    "conv",
    "copy",
    "gather",
    "log_softmax",
    "map",
    "map_in_place",
    "matmul",
    "normalize",
    "pool",
    "reduce",
    "scaled_add_to",
    "scatter_add",
    "softmax",
]

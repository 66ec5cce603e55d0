"""From the graph IR to a tile program. An Opx is the function that lowers one kind of op."""

from ipusim.opx import collective, core, indexing, regions, serial, training, transfer  # noqa: F401  (they register their Opxs)
from ipusim.opx.lowering import Defaults, Lowering, opx

__all__ = ["Defaults", "Lowering", "opx"]

"""From the graph IR to a tile program. An Opx is the function that lowers one kind of op."""

from ipusim.opx import (  # noqa: F401  (they register their Opxs)
    assign,
    collective,
    core,
    few_rows,
    indexing,
    projected_loss,
    quantized,
    regions,
    remote,
    serial,
    training,
    transfer,
)
from ipusim.opx.lowering import Defaults, Lowering, opx

__all__ = ["Defaults", "Lowering", "opx"]

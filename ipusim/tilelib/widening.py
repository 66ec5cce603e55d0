"""The vertex that widens quantised weights, and what it costs.

A tile gets its block of weights packed. It widens a panel of them, multiplies by that, and goes on to the
next, so it never holds more than a panel in the dtype of the product. One loop does all the work on a vector
of codes: it masks them, puts them in the mantissas of a power of two, subtracts that power and the zero
point, and multiplies by the scale.
"""

from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import Array
from ipusim.target import Target

_PANEL_BYTES = 8192  # enough that starting the workers takes under a tenth of the time


@dataclass(frozen=True)
class Packing:
    """How the weights of a matmul are stored."""

    bits: int
    group: int
    """Weights that share a scale and a zero point."""
    group_bytes: int
    """Of their codes, scale and zero point."""
    backward: bool = False
    """A group lies along the outputs, and not along the contraction."""
    swapped: bool = False
    """The plan treats these weights as its input."""

    def stored_bytes(self, weights: Array) -> Array:
        return weights * (self.group_bytes / self.group)

    def panel_bytes(self, item_bytes: int, weights: Array) -> Array:
        return np.asarray(np.minimum(weights * item_bytes, _PANEL_BYTES))

    def cycles(self, target: Target, item_bytes: int, weights: Array) -> Array:
        """Of a tile that has so many weights to widen."""
        vertex, size = target.vertex["dequantize"], weights * item_bytes
        a_group = vertex["group"] + vertex["vector"] * -(-self.group * item_bytes // target.vector_bytes)
        looping = target.workers * np.ceil(weights / (self.group * target.workers)) * a_group
        a_panel = target.launch_cycles + target.supervisor_cycles + target.workers * vertex["setup"]
        transposing = self.backward * size / target.transpose_bytes_per_cycle
        return np.asarray(looping + np.ceil(size / _PANEL_BYTES) * a_panel + transposing)

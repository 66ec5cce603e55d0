"""The Python face of the C++ kernels."""

from ipusim.kernels.direct import cast, map_in_place, scaled_add_to
from ipusim.kernels.trace import erf, gelu, rsqrt, sigmoid

__all__ = ["cast", "erf", "gelu", "map_in_place", "rsqrt", "scaled_add_to", "sigmoid"]

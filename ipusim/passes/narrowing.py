"""Warn of 64-bit values that a real IPU, which has 32-bit types alone, could not hold."""

import warnings
from functools import partial

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import SimulationWarning
from ipusim.ir import Data, Graph, Role
from ipusim.kernels.wide import narrow_range


def warn_if_too_wide(what: str, array: Array) -> Array:
    if array.itemsize == 8 and array.size:
        narrow, (low, high) = np.dtype(f"{array.dtype.kind}4"), narrow_range(array.dtype)
        beyond = array[(array < low) | (array > high)]
        if (beyond := beyond[np.isfinite(beyond)]).size:
            message = (
                f"{what} holds {beyond[0]}, which does not fit the {narrow} of a real IPU; "
                f"it is computed in {array.dtype}, and charged as {narrow}"
            )
            warnings.warn(message, SimulationWarning, stacklevel=1)
    return array


def check_wide_constants(graph: Graph) -> None:
    """Those that outlive folding. A weight is checked when a run loads it."""
    for constant in graph.with_role(Role.CONSTANT):
        if constant.dtype.itemsize == 8 and constant.data and constant.consumers:
            constant.data = Data(partial(warn_if_too_wide, f"the constant {constant.name!r}"), constant.data)
            constant.known()

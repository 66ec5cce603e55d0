"""Arrays that come from the user."""

import numpy as np
from numpy.typing import ArrayLike

from ipusim.dtypes import Array, DType, is_float
from ipusim.errors import Error
from ipusim.kernels.program import DTYPES


def as_dtype(what: str, contents: ArrayLike, dtype: DType) -> Array:
    """Floats may round on the way; nothing else may change."""
    try:
        array = np.asarray(contents)
    except (ValueError, TypeError, RuntimeError) as error:  # the last is PyTorch's
        raise Error(f"{what} is not an array: {error}") from None
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biuf" or array.dtype in DTYPES:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
            kept = np.isfinite(converted) == np.isfinite(array) if is_float(dtype) else converted == array
        if kept.all():
            return converted
    raise Error(f"{what} is {dtype}, which cannot hold these values of {array.dtype}")

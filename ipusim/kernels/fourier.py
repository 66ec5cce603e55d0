"""The discrete Fourier transform, through NumPy's."""

import numpy as np

from ipusim.dtypes import Array


def transform(x: Array, inverse: bool) -> Array:
    """Of floats or doubles [..., n, 2], which are real and imaginary parts."""
    signal = np.ascontiguousarray(x).view(f"c{2 * x.itemsize}")
    return np.ascontiguousarray((np.fft.ifft if inverse else np.fft.fft)(signal, axis=-2)).view(x.dtype)

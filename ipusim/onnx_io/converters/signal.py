"""Fourier transforms and the mel filter bank."""

import numpy as np

from ipusim import ops
from ipusim.dtypes import DOUBLE, Array
from ipusim.errors import Error
from ipusim.ir import Type, Value
from ipusim.onnx_io.converters.indexing import take
from ipusim.onnx_io.converters.views import pad
from ipusim.onnx_io.limits import check_table
from ipusim.onnx_io.registry import OnnxBuilder, Operand, check_rank, converts
from ipusim.onnx_io.tensors import element_type


@converts("DFT")
def dft(
    b: OnnxBuilder,
    x: Value,
    dft_length: Value | None = None,
    axis: Operand | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    """The last axis holds the real part and perhaps the imaginary one."""
    along = b.axis((-2 if b.opset >= 20 else 1) if axis is None else b.integer(axis, -x.type.rank), x)
    if along == x.type.rank - 1 or x.shape[-1] not in (1, 2):
        raise Error(f"cannot transform axis {along} of {x.type}")
    to_real = bool(inverse and onesided)
    length = b.integer(dft_length or (2 * x.shape[along] - 2 if to_real else x.shape[along]), least=1)
    half = length // 2 + 1
    rows = b.move_axis(x, along, -2)
    last = rows.type.rank - 1
    rows = pad(
        b, rows, [0, 0, (half if to_real else length) - x.shape[along], 2 - x.shape[-1]], axes=[-2, -1]
    )
    if to_real:  # the other half of the spectrum is the conjugate of this one's mirror image
        mirror = b(
            ops.Mul(), b.slice(rows, last - 1, range(length - half, 0, -1)), b.constant([1, -1], x.dtype)
        )
        rows = b(ops.Concat(last - 1), rows, mirror)
    y = b(ops.Fft(bool(inverse)), rows)
    y = b.slice(y, last, range(1)) if to_real else b.slice(y, last - 1, range(half if onesided else length))
    return b.move_axis(y, -2, along)


@converts("STFT")
def stft(
    b: OnnxBuilder,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    check_rank(signal, 2, 3)
    signal = signal if signal.type.rank == 3 else b.reshape(signal, (*signal.shape, 1))
    length = b.integer(frame_length or (window.type.size if window else signal.shape[1]), least=1)
    starts = range(0, signal.shape[1] - length + 1, b.integer(frame_step, least=1))
    check_table(max(len(starts), 1) * length)
    frames = take(b, signal, 1, np.add.outer(starts, np.arange(length)))
    frames = b(ops.Mul(), frames, b.reshape(window, (length, 1))) if window else frames
    return dft(b, frames, axis=2, onesided=onesided)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    b: OnnxBuilder,
    bands: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_hertz: Value,
    upper_hertz: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """A triangle for each band, whose corners are rounded down to whole bins."""
    count, length, rate = (b.integer(each, least=1) for each in (bands, dft_length, sample_rate))
    hertz = np.array([b.number(lower_hertz), b.number(upper_hertz)], DOUBLE)

    def triangles() -> Array:
        low, high = np.log10(1 + hertz / 700)
        corners = (length + 1) * 700 * (10 ** np.linspace(low, high, count + 2, endpoint=False) - 1) // rate
        bins = np.arange(length // 2 + 1)[:, None]
        left, peak, right = corners[:-2], corners[1:-1], corners[2:]
        slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
        return np.where(bins == peak, 1, np.maximum(slopes, 0))

    return b.table("mel", Type(element_type(output_datatype), (length // 2 + 1, count)), triangles)

"""onnxruntime's operators on weights that are quantised in blocks."""

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT64, UINT8, is_float
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io import quantized_weights
from ipusim.onnx_io.converters.indexing import take
from ipusim.onnx_io.converters.microsoft_layers import microsoft
from ipusim.onnx_io.converters.quantization import dequantize
from ipusim.onnx_io.registry import OnnxBuilder, check_shape
from ipusim.onnx_io.tensors import bits as bits_of
from ipusim.ops.quantized import BITS, PRODUCT_DTYPES, packed, padded, unpacked


@microsoft("MatMulNBits")
def matmul_n_bits(
    b: OnnxBuilder,
    x: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least that will do; x is never narrowed here
    weight_prepacked: int = 0,
) -> Value:
    _check_blocks(bits, block_size)
    if weight_prepacked:
        raise Error("its weights are rearranged for one GPU; export the model without weight_prepacked")
    if x.shape[-1:] != (K,) or x.dtype not in PRODUCT_DTYPES or min(K, N) < 1:
        raise Error(f"cannot multiply {x.type} by a matrix of K={K} rows and N={N} columns")
    quantized_weights.freeze(scales, zeros)
    groups = -(-K // block_size)
    codes = _shaped(b, codes, N, groups, block_size * bits // 8)
    weights = [_shaped(b, scales, N, groups)]
    if zeros and is_float(zeros.dtype):
        weights.append(_shaped(b, zeros, N, groups))
    elif zeros:
        weights.append(unpacked(b, _shaped(b, zeros, N, -(-groups * bits // 8)), bits, groups))
    if g_idx:
        x, codes = _in_order_of_groups(b, x, codes, g_idx, bits)
    y = quantized_weights.product(b, x, bits, [codes, *weights])
    if bias:
        check_shape(bias, (N,))
    return b(ops.Add(), y, bias) if bias else y


def _in_order_of_groups(
    b: OnnxBuilder, x: Value, codes: Value, g_idx: Value, bits: int
) -> tuple[Value, Value]:
    """`g_idx` gives the group of each term. Sorting the terms by it changes no sum."""
    (rows, groups, size), depth = codes.shape, x.shape[-1]
    numbers, block_size = np.array(b.ints(g_idx)[:depth]), size * 8 // bits
    order = numbers.argsort(kind="stable")
    if not np.array_equal(numbers[order], np.arange(depth) // block_size):
        raise Error(f"g_idx must give each group in turn {block_size} of the {depth} rows")
    if np.array_equal(order, np.arange(depth)):
        return x, codes
    moved = take(b, unpacked(b, b.reshape(codes, (rows, groups * size)), bits, depth), 1, order)
    moved = b.reshape(padded(b, moved, groups * block_size), (rows, groups, block_size))
    return take(b, x, x.type.rank - 1, order), packed(b, moved, bits)


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    b: OnnxBuilder,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """The table stays packed, and only what is looked up is widened."""
    axis, blocked, last = b.axis(gather_axis, table), b.axis(quantize_axis, table), table.type.rank - 1
    if not last or is_float(table.dtype) or table.dtype.itemsize > 1 or scales.type.rank != table.type.rank:
        raise Error(f"{table.type} is not a table of codes with the scales {scales.type}")
    quantized_weights.freeze(scales)
    is_packed = table.dtype == UINT8
    _check_blocks(bits := bits if is_packed else bits_of(table.dtype), block_size)
    if is_packed and bits < 8 and (axis == last or blocked != last):
        raise Error(
            "codes that are packed in bytes must be quantised along the last axis, and gathered on another"
        )
    shape = [*table.shape[:-1], table.shape[-1] * (8 // bits if is_packed else 1)]
    check_shape(scales, tuple(-(-n // block_size) if i == blocked else n for i, n in enumerate(shape)))
    if zeros and zeros.dtype != table.dtype:
        raise Error(f"the zero points {zeros.type} must have the dtype of the codes {table.type}")
    flat = blocks = b.reshape(indices, (indices.type.size,))
    if blocked == axis:
        blocks = b.map(lambda i: np.where(i < 0, i + shape[axis], i) // block_size, b.cast(flat, INT64))

    def rows(x: Value, indices: Value, extent: int) -> Value:
        if is_packed:
            return unpacked(b, b(ops.Gather(axis), x, indices), bits, None if axis == last else extent)
        x = b.move_axis(x, axis, 0)  # so that no byte has codes of two rows
        stored = b.map(lambda x: (x.astype(INT64) & (2**bits - 1)).astype(UINT8), x)
        stored = packed(b, padded(b, stored, x.shape[-1] + -x.shape[-1] % (8 // bits)), bits)
        found = unpacked(b, b(ops.Gather(0), stored, indices), bits, x.shape[-1])
        return b.move_axis(b.cast(found, x.dtype), 0, axis)

    codes, scale = rows(table, flat, shape[-1]), b(ops.Gather(axis), scales, blocks)
    zero = zeros and rows(zeros, blocks, scales.shape[-1])
    if is_packed and not zero:
        zero = b.constant(2 ** (bits - 1), UINT8)
    y = dequantize(b, codes, scale, zero, axis=blocked, block_size=1 if blocked == axis else block_size)
    return b.reshape(y, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


def _check_blocks(bits: int, block_size: int) -> None:
    if bits not in BITS:
        raise Error(f"codes of {bits} bits are not supported; quantise to 2, 4 or 8")
    if block_size < 1 or block_size * bits % 8:
        raise Error(f"block_size must be a number of codes that fill whole bytes, not {block_size}")


def _shaped(b: OnnxBuilder, x: Value, *shape: int) -> Value:
    """Older files keep these flat."""
    if x.type.size != np.prod(shape):
        raise Error(f"{x.name!r} must have the shape {list(shape)}, but is {x.type}")
    return b.reshape(x, shape)

"""The norms, activations and products that onnxruntime's optimisers fuse. Our own fusion starts afresh."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT32
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.converters.activations import swish
from ipusim.onnx_io.converters.linear import matmul
from ipusim.onnx_io.registry import OnnxBuilder, check_choice, check_rank, check_shape, converts
from ipusim.onnx_io.tensors import element_type
from ipusim.ops import rules

microsoft = partial(converts, domain="com.microsoft")


@microsoft("Gelu")
def gelu(b: OnnxBuilder, x: Value) -> Value:
    return b(ops.Gelu(), x)


@microsoft("BiasGelu")
def bias_gelu(b: OnnxBuilder, x: Value, bias: Value) -> Value:
    return b(ops.Gelu(), _biased(b, x, bias))


@microsoft("FastGelu")
def fast_gelu(b: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return b(ops.GeluTanh(), _biased(b, x, bias))


@microsoft("QuickGelu")
def quick_gelu(b: OnnxBuilder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


@microsoft("FusedMatMul")
def fused_matmul(
    b: OnnxBuilder,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    if (transBatchA or transBatchB) and not 3 <= x.type.rank == y.type.rank:
        raise Error(f"transposing a batch takes operands of one rank, 3 or more, not {x.type} and {y.type}")

    if transA and x.type.rank > 1 and y.type.rank == 1:  # onnxruntime reads the matrix as if it were not
        raise Error("a transposed matrix times a vector has no agreed meaning; make the vector a column")

    def arranged(each: Value, transposed: int, rows_first: int) -> Value:
        each = b.move_axis(each, 0, -2) if rows_first else each
        return b.move_axis(each, -1, -2) if transposed and each.type.rank > 1 else each

    product = matmul(b, arranged(x, transA, transBatchA), arranged(y, transB, transBatchB))
    return product if alpha == 1 else b(ops.Mul(), product, alpha)


@converts("SimplifiedLayerNormalization")  # where onnxruntime has it, though ONNX does not define it
@microsoft("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    b: OnnxBuilder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Sequence[Value]:
    op = ops.RMSNormalization(tuple(range(b.axis(axis, x), x.type.rank)), epsilon)
    wide = np.promote_types(x.dtype, scale.dtype)
    y, _, inverse_std = b.node(op, b.cast(x, wide), b.cast(scale, wide), 0).outputs
    return b.cast(y, scale.dtype), b.cast(inverse_std, element_type(stash_type))


@microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    b: OnnxBuilder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    total = _with_skip(b, x, skip, bias)
    return *_normalized(b, ops.LayerNormalization, total, scale, shift, epsilon), total


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    b: OnnxBuilder, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> Sequence[Value]:
    total = _with_skip(b, x, skip, bias)
    return *_normalized(b, ops.RMSNormalization, total, scale, None, epsilon), total


@microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    b: OnnxBuilder,
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segments: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # it says whether the second output is wanted, as that output's name does
) -> Sequence[Value]:
    """The second output counts the tokens of each row that the mask keeps. It is zero without a mask."""
    if not (words and places and scale and shift):
        raise Error("it needs the tables of words and positions, and the norm's scale and shift")
    if bool(segment_ids) != bool(segments):
        raise Error("segment ids and their table come together, or not at all")
    check_choice("mask_index_type", str(mask_index_type), ("0", "1"))
    check_rank(ids, 2)
    for each in filter(None, (segment_ids, mask)):
        check_shape(each, ids.shape)
    for table in filter(None, (words, places, segments)):
        check_shape(table, (*table.shape[:1], scale.type.size))
    batch, sequence = ids.shape
    if position_ids:
        check_shape(position_ids, (1 if position_ids.shape[:1] == (1,) else batch, sequence))
    elif sequence > places.shape[0]:
        raise Error(f"the model has {places.shape[0]} positions, so a sequence cannot have {sequence}")
    placed = b(ops.Gather(0), places, position_ids) if position_ids else b.slice(places, 0, range(sequence))
    total = b(ops.Add(), b(ops.Gather(0), words, ids), placed)
    if segments and segment_ids:
        total = b(ops.Add(), total, b(ops.Gather(0), segments, segment_ids))
    kept = b.cast(b(ops.Equal(), mask, 1), INT32) if mask else b.full((batch, 1), 0, INT32)
    y = _normalized(b, ops.LayerNormalization, total, scale, shift, epsilon)[0]
    return y, b.reshape(b(ops.ReduceSum((1,)), kept), (batch,)), total


def _biased(b: OnnxBuilder, x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    check_shape(bias, x.shape[-1:])
    return b(ops.Add(), x, bias)


def _with_skip(b: OnnxBuilder, x: Value, skip: Value, bias: Value | None) -> Value:
    check_rank(x, 2, 3)
    if skip.shape[-2:] != x.shape[-2:] or rules.broadcast(skip.shape, x.shape) != x.shape:
        raise Error(f"the skip {skip.type} must have the shape of {x.type}, or of one sequence of it")
    return b(ops.Add(), _biased(b, x, bias), skip)


def _normalized(
    b: OnnxBuilder,
    kind: type[ops.LayerNormalization],
    x: Value,
    scale: Value,
    shift: Value | None,
    epsilon: float,
) -> Sequence[Value]:
    """Over the last axis, with the mean and the inverse of the deviation."""
    for each in filter(None, (scale, shift)):
        check_shape(each, x.shape[-1:])
    return b.node(kind((x.type.rank - 1,), epsilon), x, scale, shift or 0).outputs

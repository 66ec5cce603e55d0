"""onnxruntime's attention operators. Inside, a tensor of heads is [batch, heads, sequence, depth].

Each converter refuses, by name, the inputs and attributes that it does not implement.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT64, resized
from ipusim.errors import Error
from ipusim.ir import Value
from ipusim.onnx_io.converters.linear import matmul
from ipusim.onnx_io.converters.microsoft_layers import microsoft
from ipusim.onnx_io.converters.scatters import tensor_scatter
from ipusim.onnx_io.registry import OnnxBuilder, check_rank, check_shape
from ipusim.ops import rules
from ipusim.ops.attention import attention, attention_scores, grouped_matmul, hidden


@microsoft("RotaryEmbedding")
def rotary_embedding(
    b: OnnxBuilder,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    check_rank(x, 3, 4)
    check_rank(cos, 2)
    turned = 2 * cos.shape[1]
    heads = x if x.type.rank == 4 else _split(b, x, num_heads or x.shape[2] // (turned or 1))
    batch, _, sequence, depth = heads.shape
    if turned != (rotary_embedding_dim or depth):
        raise Error(f"tables of {cos.type} cannot turn {rotary_embedding_dim or depth} features of a head")
    if position_ids.type.size == 1:
        position_ids = _counting_from(b, position_ids, sequence)
    else:
        check_shape(position_ids, (batch, sequence))
    y = _rotated(b, heads, position_ids, cos, sin, interleaved)
    return y if x.type.rank == 4 else _merged(b, y)


@microsoft("GroupQueryAttention")
def group_query_attention(
    b: OnnxBuilder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,  # of the norms that are refused
) -> Sequence[Value]:
    """Each row has its own length, `seqlens_k + 1`, and its new keys end there."""
    _refuse(k_scale=k_scale, v_scale=v_scale, q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    _refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    _refuse(kv_cache_bit_width=kv_cache_bit_width, sliding_window_cache=sliding_window_cache)
    _refuse(qk_output=qk_output)
    if not (seqlens_k and total_sequence_length):
        raise Error("it needs seqlens_k and total_sequence_length")
    if local_window_size != -1 and not (causal and local_window_size > 0):
        raise Error(f"a window is causal and holds at least one key; it cannot be {local_window_size} here")
    _check_paired(past_key, past_value)
    q, k, v = _grouped_heads(b, query, key, value, num_heads, kv_num_heads)
    batch, _, sequence, _ = q.shape

    length = _present_length(b, total_sequence_length, past_key, sequence)
    total = b.named(f"{b.name}/total_sequence_length")(
        ops.CheckIndices(length + 1), b.reshape(total_sequence_length, ())
    )
    ends = b(ops.Add(), b(ops.CheckIndices(length), b.reshape(seqlens_k, (batch, 1))), 1)
    new = b.cast(b.reshape(query_seqlens, (batch, 1)), INT64) if query_seqlens else b.constant(sequence)
    starts = b.map(lambda end, new, total: np.maximum(np.minimum(end, total) - new, 0), ends, new, total)
    places = b(ops.Add(), starts, b.positions((1, sequence), 1))

    if do_rotary:
        if not (cos and sin):
            raise Error("do_rotary needs the tables of cosines and sines")
        angles = places
        if position_ids:  # of a first prompt's, onnxruntime reads only the first
            check_shape(position_ids, (batch, sequence))
            first = _counting_from(b, b.pick(b.pick(position_ids, 0, 0), 0, 0), sequence)
            is_first = b.constant(False) if query_seqlens else b(ops.Equal(), total, sequence)
            angles = b(ops.Where(), is_first, first, b.cast(position_ids, INT64))
        q, k = (_rotated(b, x, angles, cos, sin, rotary_interleaved) for x in (q, k))
    k, v = _written(b, past_key, k, starts, length), _written(b, past_value, v, starts, length)

    keys, places = b.positions((length,), 0), b.reshape(places, (batch, 1, sequence, 1))
    seen = b(ops.Less(), keys, b.reshape(ends, (batch, 1, 1, 1)))
    if causal:
        reach = local_window_size if local_window_size > 0 else length
        seen = b.map(lambda seen, key, own: seen & (key <= own) & (key > own - reach), seen, keys, places)
    scores = hidden(b, attention_scores(b, q, k, scale or None, softcap), seen)
    if attention_bias:
        scores = b(ops.Add(), scores, _checked_bias(_lengthened(b, attention_bias, 3, length), scores.shape))
    if head_sink or smooth_softmax:  # one more key, which has no value
        sink = b.reshape(head_sink, (num_heads, 1, 1)) if head_sink else b.constant(0, scores.dtype)
        scores = b(ops.Concat(3), scores, b.broadcast(sink, (*scores.shape[:3], 1)))
    weights = b.slice(b(ops.Softmax(3), scores), 3, range(length))
    return _merged(b, grouped_matmul(b, weights, v)), k, v


def _grouped_heads(
    b: OnnxBuilder, query: Value, key: Value | None, value: Value | None, heads: int, groups: int
) -> Sequence[Value]:
    _check_paired(key, value)
    if min(heads, groups) < 1 or heads % groups:
        raise Error(f"{heads} heads cannot share {groups} key-value heads equally")
    if not (key and value):
        packed = _split(b, query, heads + 2 * groups)
        parts = range(heads), range(heads, heads + groups), range(heads + groups, heads + 2 * groups)
        return [b.slice(packed, 1, part) for part in parts]
    q = _split(b, query, heads)
    for x in (key, value):
        check_shape(x, (*query.shape[:2], groups * q.shape[3]))
    return q, _split(b, key, groups), _split(b, value, groups)


def _present_length(b: OnnxBuilder, total: Value, past: Value | None, sequence: int) -> int:
    """The length of the cache that comes out: the longer of the past and the total.

    If the total is fed, it is the length that the file declares, or else the past plus the new tokens.
    """
    if past:
        check_rank(past, 4)
    held = past.shape[2] if past else 0
    if b.known(total) is not None:
        return max(held, b.integer(total, least=sequence))
    return b.declared_extent(output=1, axis=2) or held + sequence


def _written(b: OnnxBuilder, past: Value | None, new: Value, starts: Value, length: int) -> Value:
    if not past or not past.shape[2]:
        return _lengthened(b, new, 2, length)
    check_shape(past, (*new.shape[:2], past.shape[2], new.shape[3]))
    if past.shape[2] < length:  # a copy, which takes nothing from beyond a row's own past
        is_kept = b(ops.Less(), b.positions(past.shape, 2), b.reshape(starts, (new.shape[0], 1, 1, 1)))
        past = _lengthened(b, b(ops.Where(), is_kept, past, 0), 2, length)
    return tensor_scatter(b, past, new, starts, axis=2)


def _lengthened(b: OnnxBuilder, x: Value, axis: int, length: int) -> Value:
    check_rank(x, 4)
    if x.shape[axis] >= length:
        return x
    zeros = b.full(resized(x.shape, axis, length - x.shape[axis]), 0, x.dtype)
    return b(ops.Concat(axis), x, zeros)


@microsoft("MultiHeadAttention")
def multi_head_attention(
    b: OnnxBuilder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Sequence[Value]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    _check_paired(past_key, past_value)
    heads = _projected_heads(b, query, key, value, num_heads)
    if bias:
        widths = [num_heads * x.shape[3] for x in heads]
        check_shape(bias, (sum(widths),))
        biased = 1 if key and key.type.rank == 4 else 3  # keys that come as heads have had their bias
        for index, part in enumerate(_cut(b, bias, widths)[:biased]):
            heads[index] = b(ops.Add(), heads[index], b.reshape(part, (num_heads, 1, heads[index].shape[3])))
    q, k, v = heads
    if unidirectional and q.shape[2] != k.shape[2]:  # onnxruntime would show the last query every key
        raise Error("unidirectional attention needs as many new keys as queries")
    if past_key and past_value:
        k, v = b(ops.Concat(2), past_key, k), b(ops.Concat(2), past_value, v)
    masks = _masks(b, q, k, key_padding_mask, mask_filter_value, attention_bias)
    masks += [_causal(b, q, k, past_key)] if unidirectional else []
    return _merged(b, attention(b, q, k, v, masks, scale=scale or None)), k, v


def _projected_heads(
    b: OnnxBuilder, query: Value, key: Value | None, value: Value | None, heads: int
) -> list[Value]:
    def unpacked(x: Value, parts: int) -> list[Value]:
        check_rank(x, 5)
        check_shape(x, (*x.shape[:2], heads, parts, x.shape[4]))
        return [b.move_axis(b.pick(x, 3, part), 2, 1) for part in range(parts)]

    if key and value:
        return [
            _split(b, query, heads),
            *(x if x.type.rank == 4 else _split(b, x, heads) for x in (key, value)),
        ]
    if value:
        raise Error("it has values, but no keys")
    return [_split(b, query, heads), *unpacked(key, 2)] if key else unpacked(query, 3)


@microsoft("Attention")
def projecting_attention(
    b: OnnxBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> Sequence[Value]:
    _refuse(do_rotary=do_rotary, rotary_embedding_dim=rotary_embedding_dim)
    _refuse(past_present_share_buffer=past_present_share_buffer, past_sequence_length=past_sequence_length)
    check_rank(weights, 2)
    widths = list(qkv_hidden_sizes) or [weights.shape[1] // 3] * 3
    if len(widths) != 3 or min(widths) < 1 or sum(widths) != weights.shape[1]:
        raise Error(f"the weights {weights.type} do not make queries, keys and values of {widths} features")
    projected = matmul(b, x, weights)
    if bias:
        check_shape(bias, weights.shape[1:])
        projected = b(ops.Add(), projected, bias)
    q, k, v = (_split(b, part, num_heads) for part in _cut(b, projected, widths))
    present = []
    if past or b.wants(1):
        present = [b(ops.Concat(3), past, b.stack([k, v])) if past else b.stack([k, v])]
        k, v = (b.pick(present[0], 0, index) for index in (0, 1))
    masks = _masks(b, q, k, mask_index, mask_filter_value, attention_bias)
    masks += [_causal(b, q, k, past)] if unidirectional else []
    return _merged(b, attention(b, q, k, v, masks, scale=scale or None)), *present


def _masks(
    b: OnnxBuilder, q: Value, k: Value, padding: Value | None, penalty: float, bias: Value | None
) -> list[Value]:
    masks = [_checked_bias(bias, (*q.shape[:3], k.shape[2]))] if bias else []
    if padding:
        penalty = max(penalty, -rules.normal_range(q.dtype)[1])
        masks.append(b(ops.Where(), _unpadded(b, padding, q, k), 0, b.constant(penalty, q.dtype)))
    return masks


def _unpadded(b: OnnxBuilder, mask: Value, q: Value, k: Value) -> Value:
    """From a flag for each key or score; or from where each row's keys end, and then where they start."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    if mask.shape in ((batch,), (2 * batch,)):
        bounds = b.reshape(b.cast(mask, INT64), (mask.type.size // batch, batch, 1, 1, 1))
        start = b.pick(bounds, 0, 1) if mask.type.size > batch else b.constant(0)
        columns, end = b.positions((keys,), 0), b.pick(bounds, 0, 0)
        return b.map(lambda key, start, end: (key >= start) & (key < end), columns, start, end)
    if mask.shape not in ((batch, keys), (batch, 1), (1, 1), (batch, queries, keys)):
        raise Error(
            f"a mask of {mask.type} is not supported; give it the shape [{batch}], [{2 * batch}], "
            f"[{batch}, {keys}] or [{batch}, {queries}, {keys}]"
        )
    rows = queries if mask.type.rank == 3 else 1
    return b(ops.Greater(), b.reshape(mask, (mask.shape[0], 1, rows, mask.shape[-1])), 0)


def _causal(b: OnnxBuilder, q: Value, k: Value, past: Value | None) -> Value:
    own = _counting_from(b, b.extent(past, past.type.rank - 2) if past else b.constant(0), q.shape[2])
    return b.map(np.less_equal, b.positions(k.shape[2:3], 0), b.reshape(own, (q.shape[2], 1)))


def _checked_bias(bias: Value, scores: tuple[int, ...]) -> Value:
    if bias.type.rank != 4 or rules.broadcast(bias.shape, scores) != scores:
        raise Error(f"the bias {bias.type} does not suit scores of {list(scores)}")
    return bias


def _rotated(b: OnnxBuilder, x: Value, places: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """The leading features of each head turn in pairs: with a neighbour, or with one in the other half."""
    check_rank(cos, 2)
    check_shape(sin, cos.shape)
    pairs, depth = cos.shape[1], x.shape[3]
    if 2 * pairs > depth:
        raise Error(f"tables of {cos.type} cannot turn heads of {depth} features")

    def paired(count: int) -> tuple[int, int]:
        return (pairs, count) if interleaved else (count, pairs)

    rows, sequence = places.shape
    cos, sin = (
        b.reshape(b(ops.Gather(0), each, places), (rows, 1, sequence, *paired(1))) for each in (cos, sin)
    )
    own = b.reshape(b.slice(x, 3, range(2 * pairs)), (*x.shape[:3], *paired(2)))
    partner = b.slice(own, 4 if interleaved else 3, range(1, -1, -1))
    sign = b.constant([-1, 1] if interleaved else [[-1], [1]], x.dtype)
    turned = b.map(lambda x, y, c, s, sign: x * c + y * s * sign, own, partner, cos, sin, sign)
    turned = b.reshape(turned, (*x.shape[:3], 2 * pairs))
    return turned if 2 * pairs == depth else b(ops.Concat(3), turned, b.slice(x, 3, range(2 * pairs, depth)))


def _counting_from(b: OnnxBuilder, first: Value, count: int) -> Value:
    """The row first, first + 1, ..., of shape [1, count]."""
    return b(ops.Add(), b.cast(b.reshape(first, ()), INT64), b.positions((1, count), 1))


def _cut(b: OnnxBuilder, x: Value, widths: Sequence[int]) -> list[Value]:
    """Along the last axis."""
    return [b.slice(x, x.type.rank - 1, range(*ends)) for ends in pairwise(accumulate(widths, initial=0))]


def _split(b: OnnxBuilder, x: Value, heads: int) -> Value:
    check_rank(x, 3)
    if heads < 1 or x.shape[2] % heads:
        raise Error(f"the features of {x.type} do not make {heads} heads")
    return b.move_axis(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _merged(b: OnnxBuilder, x: Value) -> Value:
    batch, heads, sequence, depth = x.shape
    return b.reshape(b.move_axis(x, 1, 2), (batch, sequence, heads * depth))


def _check_paired(keys: Value | None, values: Value | None) -> None:
    if bool(keys) != bool(values):
        raise Error("keys and values come together, or not at all")


def _refuse(**settings: object) -> None:
    if given := [name for name, is_set in settings.items() if is_set]:
        raise Error(f"{given[0]} is not supported; export the model without it")

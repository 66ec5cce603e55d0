"""Attention.

The translation never drops out, takes only four axes, and averages the values for a query that may attend to
nothing, where PyTorch gives zeros. The decomposition computes halves in float.
"""

from ipusim.ir import Value
from ipusim.ops.attention import attention_scores, attention_weights, causal_mask, grouped_matmul, hidden
from ipusim.torch_io.registry import TorchBuilder, aten, translates
from ipusim.torch_io.rules.layers import dropout


@translates(aten.scaled_dot_product_attention)
def attention(
    b: TorchBuilder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    ratio: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,  # PyTorch has checked that the heads differ only if this is set
) -> Value:
    scores = attention_scores(b, query, key, scale)
    if is_causal:  # which leaves no row empty
        scores = hidden(b, scores, causal_mask(b, scores.shape[-2], scores.shape[-1]))
    weights = attention_weights(b, scores, [mask] if mask else [], zero_empty_rows=True)
    return grouped_matmul(b, dropout(b, weights, ratio, True)[0], value)

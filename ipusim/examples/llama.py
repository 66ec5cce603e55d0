"""Llama: RMS norms, rotary positions, grouped heads and a gated feed-forward block, without biases."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ipusim import ops
from ipusim.dtypes import FLOAT, Array
from ipusim.errors import Error
from ipusim.examples.layers import Example, Layers
from ipusim.examples.text import Text, next_tokens
from ipusim.ir import Value
from ipusim.ops.attention import attention_scores, attention_weights, grouped_matmul

_EPSILON = 1e-5
_ROTARY_BASE = 10000.0


@dataclass(frozen=True)
class LlamaSizes:
    """Each is a dim of the example. The defaults are Llama 2 7B's."""

    layers: int = 32
    hidden: int = 4096
    heads: int = 32
    kv_heads: int = 32
    intermediate: int = 11008
    vocabulary: int = 32000

    def __post_init__(self) -> None:
        if self.hidden % (2 * self.heads):
            raise Error(
                f"hidden must give each of the {self.heads} heads an even width, which {self.hidden} does not"
            )
        if self.heads % self.kv_heads:
            raise Error(
                f"heads must be a multiple of kv_heads, but they are {self.heads} and {self.kv_heads}"
            )

    @property
    def depth(self) -> int:
        return self.hidden // self.heads


def llama(net: Layers, batch: int, sequence: int, **dims: int) -> Example:
    sizes = LlamaSizes(**dims)
    return next_tokens(net, batch, sequence, sizes.vocabulary, partial(llama_logits, sizes=sizes))


def llama_logits(net: Layers, text: Text, sizes: LlamaSizes) -> Value:
    embedding = net / "embedding"
    x = embedding(ops.Gather(0), embedding.weight("weight", (sizes.vocabulary, sizes.hidden), 1), text.ids)
    turns, bias = _turns(net / "rotary", text, sizes.depth), text.bias(net / "mask")
    for index in range(sizes.layers):
        layer = net / f"decoder/layer{index}"
        mixing, mlp = layer / "attention", layer / "feed_forward"
        mixed = _attention(mixing, _norm(mixing / "norm", x), text, turns, bias, sizes)
        x = (mixing / "residual")(ops.Add(), mixed, x)
        x = (mlp / "residual")(ops.Add(), _feed_forward(mlp, _norm(mlp / "norm", x), sizes.intermediate), x)
    head = net / "prediction"
    return _project(head / "logits", _norm(head / "norm", text.predicting(head, x)), sizes.vocabulary)


def _attention(
    net: Layers, x: Value, text: Text, turns: tuple[Value, Value], bias: Value, sizes: LlamaSizes
) -> Value:
    (batch, tokens, _), depth = x.shape, sizes.depth

    def heads(part: Layers, count: int) -> Value:
        split = part(ops.Reshape((batch, tokens, count, depth)), _project(part, x, count * depth))
        return part(ops.Transpose((0, 2, 1, 3)), split)

    query = _rotated(net / "query/rotary", heads(net / "query", sizes.heads), *turns)
    key = _rotated(net / "key/rotary", heads(net / "key", sizes.kv_heads), *turns)
    key = text.with_earlier(net / "key", key, 2)
    value = text.with_earlier(net / "value", heads(net / "value", sizes.kv_heads), 2)

    context = net / "context"
    scores = attention_scores((net / "scores").builder, query, key)
    mixed = grouped_matmul(
        context.builder, attention_weights((net / "softmax").builder, scores, [bias]), value
    )
    joined = context(ops.Reshape(x.shape), context(ops.Transpose((0, 2, 1, 3)), mixed))
    return _project(net / "output", joined, sizes.hidden)


def _feed_forward(net: Layers, x: Value, width: int) -> Value:
    gate, up = _project(net / "gate", x, width), _project(net / "expand", x, width)
    gating = net / "activation"
    wide = gating(ops.Mul(), gating(ops.Mul(), gate, gating(ops.Sigmoid(), gate)), up)
    return _project(net / "output", wide, x.shape[-1])


def _turns(net: Layers, text: Text, depth: int) -> tuple[Value, Value]:
    """The cosine and signed sine of each token's angles. They are tables, since half cannot hold an angle."""
    angles = np.arange(text.length)[:, None] * _ROTARY_BASE ** -(np.arange(0, depth, 2) / depth)
    cos, sin = np.cos(angles), np.sin(angles)

    def rows(part: Layers, *halves: Array) -> Value:
        table = np.concatenate(halves, -1)
        if text.positions is None:
            return part.builder.constant(table[: text.ids.shape[1]], FLOAT)
        found = part(ops.Gather(0), part.builder.constant(table, FLOAT), text.positions)
        return part(ops.Reshape((found.shape[0], 1, *found.shape[1:])), found)

    return rows(net / "cos", cos, cos), rows(net / "sin", -sin, sin)


def _rotated(net: Layers, x: Value, cos: Value, sin: Value) -> Value:
    """Each element of a head's first half is turned with its counterpart in the second."""
    depth = x.shape[3]
    halves = range(depth // 2, depth), range(depth // 2)
    swapped = net(ops.Concat(3), *(net(ops.Slice.along(x.shape, 3, half), x) for half in halves))
    return net(ops.Add(), net(ops.Mul(), x, cos), net(ops.Mul(), swapped, sin))


def _norm(net: Layers, x: Value) -> Value:
    scale = net.weight("scale", x.shape[-1:], 0.02, mean=1)
    return net(ops.RMSNormalization((x.type.rank - 1,), _EPSILON), x, scale, 0)


def _project(net: Layers, x: Value, features: int) -> Value:
    """Its weights keep the variance at any width, so that a small model's tokens depend on its prompt too."""
    return net(ops.MatMul(), x, net.weight("weight", (x.shape[-1], features), x.shape[-1] ** -0.5))

"""BERT and GPT-2."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ipusim import ops
from ipusim.dtypes import INT32, Array
from ipusim.errors import Error
from ipusim.examples.layers import Example, Layers
from ipusim.examples.text import HIDDEN, Text, next_tokens
from ipusim.ir import Value


class Config(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int
    positions: int
    epsilon: float
    dropout: float = 0.1
    attention_dropout: float = 0.1
    joins_projections: bool = False  # queries, keys and values come from one matmul


BERT_BASE = Config(layers=12, width=768, heads=12, vocabulary=30522, positions=512, epsilon=1e-12)
BERT_LARGE = BERT_BASE._replace(layers=24, width=1024, heads=16)
GPT2 = Config(layers=12, width=768, heads=12, vocabulary=50257, positions=1024, epsilon=1e-5)

_MASKED_SHARE = 0.15  # of the positions, in BERT's training


def bert(net: Layers, batch: int, sequence: int, config: Config) -> Example:
    shape = (batch, sequence)
    ids = net.indices("input_ids", shape, config.vocabulary)
    mask = net.input("attention_mask", INT32, shape, lambda _: np.ones(shape))
    x, table = bert_embedding(net / "embedding", ids, net.indices("token_type_ids", shape, 2), config)

    masking = net / "mask"
    padding = masking(ops.Equal(), masking(ops.Reshape((batch, 1, 1, sequence)), mask), 0)
    bias = masking(ops.Where(), padding, HIDDEN, 0.0)
    for index in range(config.layers):
        layer = net / f"encoder/layer{index}"
        x = bert_attention(layer / "attention", x, bias, config)
        x = bert_feed_forward(layer / "feed_forward", x, config)
    if not net.training:
        return _answer_span(net, x)
    masked = max(1, round(_MASKED_SHARE * sequence))
    return net.returning(loss=masked_token_loss(net, x, table, masked, config))


def bert_embedding(
    net: Layers, ids: Value, types: Value, config: Config, positions: Value | None = None
) -> tuple[Value, Value]:
    """The first activations, and the table of tokens."""
    x, table = _embed(net, ids, config, positions)
    kinds = (net / "type")(ops.Gather(0), net.weight("type/weight", (2, config.width), 0.02), types)
    x = (net / "norm").layer_norm((net / "type")(ops.Add(), x, kinds), config.epsilon)
    return net.dropout(x, config.dropout), table


def bert_attention(net: Layers, x: Value, bias: Value, config: Config) -> Value:
    x = _residual(net, x, attention(net, x, x, bias, config), config)
    return (net / "norm").layer_norm(x, config.epsilon)


def bert_feed_forward(net: Layers, x: Value, config: Config) -> Value:
    x = _residual(net, x, feed_forward(net, x, 4 * config.width), config)
    return (net / "norm").layer_norm(x, config.epsilon)


def _answer_span(net: Layers, x: Value) -> Example:
    head = net / "answer"
    logits = head.linear(x, 2)
    start, end = (
        head(ops.Reshape(x.shape[:2]), head(ops.Slice.along(logits.shape, 2, range(i, i + 1)), logits))
        for i in range(2)
    )
    return net.returning(start_logits=start, end_logits=end)


def masked_token_loss(net: Layers, x: Value, table: Value, masked: int, config: Config) -> Value:
    head = net / "prediction"
    x = rows_at(head / "select", x, "masked_positions", masked)
    labels = net.indices("labels", x.shape[:2], config.vocabulary)
    x = (head / "activation")(ops.GeluTanh(), (head / "transform").linear(x, config.width))
    logits = _project(head / "logits", (head / "norm").layer_norm(x, config.epsilon), table)
    logits = (head / "logits")(ops.Add(), logits, head.weight("logits/bias", (config.vocabulary,), 0.02))
    return net.cross_entropy(logits, labels)


def rows_at(net: Layers, x: Value, name: str, count: int) -> Value:
    """From each sequence, `count` positions, which a new input of this name chooses."""
    batch, sequence, _ = x.shape

    def sample_positions(random: np.random.Generator) -> Array:
        return np.sort(random.random((batch, sequence)).argsort()[:, :count])

    return net.rows(x, net.input(name, INT32, (batch, count), sample_positions))


def gpt2(net: Layers, batch: int, sequence: int, config: Config) -> Example:
    return next_tokens(net, batch, sequence, config.vocabulary, partial(gpt2_logits, config=config))


def gpt2_logits(net: Layers, text: Text, config: Config) -> Value:
    x, table = _embed(net / "embedding", text.ids, config, text.positions)
    x = (net / "embedding").dropout(x, config.dropout)
    bias = text.bias(net / "mask")
    for index in range(config.layers):
        layer = net / f"decoder/layer{index}"
        mixing, mlp = layer / "attention", layer / "feed_forward"
        normal = (mixing / "norm").layer_norm(x, config.epsilon)
        x = _residual(mixing, x, attention(mixing, normal, normal, bias, config, text), config)
        normal = (mlp / "norm").layer_norm(x, config.epsilon)
        x = _residual(mlp, x, feed_forward(mlp, normal, 4 * config.width), config)

    head = net / "prediction"
    x = (head / "norm").layer_norm(text.predicting(head, x), config.epsilon)
    return _project(head / "logits", x, table)


def _embed(net: Layers, ids: Value, config: Config, positions: Value | None = None) -> tuple[Value, Value]:
    """Tokens plus positions, which by default count from 0, and the table of tokens."""
    if (sequence := ids.shape[1]) > config.positions:
        raise Error(f"the model has {config.positions} positions, so sequence cannot be {sequence}")
    token, position = net / "token", net / "position"
    table = token.weight("weight", (config.vocabulary, config.width), 0.02)
    places = position.weight("weight", (config.positions, config.width), 0.02)
    if positions is None:
        places = position(ops.Slice.along(places.shape, 0, range(sequence)), places)
    else:
        places = position(ops.Gather(0), places, positions)
    return position(ops.Add(), token(ops.Gather(0), table, ids), places), table


def _project(net: Layers, x: Value, table: Value) -> Value:
    return net(ops.MatMul(), x, net(ops.Transpose((1, 0)), table))


def attention(
    net: Layers, x: Value, seen: Value, bias: Value | None, config: Config, text: Text | None = None
) -> Value:
    """The queries come from x, and the keys and values from `seen`."""
    width, depth = config.width, config.width // config.heads
    joined = (net / "projection").linear(x, 3 * width) if config.joins_projections and x is seen else None

    def heads(name: str, third: int, x: Value, perm: tuple[int, ...]) -> Value:
        part, columns = net / name, range(third * width, (third + 1) * width)
        x = part(ops.Slice.along(joined.shape, 2, columns), joined) if joined else part.linear(x, width)
        return part(ops.Transpose(perm), part(ops.Reshape((*x.shape[:2], config.heads, depth)), x))

    query, key = heads("query", 0, x, (0, 2, 1, 3)), heads("key", 1, seen, (0, 2, 3, 1))
    value = heads("value", 2, seen, (0, 2, 1, 3))
    if text:
        key, value = text.with_earlier(net / "key", key, 3), text.with_earlier(net / "value", value, 2)
    scoring, context = net / "scores", net / "context"
    scores = scoring(ops.Mul(), scoring(ops.MatMul(), query, key), depth**-0.5)
    scores = scores if bias is None else scoring(ops.Add(), scores, bias)
    weights = (net / "softmax").dropout((net / "softmax")(ops.Softmax(3), scores), config.attention_dropout)
    mixed = context(ops.Transpose((0, 2, 1, 3)), context(ops.MatMul(), weights, value))
    return (net / "output").linear(context(ops.Reshape(x.shape), mixed), config.width)


def feed_forward(net: Layers, x: Value, width: int) -> Value:
    """With GELU in its tanh form, as in the original BERT and GPT-2."""
    wide = (net / "activation")(ops.GeluTanh(), (net / "expand").linear(x, width))
    return (net / "output").linear(wide, x.shape[-1])


def _residual(net: Layers, x: Value, branch: Value, config: Config) -> Value:
    return (net / "residual")(ops.Add(), net.dropout(branch, config.dropout), x)

"""BERT's pre-training on rows that each hold several sequences, with its layers placed by hand."""

from collections.abc import Sequence
from typing import NamedTuple

from ipusim import ops
from ipusim.errors import Error
from ipusim.examples.layers import Example, Layers
from ipusim.examples.text import HIDDEN
from ipusim.examples.transformers import (
    Config,
    bert_attention,
    bert_embedding,
    bert_feed_forward,
    masked_token_loss,
    rows_at,
)
from ipusim.ir import Value


class Packing(NamedTuple):
    rows: int
    length: int
    sequences: int  # in a row, at most
    masked: int  # positions in a row


class Stage(NamedTuple):
    ipu: int
    halves: int  # of layers: an attention, or a feed-forward network


def packed_bert(config: Config, packing: Packing, stages: Sequence[Stage]) -> Example:
    """The first stage also has the embeddings, and the last the losses. Without stages, nothing is placed."""
    net, shape = Layers(training=True), (packing.rows, packing.length)
    if not stages:
        parts = [net] * (2 * config.layers + 2)
    elif (halves := sum(stage.halves for stage in stages)) != 2 * config.layers:
        raise Error(f"the placement has {halves / 2:g} layers, and the model {config.layers}")
    else:
        placed = [(net.in_stage(number, ipu), halves) for number, (ipu, halves) in enumerate(stages)]
        parts = [placed[0][0], *(part for part, halves in placed for _ in range(halves)), placed[-1][0]]
    first, *middle, last = parts

    ids, types = net.indices("input_ids", shape, config.vocabulary), net.indices("token_type_ids", shape, 2)
    positions = net.indices("position_ids", shape, packing.length)
    owners = net.indices("sequence_ids", shape, packing.sequences)
    x, table = bert_embedding(first / "embedding", ids, types, config, positions)
    for index, (mixing, mlp) in enumerate(zip(middle[::2], middle[1::2], strict=True)):
        name = f"encoder/layer{index}"
        x = bert_attention(mixing / name / "attention", x, _apart(mixing / name / "mask", owners), config)
        x = bert_feed_forward(mlp / name / "feed_forward", x, config)
    tokens = masked_token_loss(last, x, table, packing.masked, config)
    order = _next_sentence_loss(last / "order", x, packing.sequences)
    return last.returning(loss=(last / "total")(ops.Add(), tokens, order))


def _apart(net: Layers, owners: Value) -> Value:
    """The bias that hides a row's sequences from each other. The layers of a stage come to share one."""
    rows, length = owners.shape
    queries, keys = (
        net(ops.Reshape(shape), owners) for shape in ((rows, 1, length, 1), (rows, 1, 1, length))
    )
    return net(ops.Where(), net(ops.Equal(), queries, keys), 0.0, HIDDEN)


def _next_sentence_loss(net: Layers, x: Value, sequences: int) -> Value:
    starts = rows_at(net / "select", x, "sequence_starts", sequences)
    pooled = (net / "pool")(ops.Tanh(), (net / "pool").linear(starts, x.shape[-1]))
    labels = net.indices("order_labels", starts.shape[:2], 2)
    return net.cross_entropy((net / "logits").linear(pooled, 2), labels)

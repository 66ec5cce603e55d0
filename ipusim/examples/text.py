"""What a causal language model reads. One description of the model serves training, prefill and decoding."""

from collections.abc import Callable
from typing import TypeAlias

from ipusim import ops
from ipusim.dtypes import FLOAT, INT32
from ipusim.errors import Error
from ipusim.examples.layers import Example, Layers
from ipusim.ir import Type, Value

HIDDEN = -10000.0  # added to a score; it leaves a weight of exactly 0, and fits half


class Text:
    """Whole sequences, of which nothing is kept. A decoder's programs override what a cache changes."""

    positions: Value | None = None
    """The position of each token in its text. None means that they count from 0."""

    def __init__(self, ids: Value, length: int) -> None:
        self.ids = ids
        self.length = length
        """The most tokens that a text may have."""

    def hidden(self, net: Layers) -> Value:
        """Whether a query may not see a key. It broadcasts to [batch, heads, queries, keys]."""
        sequence = self.ids.shape[1]
        queries = (net / "queries").steps(Type(INT32, (sequence, 1)))
        return net(ops.Less(), queries, (net / "keys").steps(Type(INT32, (sequence,))))

    def bias(self, net: Layers) -> Value:
        return net(ops.Where(), self.hidden(net), net.builder.constant(HIDDEN, FLOAT), 0.0)

    def with_earlier(self, net: Layers, x: Value, axis: int) -> Value:
        """All the keys or values that attention reads, given these tokens' own, which lie along `axis`."""
        return x

    def predicting(self, net: Layers, x: Value) -> Value:
        """Of [batch, tokens, width], the rows whose next token is wanted."""
        last = x.shape[1] - 1
        return net(ops.Slice.along(x.shape, 1, range(last) if net.training else range(last, last + 1)), x)


LanguageModel: TypeAlias = Callable[[Layers, Text], Value]
"""It gives the logits of the rows that the text calls `predicting`."""


def next_tokens(net: Layers, batch: int, sequence: int, vocabulary: int, model: LanguageModel) -> Example:
    """The logits after each sequence or, in training, the loss of every token but the first."""
    if net.training and sequence < 2:
        raise Error("predicting the next token takes a sequence of at least 2")
    ids = net.indices("input_ids", (batch, sequence), vocabulary)
    logits, head = model(net, Text(ids, sequence)), net / "prediction"
    if net.training:
        following = head(ops.Slice.along(ids.shape, 1, range(1, sequence)), ids)
        return net.returning(loss=net.cross_entropy(logits, following))
    return net.returning(logits=head(ops.Reshape((batch, vocabulary)), logits))

"""The built-in language models as decoders.

Every row writes a new token's keys to the same column of the cache, the first after the longest prompt, so
one index serves the batch. The mask hides the columns between a shorter prompt and that one.
"""

import numpy as np

from ipusim import ops
from ipusim.compiler.families import EXAMPLE
from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.decoder.source import GENERATED, LOGITS, PROMPT_LENGTHS, TOKENS, DecoderSource, Sizes
from ipusim.dtypes import INT32, resized
from ipusim.errors import Error
from ipusim.examples import language_model
from ipusim.examples.layers import Layers
from ipusim.examples.text import Text
from ipusim.ir import Data, Role, Type, Value
from ipusim.ops.elementwise import mapped
from ipusim.passes.fixed_inputs import fix_inputs


class ExampleDecoder(DecoderSource):
    def __init__(self, name: str) -> None:
        self._example = language_model(short := name.removeprefix(EXAMPLE))
        self.name = self.definition = EXAMPLE + short
        self.dims, self.most_positions = self._example.dims, self._example.positions

    def __reduce__(self) -> tuple[object, ...]:
        return ExampleDecoder, (self.name,)

    def prefill(self, sizes: Sizes, options: Options) -> Model:
        return self._model(_Prompt(Layers(training=False), sizes, sizes.prompt_length), options)

    def decode(self, sizes: Sizes, options: Options) -> Model:
        return self._model(_NextToken(Layers(training=False), sizes), options)

    def _model(self, text: "_CachedText", options: Options) -> Model:
        if options.shapes:
            raise Error(f"{self.name} takes dims, and no shapes")
        for dim, instead in (("batch", "batch"), ("sequence", "prompt_length and max_length")):
            if dim in options.dims:
                raise Error(f"a decoder has no dimension {dim!r}; give {instead} beside the dims")
        net = text.net
        logits = self._example.sized(options.dims)(net, text)
        logits = (net / "prediction")(ops.Reshape((logits.shape[0], logits.shape[-1])), logits)
        state = {cache: f"{cache}/new" for cache in text.caches}
        graph = net.returning(
            **{LOGITS: logits}, **{state[cache]: new for cache, new in text.caches.items()}
        ).graph
        weights = [name for name, x in graph.values.items() if x.initializer and name not in state]
        fix_inputs(graph, options.fixed)
        return Model(graph, parameters=weights, buffers=list(state), state=state, name=self.name)


class _CachedText(Text):
    def __init__(self, net: Layers, sizes: Sizes, tokens: int) -> None:
        super().__init__(net.builder.input(TOKENS, Type(INT32, (sizes.batch, tokens))), sizes.max_length)
        self.net = net
        self.prompt_lengths = net.builder.input(PROMPT_LENGTHS, Type(INT32, (sizes.batch,)))
        self.caches: dict[str, Value] = {}
        """The new contents of each."""

    def _cache(self, net: Layers, x: Value, axis: int) -> Value:
        type = x.type.with_shape(resized(x.shape, axis, self.length))
        return net.graph.add_value((net / "cache").path, type, Role.CONSTANT, Data.zeros(type))


class _Prompt(_CachedText):
    """It attends to itself alone, and starts the cache afresh."""

    def with_earlier(self, net: Layers, x: Value, axis: int) -> Value:
        cache, net = self._cache(net, x, axis), net / "store"
        unused = ops.Broadcast(resized(x.shape, axis, self.length - x.shape[axis]))
        self.caches[cache.name] = net(ops.Concat(axis), x, net(unused, net.builder.constant(0, x.dtype)))
        return x

    def predicting(self, net: Layers, x: Value) -> Value:
        last = net(ops.Reshape((x.shape[0], 1)), net(ops.Sub(), self.prompt_lengths, 1))
        return net.rows(x, last)


class _NextToken(_CachedText):
    def __init__(self, net: Layers, sizes: Sizes) -> None:
        super().__init__(net, sizes, 1)
        generated, place = net.builder.input(GENERATED, Type(INT32, ())), net / "position"
        self.positions = place(ops.Reshape(self.ids.shape), place(ops.Add(), self.prompt_lengths, generated))
        self._longest = place(ops.ReduceMax((0,)), self.prompt_lengths)
        self._column = place(ops.Add(), self._longest, generated)

    def hidden(self, net: Layers) -> Value:
        keys = (net / "columns").steps(Type(INT32, (self.length,)))
        lengths = net(ops.Reshape((self.ids.shape[0], 1, 1, 1)), self.prompt_lengths)
        return mapped(
            net.builder,
            lambda key, own, longest, newest: (key > newest) | ((key >= own) & (key < longest)),
            *(keys, lengths, self._longest, self._column),
        )

    def with_earlier(self, net: Layers, x: Value, axis: int) -> Value:
        cache, net = self._cache(net, x, axis), net / "store"
        to_front = (axis, *(each for each in range(x.type.rank) if each != axis))
        rows, row = (net(ops.Transpose(to_front), each) for each in (cache, x))
        written = net(ops.Scatter(), rows, self._column, row)
        self.caches[cache.name] = net(ops.Transpose(tuple(np.argsort(to_front).tolist())), written)
        return self.caches[cache.name]

    def predicting(self, net: Layers, x: Value) -> Value:
        return x

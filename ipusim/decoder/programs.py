"""A decoder's two programs: the front end's models, with the choice of a token and the state between runs.

    prefill   tokens, prompt_lengths --> model --> choice --> token
                        |                  |                    |
    state         prompt_lengths         cache      generated, last token
                        |                 | ^             | ^
    decode              `------------->  model --> choice --> token

So decode takes nothing from the host, and each program returns one token for each prompt.
"""

from dataclasses import dataclass, replace

import numpy as np

from ipusim import ops
from ipusim.compiler.model import Model
from ipusim.compiler.programs import joined
from ipusim.decoder.source import GENERATED, LOGITS, PROMPT_LENGTHS, TOKENS, Sizes
from ipusim.dtypes import FLOAT, INT32, UINT32
from ipusim.ir import Data, Role, Type, Value
from ipusim.onnx_io.converters.reductions import arg_max
from ipusim.onnx_io.registry import OnnxBuilder

PREFILL, DECODE = "prefill", "decode"
TOKEN, TEMPERATURE, KEY = "token", "temperature", "key"

_KEY_STEP = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread evenly


@dataclass(frozen=True)
class Choice:
    """What of the choice of a token is compiled in. The temperature and the seed are inputs of prefill."""

    is_random: bool = False
    top_k: int | None = None
    returns_logits: bool = False


def decoder_model(prefill: Model, decode: Model, sizes: Sizes, choice: Choice) -> Model:
    """Decode is first, since it runs far more often."""
    return joined({DECODE: _decode(decode, sizes, choice), PREFILL: _prefill(prefill, sizes, choice)})


def vocabulary(model: Model) -> int:
    return model.graph.outputs[LOGITS].shape[-1]


def _prefill(model: Model, sizes: Sizes, choice: Choice) -> Model:
    program = _Program(model)
    lengths = program.input(PROMPT_LENGTHS, Type(INT32, (sizes.batch,)))
    kept = {PROMPT_LENGTHS: lengths, GENERATED: program.b.constant(0, INT32)}
    if choice.is_random:
        kept[TEMPERATURE] = program.input(TEMPERATURE, Type(FLOAT, ()))
        kept[KEY] = program.input(KEY, Type(UINT32, ()))
    return program.finished(choice, kept)


def _decode(model: Model, sizes: Sizes, choice: Choice) -> Model:
    program = _Program(model)
    program.from_state(TOKENS, Type(INT32, (sizes.batch, 1)))
    kept = {
        PROMPT_LENGTHS: program.from_state(PROMPT_LENGTHS, Type(INT32, (sizes.batch,))),
        GENERATED: program.b(ops.Add(), program.from_state(GENERATED, Type(INT32, ())), 1),
    }
    if choice.is_random:
        kept[TEMPERATURE] = program.from_state(TEMPERATURE, Type(FLOAT, ()))
        kept[KEY] = program.b(ops.Add(), program.from_state(KEY, Type(UINT32, ())), _KEY_STEP)
    return program.finished(choice, kept)


class _Program:
    def __init__(self, model: Model) -> None:
        self._model = model.copy()
        self._graph, self._state = self._model.graph, dict[str, Value]()
        self.b = OnnxBuilder(self._graph, "next token", added_by="Decoder")

    def input(self, name: str, type: Type) -> Value:
        """The model's own, if it has that one. Any other tensor gives up the name."""
        if (holder := self._graph.values.get(name)) and holder.role is Role.INPUT:
            return holder
        if holder:
            self._graph.rename(holder, f"model/{name}")
        return self.b.input(name, type)

    def from_state(self, name: str, type: Type) -> Value:
        """What prefill, or the last run of decode, has left under this name stands in for the input."""
        given, kept = self.input(name, type), self._kept(name, type)
        self._graph.replace(given, kept)
        del self._graph.values[given.name]
        return kept

    def finished(self, choice: Choice, kept: dict[str, Value]) -> Model:
        graph, b, state = self._graph, self.b, dict(self._model.state)
        logits = graph.outputs[LOGITS] if choice.returns_logits else graph.outputs.pop(LOGITS)
        if choice.is_random:
            token = _sampled(b, logits, choice.top_k, kept[TEMPERATURE], kept[KEY])
        else:
            token = arg_max(b, logits, axis=1)
        graph.outputs[TOKEN] = token = b.cast(token, INT32)
        for name, new in (kept | {TOKENS: token}).items():
            old = self._kept(name, new.type)
            state[old.name] = f"next {old.name}"
            graph.outputs[state[old.name]] = new
        return replace(self._model, state=state, buffers=list(state), parameters=())

    def _kept(self, name: str, type: Type) -> Value:
        if name not in self._state:
            zeros = Data.of(np.zeros(type.shape, type.dtype))
            self._state[name] = self._graph.add_value(f"decoder/{name}", type, Role.CONSTANT, zeros)
        return self._state[name]


def _sampled(b: OnnxBuilder, logits: Value, top_k: int | None, temperature: Value, key: Value) -> Value:
    candidates = None
    if top_k and top_k < logits.shape[-1]:
        logits, candidates = b.node(ops.TopK(top_k), logits).outputs
    scores = b(ops.Perturb(), b.cast(logits, FLOAT), temperature, b.broadcast(key, logits.shape))
    best: Value = arg_max(b, scores, axis=1)
    return b(ops.GatherInRows(), candidates, best) if candidates else best

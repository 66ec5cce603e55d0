"""A compiled decoder."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from ipusim.compiler.compile import Compilation
from ipusim.compiler.executable import Executable
from ipusim.compiler.options import Options
from ipusim.compiler.plan import with_plan
from ipusim.decoder import requests
from ipusim.decoder.opening import open_decoder
from ipusim.decoder.programs import (
    DECODE,
    KEY,
    PREFILL,
    TEMPERATURE,
    TOKEN,
    Choice,
    decoder_model,
    vocabulary,
)
from ipusim.decoder.source import LOGITS, PROMPT_LENGTHS, TOKENS, DecoderSource
from ipusim.dtypes import FLOAT, INT64, Array
from ipusim.engine import Mode
from ipusim.errors import within_memory
from ipusim.profile import DecoderProfile
from ipusim.profile.collector import collector_paused

_GREEDY = Choice()


def compile_decoder(
    model: object,
    max_length: int | None = None,
    prompt_length: int | None = None,
    batch: int | None = None,
    **options: Any,
) -> Decoder:
    """Compile "hf:NAME", a Hugging Face module, a decoder's ONNX file or "example:llama2-7b".

    `max_length` (1,024) limits a prompt and its new tokens together, and `prompt_length` (128) a prompt.
    The options are those of `ipusim.compile`.
    """
    with collector_paused(), within_memory():
        sizes = {"max_length": max_length, "prompt_length": prompt_length, "batch": batch}
        checked = Options.of(with_plan(options | sizes))
        decoder = Decoder(open_decoder(model), checked)
        decoder.executable()
        return decoder


class Decoder:
    """What `ipusim.compile_decoder` returns. Large weights are read by `generate`, and never by `profile`."""

    def __init__(self, source: DecoderSource, options: Options) -> None:
        requests.check_options(options)
        self.sizes = sizes = requests.checked_sizes(source, options)
        self._models = source.prefill(sizes, options), source.decode(sizes, options)
        self._options = replace(options, **vars(sizes))
        self._compiled: dict[Choice, Executable] = {}
        self._lock = threading.Lock()  # there is one cache

    def generate(
        self,
        ids: object,
        max_new_tokens: int = 20,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        stop: int | Collection[int] | None = None,
        return_logits: bool = False,
        mode: Mode = "buffers",
    ) -> Any:
        """The new tokens, [prompts, max_new_tokens], for a row of `ids` for each prompt. Rows may be ragged.

        The choice is greedy, unless `temperature` or `top_k` is given. A row that has made a token of `stop`
        repeats it, and once all have, the result ends early. With `return_logits`, it returns the tokens and
        their logits, [prompts, new tokens, vocabulary]. The first call with a new `top_k` compiles again.
        Mode `tiles` simulates every tile's memory, far more slowly.
        """
        choice = requests.checked_choice(temperature, top_k, return_logits)
        count = requests.whole("max_new_tokens", max_new_tokens, 1)
        stops = requests.checked_stops(stop)
        replicas, batch = self._options.replicas, self.sizes.batch
        tokens, lengths = requests.padded_prompts(
            ids, replicas * batch, self.sizes, vocabulary(self._models[0])
        )
        requests.check_room(int(lengths.max()), count, self.sizes)
        seed = self._options.seed if seed is None else requests.whole("seed", seed, 0)
        feeds = {TOKENS: tokens, PROMPT_LENGTHS: lengths}
        if choice.is_random:
            feeds[TEMPERATURE] = np.full(replicas, 1 if temperature is None else temperature, FLOAT)
            feeds[KEY] = np.random.SeedSequence(seed).generate_state(replicas)

        columns: list[Array] = []
        logits = []
        with self._lock:
            for step in islice(self._steps(self._executable(choice), feeds, mode), count):
                column = step[TOKEN].reshape(-1).astype(INT64)
                columns.append(
                    np.where(np.isin(columns[-1], stops), columns[-1], column) if columns else column
                )
                if return_logits:
                    logits.append(step[LOGITS].reshape(len(column), -1))
                if np.isin(columns[-1], stops).all():
                    break
        new = np.stack(columns, axis=1)
        return (new, np.stack(logits, axis=1)) if return_logits else new

    def profile(self, *, temperature: float | None = None, top_k: int | None = None) -> DecoderProfile:
        """With the choice of a token that `generate` would make for these."""
        compiled = self._executable(requests.checked_choice(temperature, top_k))
        return DecoderProfile(compiled.profile(PREFILL), compiled.profile(DECODE))

    def executable(self) -> Executable:
        """For the greedy choice, with the programs "decode" and "prefill"."""
        return self._executable(_GREEDY)

    def compilation(self, choice: Choice = _GREEDY) -> Compilation:
        """On which no pass has run yet."""
        return Compilation(decoder_model(*self._models, self.sizes, choice), self._options)

    def _executable(self, choice: Choice) -> Executable:
        """Each holds the weights once it has run, so only the greedy one and the latest are kept."""
        if choice not in self._compiled:
            self._compiled = {each: x for each, x in self._compiled.items() if each == _GREEDY}
            with collector_paused(), within_memory():
                self._compiled[choice] = self.compilation(choice).lower()
        return self._compiled[choice]

    def _steps(self, compiled: Executable, feeds: dict[str, Array], mode: Mode) -> Iterator[dict[str, Array]]:
        types = {name.removeprefix(f"{PREFILL}/"): type for name, type in compiled.inputs.items()}
        inputs = {f"{PREFILL}/{name}": feeds[name].reshape(type.shape) for name, type in types.items()}
        program = PREFILL
        while True:
            outputs = compiled.run(inputs, mode=mode, program=program)
            yield {name.removeprefix(f"{program}/"): array for name, array in outputs.items()}
            inputs, program = {}, DECODE

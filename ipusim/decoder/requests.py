"""Check what a decoder is asked for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeGuard

import numpy as np

from ipusim.compiler.options import SCHEMA, Options
from ipusim.decoder.programs import Choice
from ipusim.decoder.source import DecoderSource, Sizes
from ipusim.dtypes import INT32, Array
from ipusim.errors import Error

_REFUSED = {
    "optimizer": "it only generates; train the model with ipusim.compile",
    "loss": "it only generates; use ipusim.compile",
    "pipeline": "each token waits for the one before; give ipus or tensor_parallel alone",
    "iterations": "generate() runs it once for each token",
    "prefetch": "the device feeds itself its tokens",
    "state": "its cache is state already",
    "anchors": "only tokens come back; generate(return_logits=True) also returns the logits",
    "uint8_inputs": "its inputs are tokens",
}


def check_options(options: Options) -> None:
    for name, reason in _REFUSED.items():
        if not SCHEMA[name].is_default(getattr(options, name)):
            raise Error(f"a decoder does not take {name}: {reason}")


def checked_sizes(source: DecoderSource, options: Options) -> Sizes:
    """A length that is None is the usual one, or as much as the other limits allow."""
    most = source.most_positions or math.inf
    length = options.max_length or int(min(max(1024, 2 * (options.prompt_length or 0)), most))
    if length > most:
        raise Error(f"max_length is {length}, but {source.name} has only {most} positions")
    prompt = options.prompt_length or min(128, length - 1)
    if prompt > length:
        raise Error(f"max_length counts the prompt too, so {length} is too little for prompt_length={prompt}")
    return Sizes(length, prompt, options.batch or 1)


def checked_choice(temperature: object, top_k: object, returns_logits: bool = False) -> Choice:
    """With `top_k` alone, the temperature is 1."""
    is_number = isinstance(temperature, Real) and not isinstance(temperature, bool)
    if temperature is not None and not (is_number and 0 <= float(temperature) < 1e30):  # type: ignore[arg-type]
        raise Error(f"temperature must be a finite number of at least 0, not {temperature!r}")
    best = None if top_k is None else whole("top_k", top_k, 1)
    if temperature == 0 or (temperature is None and best is None):
        return Choice(returns_logits=returns_logits)
    return Choice(True, best, returns_logits)


def padded_prompts(ids: object, rows: int, sizes: Sizes, vocabulary: int) -> tuple[Array, Array]:
    """The tokens, with zeros after each prompt, and the prompts' lengths."""
    if isinstance(ids, Mapping):
        raise Error("give the prompts as token ids; of what a tokenizer returns, those are its input_ids")
    if isinstance(ids, str | bytes) or not isinstance(ids := _plain(ids), Iterable):
        raise Error(f"give the prompts as token ids, one row for each, not as a {type(ids).__name__}")
    prompts = [_prompt(row, number, vocabulary) for number, row in enumerate(ids)]
    if len(prompts) != rows:
        replicas = f" on each of {rows // sizes.batch} replicas" if rows > sizes.batch else ""
        raise Error(
            f"there are {len(prompts)} prompts, but the decoder was compiled for {rows} "
            f"(batch={sizes.batch}{replicas})"
        )
    lengths = np.array([len(prompt) for prompt in prompts], INT32)
    if (longest := int(lengths.max())) > sizes.prompt_length:
        raise Error(
            f"prompt {lengths.argmax()} has {longest} tokens, but prompt_length is {sizes.prompt_length}; "
            f"compile with prompt_length={longest} or more"
        )
    return np.stack([np.pad(x, (0, sizes.prompt_length - len(x))) for x in prompts]), lengths


def checked_stops(stop: object) -> list[int]:
    """One token, several, or None, as a tokenizer's `eos_token_id` may be."""
    if (stop := _plain(stop)) is None:
        return []
    return [whole("a token of stop", each, 0) for each in (stop if isinstance(stop, Iterable) else [stop])]


def check_room(longest: int, new_tokens: int, sizes: Sizes) -> None:
    if longest + new_tokens > sizes.max_length:
        raise Error(
            f"a prompt of {longest} tokens and max_new_tokens={new_tokens} need {longest + new_tokens} "
            f"positions, but max_length is {sizes.max_length}; ask for at most {sizes.max_length - longest} "
            "new tokens, or compile with a greater max_length"
        )


def whole(name: str, number: object, least: int) -> int:
    if not _is_whole(number) or number < least:
        raise Error(f"{name} must be a whole number of at least {least}, not {number!r}")
    return int(number)


def _prompt(row: object, number: int, vocabulary: int) -> Array:
    row = _plain(row)
    tokens = list(map(_plain, row)) if isinstance(row, Sequence) and not isinstance(row, bytes) else None
    if tokens is None or not all(map(_is_whole, tokens)):
        raise Error(
            f"prompt {number} is no row of token ids; give them as [[1, 2, 3]], one row for each prompt"
        )
    if not tokens:
        raise Error(f"prompt {number} is empty; start it with a token, such as the beginning of text")
    if strange := [token for token in tokens if not 0 <= token < vocabulary]:
        raise Error(f"prompt {number} has the token {strange[0]}, but the model's are 0 to {vocabulary - 1}")
    return np.array(tokens, INT32)


def _plain(x: Any) -> Any:
    """An array or a tensor as Python's lists and numbers."""
    return x.tolist() if hasattr(x, "tolist") else x


def _is_whole(x: object) -> TypeGuard[int]:
    return isinstance(x, Integral) and not isinstance(x, bool)

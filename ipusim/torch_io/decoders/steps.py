"""The two calls that `generate` makes of a model, in shapes that never change.

Shorter prompts are padded on the left, so that all the rows of a batch write the same position of the cache:

    in place    a b c d X . . .         shifting    . . . a b c d X         X is the new token
                . . e f X . . .                     . . . . . e f X
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ipusim.errors import Error
from ipusim.ir import Type
from ipusim.torch_io.capture import capture
from ipusim.torch_io.decoders.caches import Entry, FixedCache, InPlaceCache, PromptCache, ShiftingCache
from ipusim.torch_io.decoders.language_model import LanguageModel, counts_by_cache
from ipusim.torch_io.decoders.repeats import Repeats
from ipusim.torch_io.hugging_face import silenced
from ipusim.torch_io.program import Translated, translated
from ipusim.torch_io.tensors import empty_tensor

_PARTS = ("keys", "values")
_TRACER = "tracer"


def prefill(model: LanguageModel, batch: int, prompt_length: int, max_length: int) -> Translated:
    """It returns the logits, and the cache."""

    def forward(tokens: Tensor, prompt_lengths: Tensor) -> dict[str, Tensor]:
        end = prompt_lengths.max() if model.writes_in_place else prompt_lengths.new_full((), prompt_length)
        places = _places(prompt_length, end - prompt_lengths)
        is_token, positions = places >= 0, places.clamp(0, prompt_length - 1)
        spare = max_length - prompt_length
        cache = PromptCache(is_token, (0, spare) if model.writes_in_place else (spare, 0))
        shifted = tokens.gather(1, positions.long())
        return _call(model, shifted, positions, is_token, cache, last=(end - 1).reshape(1))

    inputs = {"tokens": _integers(batch, prompt_length), "prompt_lengths": _integers(batch)}
    return _captured(model, forward, inputs)


def decode(model: LanguageModel, batch: int, max_length: int, cache: Mapping[str, Type]) -> Translated:
    """It takes the cache that `prefill` returns, and returns the logits and the next cache."""

    def forward(
        tokens: Tensor, prompt_lengths: Tensor, generated: Tensor, tracer: Tensor, **cache: Tensor
    ) -> dict[str, Tensor]:
        old, positions = _by_layer(cache), prompt_lengths + generated
        fixed: FixedCache
        if model.writes_in_place:
            slot = positions.max()
            fixed = InPlaceCache(old, max_length, slot, tracer)
        else:
            slot = positions.new_full((), max_length - 1)
            fixed = ShiftingCache(old, max_length)
        return _call(model, tokens, positions[:, None], _places(max_length, slot - positions) >= 0, fixed)

    inputs = {"tokens": _integers(batch, 1), "prompt_lengths": _integers(batch), "generated": _integers()}
    inputs[_TRACER] = _integers()
    inputs |= {name: empty_tensor(x, "meta") for name, x in cache.items()}
    program = _captured(model, forward, inputs)
    if program.graph.values.pop(_TRACER).consumers:
        raise counts_by_cache()
    return program


def _places(columns: int, starts: Tensor) -> Tensor:
    """The position in its row's text of each column. It is negative in the padding."""
    return torch.arange(columns, dtype=starts.dtype) - starts[:, None]


def _call(
    model: LanguageModel,
    tokens: Tensor,
    positions: Tensor,
    is_token: Tensor,
    cache: FixedCache,
    last: Tensor | None = None,
) -> dict[str, Tensor]:
    """`last` is the column whose logits are wanted, if there are several."""
    optional = {"position_ids": positions.long(), "logits_to_keep": 0 if last is None else last.long()}
    logits = model.module(
        input_ids=tokens.long(),
        attention_mask=is_token.long(),
        cache=cache,
        use_cache=True,
        return_dict=True,
        **{name: x for name, x in optional.items() if name in model.parameters},
    ).logits
    if not cache.written:
        raise Error("it keeps no keys and values in its cache; ipusim.compile takes it without one")
    if last is not None and logits.shape[1] > 1:
        logits = logits.index_select(1, last)
    return {"logits": logits[:, 0], **dict(_by_name(cache.written))}


def _captured(model: LanguageModel, forward: Callable[..., Any], inputs: dict[str, Tensor]) -> Translated:
    with silenced():
        if repeats := Repeats(model.module):
            with suppress(Error):  # then every layer is traced, and an error is the model's own
                with repeats.skipped():
                    captured = capture(model.module, inputs, forward)
                repeats.expand(program := translated(captured, model.weight))
                return program
        return translated(capture(model.module, inputs, forward), model.weight)


def _integers(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int32, device="meta")


def _by_name(entries: Mapping[int, Entry]) -> Iterator[tuple[str, Tensor]]:
    for layer, entry in entries.items():
        for part, x in zip(_PARTS, entry, strict=True):
            yield f"cache.{layer}.{part}", x


def _by_layer(tensors: Mapping[str, Tensor]) -> dict[int, Entry]:
    layers = dict.fromkeys(int(name.split(".")[1]) for name in tensors)
    return {layer: tuple(tensors[f"cache.{layer}.{part}"] for part in _PARTS) for layer in layers}

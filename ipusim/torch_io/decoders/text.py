"""Between text and a Hugging Face model's tokens."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import transformers

from ipusim.errors import Error
from ipusim.torch_io.hugging_face import Pretrained, gist, silenced


class Tokenizer:
    def __init__(self, pretrained: Pretrained) -> None:
        location, ends = pretrained.location, pretrained.config.get_text_config(decoder=True)
        try:
            with silenced():
                self._own: Any = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
        except Exception as error:  # from the hub's client, or the tokenizer's own library
            raise Error(f"its tokenizer cannot be loaded: {gist(error)}") from None
        if set(self._own.get_vocab()) <= set(self._own.all_special_tokens):  # what it makes without files
            raise Error("it has no tokenizer; save one beside config.json, with save_pretrained")
        with suppress(OSError), silenced():  # the file is optional
            ends = transformers.GenerationConfig.from_pretrained(location)
        end = getattr(ends, "eos_token_id", None)
        self.stop: tuple[int, ...] = (end,) if isinstance(end, int) else tuple(end or ())
        """The tokens that end a text."""

    def encode(self, text: str) -> list[int]:
        with silenced():
            return list(self._own.encode(text))

    def decode(self, tokens: Iterable[int]) -> str:
        """Without the special tokens."""
        return str(self._own.decode([int(x) for x in tokens], skip_special_tokens=True))

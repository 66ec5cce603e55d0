"""Between text and a Hugging Face model's tokens."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import transformers

from ipusim.errors import Error
from ipusim.torch_io.hugging_face import check_hub_name, folder_named, gist, silenced

_FILES = ("tokenizer*", "vocab*", "*.model")
_NONE = "it has no tokenizer; save one beside config.json with save_pretrained, or give token ids with --ids"


class Tokenizer:
    def __init__(self, name: str) -> None:
        """Of a name on the hub, or a folder. It needs no model beside it."""
        if not (folder := folder_named(name)):
            check_hub_name(name)
        elif not any(file for pattern in _FILES for file in folder.glob(pattern)):
            raise Error(_NONE)
        location = str(folder or name)
        try:
            with silenced():
                self._own: Any = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
        except Exception as error:  # from the hub's client, or the tokenizer's own library
            raise Error(f"its tokenizer cannot be loaded: {gist(error)}") from None
        if set(self._own.get_vocab()) <= set(self._own.all_special_tokens):  # what it makes without files
            raise Error(_NONE)
        end = _end_in_configs(location)
        end = self._own.eos_token_id if end is None else end
        self.stop: tuple[int, ...] = (end,) if isinstance(end, int) else tuple(end or ())
        """The tokens that end a text."""

    def encode(self, text: str) -> list[int]:
        with silenced():
            return list(self._own.encode(text))

    def decode(self, tokens: Iterable[int]) -> str:
        """Without the special tokens."""
        return str(self._own.decode([int(x) for x in tokens], skip_special_tokens=True))


def _end_in_configs(location: str) -> int | list[int] | None:
    """Both files are optional."""
    end = None
    with suppress(OSError), silenced():
        end = transformers.PreTrainedConfig.get_config_dict(location)[0].get("eos_token_id")
        end = transformers.GenerationConfig.from_pretrained(location).eos_token_id
    return end

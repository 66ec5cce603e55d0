"""The prompts of a command, as text or as token ids, and the tokenizer between the two."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipusim.compiler.families import HUGGING_FACE
from ipusim.compiler.kinds import parsed
from ipusim.compiler.options import SCHEMA
from ipusim.decoder.hugging_face import tokenizer_of
from ipusim.errors import Error

if TYPE_CHECKING:
    from ipusim.torch_io.decoders.text import Tokenizer

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Prompts:
    tokens: list[list[int]]
    tokenizer: Tokenizer | None

    @staticmethod
    def of(model: str, texts: Sequence[str], ids: Sequence[str], tokenizer: str | None) -> Prompts:
        """Token ids need no tokenizer, so they get one only if it is named."""
        if bool(texts) == bool(ids):
            raise Error("give the prompt either as text, with --prompt, or as token ids, with --ids")
        if ids:
            rows = [[parsed("--ids", each, int) for each in row.replace(",", " ").split()] for row in ids]
            return Prompts(rows, tokenizer_of(tokenizer) if tokenizer else None)
        found = tokenizer_of(tokenizer or _own_tokenizer(model))
        return Prompts([found.encode(text) for text in texts], found)

    @property
    def stop(self) -> tuple[int, ...]:
        return self.tokenizer.stop if self.tokenizer else ()

    def sizes(self, keywords: Mapping[str, Any], new_tokens: int) -> dict[str, int]:
        """The least that would do, for each that the keywords leave open."""
        longest, replicas = max(1, *map(len, self.tokens)), keywords["replicas"]
        SCHEMA["replicas"].check(replicas := 1 if replicas is None else replicas)
        least = {
            "max_length": max(longest + new_tokens, keywords["prompt_length"] or 0),
            "prompt_length": longest,
            "batch": -(-len(self.tokens) // replicas),
        }
        return {name: size for name, size in least.items() if keywords[name] is None}

    def filling(self, rows: int) -> Prompts:
        """A single prompt goes to every row."""
        return replace(self, tokens=self.tokens * rows) if len(self.tokens) == 1 else self

    def continued(self, new: Sequence[list[int]]) -> list[str] | None:
        """Each prompt with its new tokens. They are decoded together, since a character may span both."""
        if not self.tokenizer:
            return None
        return [self.tokenizer.decode(old + row) for old, row in zip(self.tokens, new, strict=True)]


def _own_tokenizer(model: str) -> str:
    """A file may lie one folder below its tokenizer, as in onnx/model.onnx."""
    if model.startswith(HUGGING_FACE):
        return model
    path = Path(model).absolute()
    folders = path.parents[:2] if path.is_file() else [path]
    for folder in folders:
        if any((folder / name).is_file() for name in _TOKENIZER_FILES):
            return str(folder)
    raise Error(f"{model} comes with no tokenizer; name one with --tokenizer, or give token ids with --ids")

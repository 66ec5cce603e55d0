"""Names inside a function. Its code serves many calls, so it has blanks where each call has a name."""

import re
from collections.abc import Sequence
from functools import lru_cache

_BLANK = re.compile(r"⟦(\d+)⟧")


def blank(index: int) -> str:
    return f"⟦{index}⟧"


def filled(text: str, names: Sequence[str]) -> str:
    """With `names[i]` for each `blank(i)`."""
    text, blanks = _parsed(text)
    for index, rest in blanks:
        text += (names[index] if index < len(names) else blank(index)) + rest
    return text


@lru_cache(4096)
def _parsed(text: str) -> tuple[str, list[tuple[int, str]]]:
    """What comes before the first blank, and each blank with what follows it."""
    head, *rest = _BLANK.split(text)
    return head, list(zip(map(int, rest[::2]), rest[1::2], strict=True))

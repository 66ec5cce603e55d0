"""How ipusim refuses and warns."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Error(Exception):
    """A refusal. The message names the cause and, where there is one, the remedy."""


class SimulationWarning(UserWarning):
    """The result stands, but differs from the file or from real hardware in a way worth knowing."""


def unknown(kind: str, name: object, known: Iterable[str]) -> Error:
    """The refusal of a misspelt name, with the nearest right one."""
    choices = list(known)
    if nearest := difflib.get_close_matches(str(name), choices, n=1):
        hint = f"did you mean {nearest[0]!r}?"
    else:
        hint = f"choose from {listed(choices)}" if choices else "there are none"
    return Error(f"unknown {kind} {name!r}; {hint}")


@contextmanager
def concerning(name: str | None) -> Iterator[None]:
    """Puts the name of a file or a model, if there is one, in front of a refusal that lacks it."""
    try:
        yield
    except Error as error:
        if name and not str(error).startswith(f"{name}: "):
            error.args = (f"{name}: {error}",)
        raise


@contextmanager
def within_memory() -> Iterator[None]:
    """Turns a failed allocation on the host into a refusal."""
    try:
        yield
    except MemoryError as error:
        raise Error(f"this computer has too little memory for that. {error}".strip()) from None


def listed(names: Iterable[str], limit: int = 12) -> str:
    """Names for a message, cut short after `limit`."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest

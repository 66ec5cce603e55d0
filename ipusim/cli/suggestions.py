"""Suggestions in the terminal."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ipusim.cli.terminal import console, print_table
from ipusim.explore.suggest import Suggestion
from ipusim.profile import Profile


def print_suggestions(suggestions: Sequence[Suggestion], profile: Profile) -> None:
    out = console()
    out.print()
    if profile.fits:
        out.print("It fits, so there is nothing to suggest. `ipusim fit` looks for a faster set-up.")
        return
    if suggestions:
        rows = (
            [
                str(number),
                "yes" if each.fits else "no",
                f"{each.saved_bytes:,}",
                f"{each.added_cycles:+,}",
                f"{each.added_cycles / max(profile.cycles.total, 1):+.1%}",
                as_flags(each.changes) + f"  ({each.caveat})" * bool(each.caveat),
            ]
            for number, each in enumerate(suggestions, 1)
        )
        print_table(["", "fits", ">bytes saved", ">cycles added", ">share", "single change"], rows)
    if not any(each.fits for each in suggestions):
        out.print("No single change is enough. `ipusim fit` combines them, and moves the split.")


def as_flags(keywords: Mapping[str, Any]) -> str:
    """For a shell."""
    return " ".join(flag for name, option in keywords.items() for flag in _flags(name, option))


def _flags(name: str, option: Any) -> Iterator[str]:
    flag = "dim" if name == "dims" else name.replace("_", "-")
    if isinstance(option, bool):
        yield f"--{flag}" if option else f"--no-{flag}"
    elif isinstance(option, Mapping):
        yield from (f"--{flag} {shlex.quote(f'{key}={each}')}" for key, each in option.items())
    else:
        yield f"--{flag} {','.join(map(str, option)) if isinstance(option, list) else option}"

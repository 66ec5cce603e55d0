"""Suggestions in the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ipusim.cli.terminal import console, print_table
from ipusim.compiler.options import as_flags
from ipusim.profile import Profile
from ipusim.profile.words import yes_or_no

if TYPE_CHECKING:
    from ipusim.explore.suggest import Suggestion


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
                yes_or_no(each.fits, each.marginal),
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

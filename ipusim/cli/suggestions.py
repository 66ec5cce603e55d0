"""Findings and their advice in the terminal, and what `--suggest` adds."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from ipusim.cli.terminal import console, plain, print_table
from ipusim.profile import Finding, Profile
from ipusim.profile.words import counted, yes_or_no


def print_findings(findings: Iterable[Finding]) -> None:
    out = console()
    for number, finding in enumerate(findings, 1):
        out.print()
        out.print(plain(f"{number}. {finding.title}"), style="bold", soft_wrap=True)
        lines = [finding.evidence]
        for place, advice in enumerate(finding.advice):
            lines += [f"{'Or ' if place else 'Try'} {advice.flags}", f"    {advice.comment}"]
        if not finding.advice:
            lines += [finding.remedy]
        elif finding.by_hand:
            lines += [f"Beyond the options: {finding.by_hand}"]
        for line in lines:
            out.print(plain(f"   {line}"), soft_wrap=True)


def suggestions_of(profile: Profile) -> list[dict[str, Any]]:
    """For JSON: the advice that was simulated, best first, each with its outcome's fields among its own."""
    simulated = (asdict(each) for each in profile.advice if each.outcome)
    return [each | outcome for each in simulated for outcome in [each.pop("outcome")]]


def print_suggestions(profile: Profile, tried: Sequence[str]) -> None:
    out = console()
    out.print()
    helpful = [(each, each.outcome) for each in profile.advice if each.outcome]
    if helpful:
        unit = helpful[0][1].unit
        headings = ["", "fits", ">peak bytes", ">bytes saved", ">cycles added", f">{unit}", ">gain", ">IPUs"]
        rows = (
            [
                str(number),
                yes_or_no(x.fits, x.marginal),
                f"{x.peak_bytes:,}",
                f"{x.saved_bytes:,}",
                f"{x.added_cycles:+,}",
                f"{x.throughput:,.1f}",
                f"{x.speedup - 1:+.1%}",
                str(x.ipus),
                advice.flags + f"  ({advice.caveat})" * bool(advice.caveat),
            ]
            for number, (advice, x) in enumerate(helpful, 1)
        )
        print_table([*headings, "change"], rows, fold=False)
    kept = {advice.flags for advice, _ in helpful}
    for flags in (each for each in tried if each not in kept):
        out.print(plain(f"Simulated, and dropped because it did not help: {flags}"), soft_wrap=True)
    if waiting := [x for x in profile.advice if not x.outcome and (profile.fits or x.promise != "speed")]:
        out.print(
            f"Not simulated: {counted(len(waiting), 'more change')}. --trials and --budget set the bounds."
        )
    elif not any(x.fits for _, x in helpful):
        goal = "makes it faster" if profile.fits else "is enough"
        out.print(f"No single piece of advice {goal}. `ipusim fit` searches combinations and splits.")

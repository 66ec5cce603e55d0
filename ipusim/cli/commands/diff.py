"""`ipusim diff`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from ipusim.cli.terminal import console, plain, print_table
from ipusim.profile import Change, Profile, diff


@click.command
@click.argument("before", type=Path)
@click.argument("after", type=Path)
@click.option("--rows", type=click.IntRange(min=1), default=12, help="The most rows in a table.")
@click.option("--json", "as_json", is_flag=True, help="Print every change as JSON.")
def command(before: Path, after: Path, rows: int, as_json: bool) -> None:
    """Show what changed between two profiles.

    Each is a folder from `ipusim profile -o`, or its profile.json.
    """
    profiles = Profile.load(before), Profile.load(after)
    changes = diff(*profiles)
    if as_json:
        print(json.dumps(asdict(changes)))
        return
    out = console()
    for side, path, each in zip(("before", "after"), (before, after), profiles, strict=True):
        system = f"{each.ipus * each.replicas} x {each.target.name}"
        out.print(plain(f"{side}: {path}, {each.setup.model} on {system}, {each.verdict}"), style="bold")
    for label, titles in (("Gone", changes.findings_gone), ("New", changes.findings_new)):
        for title in titles:
            out.print(plain(f"{label}: {title}"), style="green" if label == "Gone" else "red")
    tables = {
        "total": [changes.cycles, changes.peak_bytes],
        "cycles by phase": changes.cycles_by_phase,
        "cycles by op type": changes.cycles_by_type,
        "cycles by op": changes.cycles_by_op,
        "cycles by rearrangement": changes.cycles_by_rearrangement,
        "bytes on the worst tile": changes.peak_bytes_by_category,
        "bytes by op, on all tiles": changes.bytes_by_op,
    }
    for heading, table in tables.items():
        if table:
            print()
            print_table([heading, ">before", ">after", ">change", ">"], map(_row, _shortened(table, rows)))


def _shortened(table: list[Change], rows: int) -> list[Change]:
    if len(rest := table[rows:]) < 2:
        return table
    return [
        *table[:rows],
        Change(f"{len(rest)} more", sum(x.before for x in rest), sum(x.after for x in rest)),
    ]


def _row(x: Change) -> list[str]:
    relative = (
        "" if not x.delta else "new" if not x.before else f"{x.delta / x.before:+.1%}" if x.after else "gone"
    )
    return [x.name, f"{x.before:,}", f"{x.after:,}", f"{x.delta:+,}", relative]

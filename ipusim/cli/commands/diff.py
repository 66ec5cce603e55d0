"""`ipusim diff`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from ipusim.cli.overwriting import refuse_overwriting
from ipusim.cli.terminal import console, plain, print_table
from ipusim.errors import Error
from ipusim.profile import Change, Diff, diff, save_diff
from ipusim.profile.decoding import files_at, load_either
from ipusim.profile.side_by_side import headlines, page_at, paired_programs


@click.command
@click.argument("before", type=Path)
@click.argument("after", type=Path)
@click.option(
    "--output",
    "-o",
    type=Path,
    help="A folder for diff.html, a page with the two side by side; or a name for it that ends in .html.",
)
@click.option("--rows", type=click.IntRange(min=1), default=12, help="The most rows in a table.")
@click.option("--json", "as_json", is_flag=True, help="Print every change as JSON.")
def command(before: Path, after: Path, output: Path | None, rows: int, as_json: bool) -> None:
    """Show what changed between two profiles.

    Each is a folder from `ipusim profile -o`, or its profile.json. For decoders, the tables and the JSON are
    those of the program that decodes, and the page has both programs.
    """
    for path in (before, after):
        if path.suffix == ".html" and path.is_file():
            raise Error(f"{path} is a page, not a profile; give the folder that `ipusim profile -o` wrote")
    saved = dict.fromkeys([output, page_at(output)] if output else [])
    refuse_overwriting([*files_at(before), *files_at(after)], saved)
    profiles = load_either(before), load_either(after)
    main, *_ = paired_programs(*profiles).values()
    changes = diff(*main)
    if output:
        save_diff(*profiles, output, labels=(str(before), str(after)))
    if as_json:
        print(json.dumps(asdict(changes)))
        return
    out = console()
    for side, path, each in zip(("before", "after"), (before, after), main, strict=True):
        system = f"{each.ipus * each.replicas} x {each.target.name}"
        out.print(plain(f"{side}: {path}, {each.setup.model} on {system}, {each.verdict}"), style="bold")
    for label, titles in (("Gone", changes.findings_gone), ("New", changes.findings_new)):
        for title in titles:
            out.print(plain(f"{label}: {title}"), style="green" if label == "Gone" else "red")
    for caveat in changes.caveats:
        out.print(caveat)
    if changes.settings:
        print()
        settings = ([name, *pair] for name, pair in changes.settings.items())
        print_table(["setting", "before", "after"], settings)
    print()
    speeds = ([x.name, x.before, x.after, x.change] for x in headlines(*profiles))
    print_table(["speed", ">before", ">after", ">change"], speeds)
    _print_tables(changes, rows)
    if output:
        print()
        out.print(plain(f"Wrote {page_at(output)}"))


def _print_tables(changes: Diff, rows: int) -> None:
    tables = {
        "total": [changes.cycles, changes.peak_bytes],
        "cycles by phase": changes.cycles_by_phase,
        "cycles by traffic": changes.cycles_by_traffic,
        "cycles by layer": changes.cycles_by_layer,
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

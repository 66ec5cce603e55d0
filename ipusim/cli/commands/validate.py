"""`ipusim validate`."""

import json
from pathlib import Path
from typing import Any

import click

from ipusim import accuracy
from ipusim.bench.plot import check_plot_path
from ipusim.cli.flags import SET, option
from ipusim.cli.overwriting import refuse_overwriting, target_files
from ipusim.cli.terminal import print_table, working
from ipusim.compiler.kinds import assignments
from ipusim.errors import Error

_MOST_LISTED = 40  # rows of a user's file that are listed unasked


@click.command
@click.argument("file", type=Path, required=False)
@click.option("--json", "as_json", is_flag=True, help="Print every row as JSON.")
@click.option("--rows", is_flag=True, help="List every row, and not just the errors by kind.")
@click.option("--only", default="", metavar="PREFIX", help="Only the rows whose id starts with this.")
@click.option("--plot", type=Path, help="Plot predicted against measured: .png, .svg or .pdf.")
@click.option("--left-out", is_flag=True, help="Use constants that were fitted without each row's family.")
@option(SET)
def command(
    file: Path | None, as_json: bool, rows: bool, only: str, left_out: bool, plot: Path | None, **typed: Any
) -> None:
    """Compare predictions with measurements from real IPUs.

    FILE has them as CSV. The default is the published ones.
    """
    overrides = assignments(str(SET), typed[SET.name], float)
    if left_out and (file or overrides):
        raise Error(
            "--left-out is for the published rows and the fitted constants; give no FILE and no --set"
        )
    if plot:
        check_plot_path(plot)
    measurements = [row for row in accuracy.read_measurements(file) if row.id.startswith(only)]
    if not measurements:
        raise Error(f"no row's id starts with {only!r}")
    refuse_overwriting([file, *target_files({row.target for row in measurements})], [plot])
    scored = [row for row in measurements if row.is_scored]
    rows = rows or len(measurements) <= _MOST_LISTED or not scored
    if not (rows or as_json or plot):  # only errors are shown, and the largest jobs are context
        measurements = scored
    with working(f"profiling {len(measurements)} workloads"):
        if left_out:
            comparisons = accuracy.validate_left_out(measurements)
        else:
            comparisons = accuracy.validate(measurements, overrides)
        if plot:
            accuracy.plot(comparisons, plot)
    kinds = accuracy.errors_by_kind(comparisons)
    if as_json:
        errors = {kind: x._asdict() for kind, x in kinds.items()}
        print(json.dumps({"format": 1, "rows": [each.to_dict() for each in comparisons], "kinds": errors}))
        return

    if rows:
        print_table(
            ["row", ">measured", ">predicted", "unit", ">error", "note"],
            (
                [
                    each.row.id,
                    *("" if x is None else f"{x:.5g}" for x in (each.row.value, each.predicted)),
                    each.row.unit,
                    "" if each.error is None else f"{each.error:+.1%}",
                    each.reason or _verdict(each),
                ]
                for each in comparisons
            ),
        )
        print()
    if kinds:
        print_table(
            ["kind", ">scored rows", ">unpredicted", ">median error", ">90th percentile", ">worst"],
            (
                [kind, str(count), str(unpredicted), *("" if x is None else f"{x:.1%}" for x in shares)]
                for kind, (count, unpredicted, *shares) in kinds.items()
            ),
        )
    if not rows:
        print("\n--rows lists every row, with the reason where there is no prediction.")
    if not plot:
        print("--plot FILE.png plots predicted against measured.")


def _verdict(each: accuracy.Comparison) -> str:
    if each.row.fitted is None or each.fits == each.row.fitted:
        return "" if each.fits else "does not fit"
    return "fits, but did not" if each.fits else "does not fit, but did"

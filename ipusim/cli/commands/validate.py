"""`ipusim validate`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ipusim.bench.plot import check_plot_path
from ipusim.cli.flags import Overrides
from ipusim.cli.overwriting import refuse_overwriting, target_files
from ipusim.cli.terminal import print_table, working
from ipusim.compiler.kinds import assignments
from ipusim.errors import Error

_MOST_LISTED = 40  # rows of a user's file that are listed unasked


def command(
    file: Annotated[Path | None, Argument(help="Measurements as CSV. [default: the published ones]")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every row as JSON.")] = False,
    rows: Annotated[bool, Option("--rows", help="List every row, and not just the errors by kind.")] = False,
    only: Annotated[str, Option(metavar="PREFIX", help="Only the rows whose id starts so.")] = "",
    plot: Annotated[Path | None, Option(help="Plot predicted against measured: .png, .svg or .pdf.")] = None,
    overrides: Overrides = None,
) -> None:
    """Compare predictions with measurements from real IPUs."""
    from ipusim import accuracy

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
        comparisons = accuracy.validate(measurements, assignments("--set", overrides, float))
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
                    each.reason or ("" if each.fits else "does not fit"),
                ]
                for each in comparisons
            ),
        )
        print()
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

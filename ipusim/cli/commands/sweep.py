"""`ipusim sweep`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as Bar
from typer import Exit, Option

from ipusim.cli.flags import Model, Typed, from_compile_flags, load_scripts, with_flags
from ipusim.cli.overwriting import model_files, refuse_overwriting
from ipusim.cli.terminal import console, plain, print_table
from ipusim.cli.vary import grid_files, grid_of
from ipusim.compiler.sources import open_model
from ipusim.errors import Error
from ipusim.explore.sweep.grid import text
from ipusim.explore.sweep.parcel import Parcel
from ipusim.explore.sweep.plot import plot_path
from ipusim.explore.sweep.point import Result
from ipusim.explore.sweep.run import Progress, run_sweep
from ipusim.explore.sweep.table import record_path
from ipusim.profile.words import counted, duration, size

_INTERRUPTED = 130  # the shell's status for Ctrl-C
_MOST_PRINTED = 40  # rows, when a file has them all


@with_flags(flags=from_compile_flags(dict))
def command(
    model: Model,
    flags: Typed,
    vary: Annotated[
        list[str],
        Option(metavar="NAME=A,B,...", help="The values of a dimension, an option or a target field."),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A CSV file to write or resume. The plot goes beside it.")
    ] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    jobs: Annotated[int | None, Option("--jobs", "-j", help="Local processes. [default: one a core]")] = None,
) -> None:
    """Profile every combination of some dimensions, options and target fields."""
    scripts = load_scripts(flags)
    parcel = Parcel.of(source := open_model(model), scripts)
    grid = grid_of(vary, flags, parcel.dims)
    if output and not output.is_dir():
        written = [output, record_path(output), plot_path(output)]
        refuse_overwriting([*model_files(source), *grid_files(grid, flags)], written)
    try:
        with _progress() as progress:
            results = run_sweep(parcel, grid, output, scheduler, jobs, progress)
    except KeyboardInterrupt:
        print("interrupted" + "; the same command resumes the sweep" * bool(output), file=sys.stderr)
        raise Exit(_INTERRUPTED) from None

    errors = [result.error for result in results.values() if result.error]
    if len(errors) == len(results):
        raise Error(f"every point failed; the first: {errors[0]}")
    if not output or len(results) <= _MOST_PRINTED:
        figures = ["fits", ">cycles", ">time", ">samples/s", ">fullest tile", "bottleneck"]
        print_table(
            [*grid.names, *figures],
            ([*map(text, point), *_cells(result)] for point, result in results.items()),
        )
    for error in list(dict.fromkeys(errors))[:_MOST_PRINTED]:
        console().print(plain(f"{counted(errors.count(error), 'point')} failed: {error}"), soft_wrap=True)
    if output:
        summary = f"Wrote {counted(len(results), 'row')} to {output}, and the plot to {plot_path(output)}"
        console().print(plain(summary), soft_wrap=True)


def _cells(result: Result) -> list[str]:
    if result.error:
        return ["failed"]
    return [
        "yes" if result.fits else "no",
        f"{result.cycles:,}",
        duration(result.seconds or 0),
        f"{result.throughput:,.1f}" if result.throughput else "",
        size(result.peak_tile_bytes or 0),
        text(result.bottleneck),
    ]


@contextmanager
def _progress() -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    columns = ("sweeping", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with Bar(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)

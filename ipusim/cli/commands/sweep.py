"""`ipusim sweep`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

from ipusim.cli.flags import LOAD, ModelCommand, on_a_model
from ipusim.cli.overwriting import model_files, refuse_overwriting
from ipusim.cli.terminal import console, plain, print_table
from ipusim.cli.vary import grid_files, grid_of, is_of_decoder
from ipusim.decoder.either import open_subject
from ipusim.errors import Error
from ipusim.explore.sweep.grid import text
from ipusim.explore.sweep.parcel import Parcel
from ipusim.explore.sweep.plot import plot_path
from ipusim.explore.sweep.point import Result
from ipusim.explore.sweep.run import Progress, run_sweep
from ipusim.explore.sweep.table import record_path
from ipusim.profile.words import counted, duration, size, yes_or_no

_MOST_PRINTED = 40  # rows, when a file has them all
_FIGURES = ("fits", ">cycles", ">time", ">samples/s", ">fullest tile", "bottleneck")
_DECODER_FIGURES = ("fits", ">first token", "limited by", ">tokens/s", "limited by", ">fullest tile")


@click.command(cls=ModelCommand)
@click.option(
    "--vary",
    multiple=True,
    required=True,
    metavar="NAME=A,B,...",
    help="The values of a dimension, an option or a target field.",
)
@click.option("--output", "-o", type=Path, help="A CSV file to write or resume. The plot goes beside it.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--jobs", "-j", type=int, help="Local processes. [default: one a core]")
@click.option(
    "--explain/--no-explain",
    default=True,
    help="Take a few more profiles, to find why a varied name changed nothing.",
)
@on_a_model
def command(
    model: str,
    vary: tuple[str, ...],
    output: Path | None,
    scheduler: str | None,
    jobs: int | None,
    explain: bool,
    **typed: Any,
) -> None:
    """Profile every combination of some dimensions, options and target fields."""
    parcel = Parcel.of(source := open_subject(model, is_of_decoder(vary, typed)), typed[LOAD.name])
    grid = grid_of(vary, typed, parcel.dims, parcel.decodes)
    if output and not output.is_dir():
        written = [output, record_path(output), plot_path(output)]
        refuse_overwriting([*model_files(source), *grid_files(grid, typed)], written)
    try:
        with _progress() as progress:
            results, notes = run_sweep(parcel, grid, output, scheduler, jobs, progress, explain)
    except KeyboardInterrupt:
        print("interrupted" + "; the same command resumes the sweep" * bool(output), file=sys.stderr)
        raise

    errors = [result.error for result in results.values() if result.error]
    if len(errors) == len(results):
        raise Error(f"every point failed; the first: {errors[0]}")
    if not output or len(results) <= _MOST_PRINTED:
        print_table(
            [*grid.names, *(_DECODER_FIGURES if grid.decodes else _FIGURES)],
            ([*map(text, point), *_cells(result)] for point, result in results.items()),
        )
    if marginal := [result for result in results.values() if result.marginal]:
        doubt = f"within the model's error of a limit, ±{marginal[0].memory_error:.0%}"
        console().print(f"Marginal: {counted(len(marginal), 'point')} {doubt}", soft_wrap=True)
    for note in notes[:_MOST_PRINTED]:
        console().print(plain(str(note)), soft_wrap=True)
    for error in list(dict.fromkeys(errors))[:_MOST_PRINTED]:
        console().print(plain(f"{counted(errors.count(error), 'point')} failed: {error}"), soft_wrap=True)
    if output:
        summary = f"Wrote {counted(len(results), 'row')} to {output}, and the plot to {plot_path(output)}"
        console().print(plain(summary), soft_wrap=True)


def _cells(result: Result) -> list[str]:
    if result.error:
        return ["failed"]
    if result.first_token_seconds is not None:
        return [
            yes_or_no(result.fits, result.marginal),
            duration(result.first_token_seconds),
            text(result.prefill_limit),
            f"{result.tokens_per_second:,.1f}",
            text(result.decode_limit),
            size(result.peak_tile_bytes or 0),
        ]
    return [
        yes_or_no(result.fits, result.marginal),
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
    columns = (
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    with Bar(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("sweeping", total=None)

        def update(done: int, total: int) -> None:
            bar.update(
                task, completed=done, total=total, description="explaining" if done == total else "sweeping"
            )

        yield update

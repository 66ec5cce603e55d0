"""Hand out the points that are not yet finished, and keep the table up to date."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

from ipusim.compiler.model import Model
from ipusim.compiler.sources import Given, check_fixed_shapes
from ipusim.decoder.either import has_lengths, open_subject
from ipusim.decoder.source import DecoderSource
from ipusim.errors import Error, SimulationWarning
from ipusim.explore.sweep.grid import Grid, Point, axis_of, varies_lengths
from ipusim.explore.sweep.parcel import Parcel
from ipusim.explore.sweep.plot import plot_path, save_plot
from ipusim.explore.sweep.point import Result
from ipusim.explore.sweep.table import Table

Progress: TypeAlias = Callable[[int, int], object]
"""Is told how many points are done, and how many there are."""


def sweep(
    model: Given | DecoderSource,
    vary: Mapping[str, Iterable[Any]],
    *,
    inputs: object = None,
    output: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """A row for each combination of the values in `vary`, with `inputs` and `options` as for `compile`.

    With `max_length` or `prompt_length`, given or varied, the model is a decoder.

    With `output`, write a CSV file and a plot, and resume from that file. docs/guides/sweep.md has more.
    """
    if not isinstance(vary, Mapping):
        raise Error(f"vary must be a dict such as {{'batch': [1, 2, 4]}}, not {vary!r}")
    decodes = varies_lengths(vary) or has_lengths(options)
    parcel = Parcel.of(open_subject(model, decodes, inputs))
    axes = [axis_of(name, values, parcel.dims, parcel.decodes) for name, values in vary.items()]
    grid = Grid(axes, lambda varied: options | varied, parcel.decodes)
    results = run_sweep(parcel, grid, None if output is None else Path(output), scheduler, jobs, progress)
    return [
        dict(zip(grid.names, point, strict=True)) | result.cells(grid.columns)
        for point, result in results.items()
    ]


def run_sweep(
    parcel: Parcel,
    grid: Grid,
    output: Path | None,
    scheduler: str | None,
    jobs: int | None,
    progress: Progress | None,
) -> dict[Point, Result]:
    """The results, in the grid's order."""
    from ipusim.explore.sweep.cluster import run_on_cluster
    from ipusim.explore.sweep.local import may_fork, run_locally

    if jobs is not None and scheduler is not None:
        raise Error("jobs counts local processes, and a cluster has its own workers; give one or the other")
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise Error(f"jobs must be a whole number of at least 1, not {jobs!r}")
    if scheduler is not None and isinstance(parcel.code, Model):
        raise Error(
            f"{parcel.name} exists only in this process, and a cluster takes a file or a name; "
            "leave out scheduler"
        )
    if (jobs or 1) > 1 and not may_fork():
        raise Error(
            "a daemonic process, such as a multiprocessing.Pool's, can start no others; leave out jobs"
        )
    if output and output.is_dir():
        raise Error(f"{output} is a folder; name a CSV file")
    points, tasks, results = grid.points, {}, {}
    for point in points:
        try:
            options = grid.options(point)
            if isinstance(parcel.code, Model):
                check_fixed_shapes(parcel.code, options)
            tasks[point] = options
        except Error as error:
            results[point] = Result.failure(error)
    if not tasks:
        raise Error(results[points[0]].error)

    table = plot = None
    if output:
        table = Table(output, grid, tasks, parcel.fingerprints())
        results |= table.finished()
        plot = plot_path(output)
    tasks = {point: options for point, options in tasks.items() if point not in results}

    def record(finished: Mapping[Point, Result]) -> None:
        results.update(finished)
        if table:
            table.save(results)
        if progress:
            progress(len(results), len(points))

    if scheduler is None or not tasks:
        batches = run_locally(parcel, tasks, jobs)
    else:
        batches = run_on_cluster(parcel, tasks, scheduler)
    with closing(batches):
        for batch in batches:
            record(batch)

    results = {point: results[point] for point in points}
    for message in dict.fromkeys(message for result in results.values() for message in result.warnings):
        warnings.warn(message, SimulationWarning, stacklevel=3)
    if plot:
        save_plot(plot, Path(parcel.name).name, grid, results)
    return results

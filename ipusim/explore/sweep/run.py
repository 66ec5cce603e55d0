"""Hand out the points that are not yet finished, and keep the table up to date."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

from ipusim.compiler.model import Model
from ipusim.compiler.options import Options
from ipusim.compiler.sources import Given, check_fixed_shapes
from ipusim.decoder.either import has_lengths, open_subject
from ipusim.decoder.source import DecoderSource
from ipusim.errors import Error, SimulationWarning
from ipusim.explore.sweep.grid import Grid, Point, axis_of, varies_lengths
from ipusim.explore.sweep.notes import Note, notes_on
from ipusim.explore.sweep.parcel import Parcel
from ipusim.explore.sweep.plot import plot_path, save_plot
from ipusim.explore.sweep.point import Result
from ipusim.explore.sweep.table import Table, probe_key

Progress: TypeAlias = Callable[[int, int], object]
"""Is told how many points are done, and how many there are."""


class Rows(list[dict[str, Any]]):
    notes: Sequence[Note] = ()
    """On the varied names that changed nothing, over all or part of their range."""


def sweep(
    model: Given | DecoderSource,
    vary: Mapping[str, Iterable[Any]],
    *,
    inputs: object = None,
    output: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
    explain: bool = True,
    **options: Any,
) -> Rows:
    """A row for each combination of the values in `vary`, with `inputs` and `options` as for `compile`.

    A dict in place of a list of values gives each a label. With `max_length` or `prompt_length`, given or
    varied, the model is a decoder. `progress(done, total)` is called as points finish. To `explain` the
    result's `notes` takes a few more profiles.

    With `output`, write a CSV file and a plot, and resume from that file. docs/guides/sweep.md has more.
    """
    if not isinstance(vary, Mapping):
        raise Error(f"vary must be a dict such as {{'batch': [1, 2, 4]}}, not {vary!r}")
    decodes = varies_lengths(vary) or has_lengths(options)
    parcel = Parcel.of(open_subject(model, decodes, inputs))
    axes = [axis_of(name, values, parcel.dims, parcel.decodes) for name, values in vary.items()]
    grid = Grid(axes, lambda varied: options | varied, parcel.decodes)
    path = None if output is None else Path(output)
    results, notes = run_sweep(parcel, grid, path, scheduler, jobs, progress, explain)
    rows = Rows(
        dict(zip(grid.names, point, strict=True)) | result.cells(grid.columns)
        for point, result in results.items()
    )
    rows.notes = notes
    return rows


def run_sweep(
    parcel: Parcel,
    grid: Grid,
    output: Path | None,
    scheduler: str | None,
    jobs: int | None,
    progress: Progress | None,
    explain: bool,
) -> tuple[dict[Point, Result], list[Note]]:
    """The results are in the grid's order."""
    _check_workers(parcel, scheduler, jobs)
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

    with closing(_profiles(parcel, tasks, scheduler, jobs)) as batches:
        for batch in batches:
            record(batch)

    results = {point: results[point] for point in points}
    for message in dict.fromkeys(message for result in results.values() for message in result.warnings):
        warnings.warn(message, SimulationWarning, stacklevel=3)
    if plot:
        save_plot(plot, Path(parcel.name).name, grid, results)
    probed = table.probes if table else {}

    def probe(wanted: Sequence[Options]) -> list[Result]:
        keys = [probe_key(each) for each in wanted]
        new: dict[Point, Options] = {
            (key,): x for key, x in zip(keys, wanted, strict=True) if key not in probed
        }
        with closing(_profiles(parcel, new, scheduler, jobs)) as batches:
            probed.update((str(key), result) for batch in batches for (key,), result in batch.items())
        if table and new:
            table.save(results)
        return [probed[key] for key in keys]

    return results, notes_on(grid, results, probe if explain else None)


def _profiles(
    parcel: Parcel, tasks: Mapping[Point, Options], scheduler: str | None, jobs: int | None
) -> Generator[dict[Point, Result], None, None]:
    from ipusim.explore.sweep.cluster import run_on_cluster
    from ipusim.explore.sweep.local import run_locally

    if scheduler is None or not tasks:
        return run_locally(parcel, tasks, jobs)
    return run_on_cluster(parcel, tasks, scheduler)


def _check_workers(parcel: Parcel, scheduler: str | None, jobs: int | None) -> None:
    from ipusim.explore.sweep.local import may_fork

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

"""`ipusim fit`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from typer import Exit, Option

from ipusim.cli.flags import Model, with_keywords_and_files
from ipusim.cli.overwriting import File, model_files, refuse_overwriting
from ipusim.cli.terminal import console, plain, print_table
from ipusim.compiler.plan import Plan
from ipusim.compiler.sources import open_model
from ipusim.errors import Error
from ipusim.explore.fit import fit
from ipusim.profile import Profile
from ipusim.profile.words import counted, duration, percent


@with_keywords_and_files
def command(
    model: Model,
    keywords: dict[str, Any],
    files: list[File],
    output: Annotated[Path | None, Option("--output", "-o", help="A TOML file for the plan.")] = None,
    allow: Annotated[
        list[str] | None, Option(metavar="WHAT", help="Also change the batch, ipus or precision.")
    ] = None,
    batch_dim: Annotated[
        str, Option(metavar="NAME", help="The dimension that --allow batch changes.")
    ] = "batch",
    budget: Annotated[float | None, Option(metavar="SECONDS", help="Stop searching by then.")] = None,
) -> None:
    """Search for the fastest set-up that fits, keeping the flags given. The exit status is 1 if none does."""
    if output and output.is_dir():
        raise Error(f"{output} is a folder; name a TOML file")
    source = open_model(model)
    refuse_overwriting([*model_files(source), *files], [output])
    freedoms = [each.strip() for text in allow or () for each in text.split(",")]
    with _progress() as progress:
        plan = fit(
            source,
            allow=freedoms,
            batch_dim=batch_dim,
            budget=budget,
            progress=progress,
            **keywords,
        )
    _print_plan(plan)
    if output:
        plan.save(output)
        console().print(plain(f"Wrote the plan to {output}; use it with --plan."), soft_wrap=True)
    raise Exit(0 if plan.fits else 1)


def _print_plan(plan: Plan) -> None:
    out, profile = console(), plan.profile
    for line in plan.to_toml().split("\n"):
        out.print(plain(line), soft_wrap=True)
    if profile.ipus > 1:
        figures = enumerate(zip(profile.idle_cycles, profile.peak_bytes.max(axis=1), strict=True))
        rows = ([str(ipu), percent(idle, profile.cycles.total), f"{peak:,}"] for ipu, (idle, peak) in figures)
        print_table(["IPU", ">idle", ">fullest tile, bytes"], rows)
        out.print()
    out.print(
        f"{'Fits' if plan.fits else 'Nothing fits'}. The best of {counted(plan.trials, 'profile')} "
        f"{_verdict(profile)}.",
        style="green" if plan.fits else "red",
        soft_wrap=True,
    )
    for note in plan.notes:
        out.print(plain(note), soft_wrap=True)


def _verdict(profile: Profile) -> str:
    if not profile.fits:
        return f"needs {profile.peak_bytes.max():,} of a tile's {profile.target.tile_bytes:,} bytes"
    rate = f", {profile.throughput:,.1f} samples/s" if profile.throughput else ""
    return f"takes {profile.cycles.total:,} cycles, {duration(profile.seconds)}{rate}"


@contextmanager
def _progress() -> Iterator[Callable[[int, Profile], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    columns = (SpinnerColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True) as line:
        task = line.add_task("profiling a first guess", total=None)
        yield lambda trials, best: line.update(
            task, description=f"{counted(trials, 'profile')}; the best {_verdict(best)}"
        )

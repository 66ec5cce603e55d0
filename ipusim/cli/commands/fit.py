"""`ipusim fit`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from ipusim.cli.flags import ModelCommand, files_of, keywords_of, on_a_model
from ipusim.cli.overwriting import model_files, refuse_overwriting
from ipusim.cli.summary import verdict_style
from ipusim.cli.terminal import console, plain, print_table
from ipusim.compiler.plan import Plan
from ipusim.decoder.either import has_lengths, main_program, open_subject
from ipusim.errors import Error
from ipusim.explore.fit import fit
from ipusim.profile import DecoderProfile, Profile
from ipusim.profile.shards import ipu_numbers
from ipusim.profile.words import counted, duration, percent

_MOST_MIXES = 16


@click.command(cls=ModelCommand)
@click.option("--output", "-o", type=Path, help="A TOML file for the plan.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan, and what limits it, as JSON.")
@click.option(
    "--total-ipus",
    type=int,
    metavar="N",
    help="Choose --ipus, --replicas and --tensor-parallel within N IPUs.",
)
@click.option("--allow", multiple=True, metavar="WHAT", help="Also change the batch, ipus or precision.")
@click.option(
    "--batch-dim", default="batch", metavar="NAME", help="The dimension that --allow batch changes."
)
@click.option("--budget", type=float, metavar="SECONDS", help="Stop searching by then.")
@on_a_model
def command(
    model: str,
    output: Path | None,
    as_json: bool,
    total_ipus: int | None,
    allow: tuple[str, ...],
    batch_dim: str,
    budget: float | None,
    **typed: Any,
) -> None:
    """Search for the fastest set-up that fits, keeping the flags given. The exit status is 1 if none does."""
    if output and output.is_dir():
        raise Error(f"{output} is a folder; name a TOML file")
    keywords = keywords_of(typed)
    source = open_subject(model, has_lengths(keywords))
    refuse_overwriting([*model_files(source), *files_of(typed)], [output])
    freedoms = [each.strip() for text in allow for each in text.split(",")]
    with _progress() as progress:
        plan = fit(
            source,
            total_ipus=total_ipus,
            allow=freedoms,
            batch_dim=batch_dim,
            budget=budget,
            progress=progress,
            **keywords,
        )
    if as_json:
        print(json.dumps(plan.to_dict()))
    else:
        _print_plan(plan)
    if output:
        plan.save(output)
    if output and not as_json:
        console().print(plain(f"Wrote the plan to {output}; use it with --plan."), soft_wrap=True)
    sys.exit(0 if plan.fits else 1)


def _print_plan(plan: Plan) -> None:
    out, profile = console(), main_program(plan.profile).one_shard
    for line in plan.to_toml().split("\n"):
        out.print(plain(line), soft_wrap=True)
    if len(plan.mixes) > 1:
        _print_mixes(plan)
    if profile.ipus > 1:
        shards = main_program(plan.profile).shards
        figures = enumerate(zip(profile.idle_cycles, profile.peak_bytes.max(axis=1), strict=True))
        rows = (
            [ipu_numbers(ipu, shards), percent(idle, profile.cycles.total), f"{peak:,}"]
            for ipu, (idle, peak) in figures
        )
        print_table(["IPU", ">idle", ">fullest tile, bytes"], rows)
        out.print()
    out.print(
        f"{profile.verdict.capitalize() if plan.fits else 'Nothing fits'}. "
        f"The best of {counted(plan.trials, 'profile')} {_verdict(plan.profile)}.",
        style=verdict_style(profile),
        soft_wrap=True,
    )
    for note in plan.notes:
        out.print(plain(note), soft_wrap=True)


def _print_mixes(plan: Plan) -> None:
    rate = ">tokens/s" if isinstance(plan.profile, DecoderProfile) else ">samples/s"
    trains = "optimizer" in plan.options
    rows = (
        [
            *map(str, (x.replicas, x.ipus // x.tensor_parallel, x.tensor_parallel, x.replicas * x.ipus)),
            *[str(x.accumulation)] * trains,
            f"{x.throughput:,.1f}" if x.throughput else "",
            x.verdict,
        ]
        for x in plan.mixes[:_MOST_MIXES]
    )
    headings = [">replicas", ">stages", ">tensor parallel", ">IPUs in all", *[">accumulation"] * trains]
    print_table([*headings, rate, "verdict"], rows)
    if (others := len(plan.mixes) - _MOST_MIXES) > 0:
        console().print(f"and {others:,} more, which --json lists")
    console().print()


def _verdict(whole: Profile | DecoderProfile) -> str:
    profile = main_program(whole)
    if (code := profile.code_need).share > max(1, profile.memory_need.share):
        return f"needs {code.bytes:,} bytes of code, where {code.limit:,} are executable"
    if not profile.fits:
        return f"needs {profile.peak_bytes.max():,} of a tile's {profile.target.tile_bytes:,} bytes"
    if isinstance(whole, DecoderProfile):
        first = duration(whole.first_token_seconds)
        return f"makes {whole.tokens_per_second:,.1f} tokens/s, and the first token after {first}"
    rate = f", {profile.throughput:,.1f} samples/s" if profile.throughput else ""
    return f"takes {profile.cycles.total:,} cycles, {duration(profile.seconds)}{rate}"


@contextmanager
def _progress() -> Iterator[Callable[[int, Profile | DecoderProfile], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    columns = (SpinnerColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True) as line:
        task = line.add_task("profiling a first guess", total=None)
        yield lambda trials, best: line.update(
            task, description=f"{counted(trials, 'profile')}; the best {_verdict(best)}"
        )

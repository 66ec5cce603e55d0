"""`ipusim profile`."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import click

from ipusim.cli.flags import ModelCommand, files_of, keywords_of, on_a_model
from ipusim.cli.overwriting import model_files, refuse_overwriting
from ipusim.cli.suggestions import print_suggestions, suggestions_of
from ipusim.cli.summary import print_summary
from ipusim.cli.terminal import console, plain, working
from ipusim.compiler.advice.effort import BRIEF, THOROUGH
from ipusim.decoder.either import has_lengths, main_program, open_subject, profile_of
from ipusim.profile import DecoderProfile, Profile


@click.command(cls=ModelCommand)
@click.option("--output", "-o", type=Path, help="A folder for profile.json, report.html and trace.json.")
@click.option("--csv", type=Path, help="A CSV file for the table of ops.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole profile as JSON.")
@click.option(
    "--suggest",
    "suggesting",
    is_flag=True,
    help="Simulate the advice for memory, or for speed if the model fits, and compare it in a table.",
)
@click.option(
    "--trials",
    type=int,
    metavar="N",
    help=f"The most changes to simulate; 0 for none. [default: {BRIEF.trials} with -o, "
    f"{THOROUGH.trials} with --suggest]",
)
@click.option(
    "--budget",
    type=float,
    metavar="SECONDS",
    help=f"The most CPU time for them. [default: {BRIEF.seconds}, or {BRIEF.profiles} times the profile's "
    f"own if that is more; with --suggest, {THOROUGH.seconds} or {THOROUGH.profiles} times]",
)
@on_a_model
def command(
    model: str,
    output: Path | None,
    csv: Path | None,
    as_json: bool,
    suggesting: bool,
    trials: int | None,
    budget: float | None,
    **typed: Any,
) -> None:
    """Predict a model's cycles and memory. The exit status is 1 if it does not fit.

    With -o or --suggest, the first pieces of advice are simulated, and those that do not help are dropped.

    With --max-length or --prompt-length the model is a decoder, and this predicts its tokens a second.
    """
    effort = (THOROUGH if suggesting else BRIEF).limited(trials, budget)
    keywords = keywords_of(typed)
    source = open_subject(model, decodes := has_lengths(keywords))
    names = DecoderProfile.FILES if decodes else Profile.FILES
    saved = [output, *(output / name for name in names)] if output else []
    refuse_overwriting([*model_files(source), *files_of(typed)], [*saved, csv])
    with working("profiling"):
        start = time.process_time()
        result, tried = profile_of(source, keywords), []
        seconds = time.process_time() - start
        if output:  # before the trials, so that whatever befalls them loses nothing
            result.save(output)
        if csv:
            main_program(result).save_csv(csv)
    if output or suggesting or trials or budget:
        from ipusim.explore.advise import Simulation  # only then, for a quick start

        with working("simulating the advice"):
            (simulation := Simulation(source, keywords, result)).run(effort, seconds)
            result, tried = simulation.profile, simulation.tried
            if output and tried:
                result.save(output)
    if as_json:
        more = {"suggestions": suggestions_of(main_program(result))} if suggesting else {}
        print(json.dumps(result.to_dict() | more))
    else:
        print_summary(result)
        if suggesting:
            print_suggestions(main_program(result), tried)
        if output:
            console().print()
            console().print(plain(f"Wrote the report to {output / 'report.html'}"), soft_wrap=True)
    sys.exit(0 if result.fits else 1)

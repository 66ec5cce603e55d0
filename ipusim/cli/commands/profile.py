"""`ipusim profile`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ipusim.cli.flags import files_of, keywords_of, on_a_model
from ipusim.cli.overwriting import model_files, refuse_overwriting
from ipusim.cli.suggestions import print_suggestions
from ipusim.cli.summary import print_summary
from ipusim.cli.terminal import working
from ipusim.decoder.either import has_lengths, main_program, open_subject, profile_of
from ipusim.profile import DecoderProfile, Profile


@click.command
@click.option("--output", "-o", type=Path, help="A folder for profile.json, report.html and trace.json.")
@click.option("--csv", type=Path, help="A CSV file for the table of ops.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole profile as JSON.")
@click.option(
    "--suggest",
    "suggesting",
    is_flag=True,
    help="If it does not fit, profile single changes that save memory.",
)
@on_a_model
def command(
    model: str, output: Path | None, csv: Path | None, as_json: bool, suggesting: bool, **typed: Any
) -> None:
    """Predict a model's cycles and memory. The exit status is 1 if it does not fit.

    With --max-length or --prompt-length the model is a decoder, and this predicts its tokens a second.
    """
    keywords = keywords_of(typed)
    source = open_subject(model, decodes := has_lengths(keywords))
    names = DecoderProfile.FILES if decodes else Profile.FILES
    saved = [output, *(output / name for name in names)] if output else []
    refuse_overwriting([*model_files(source), *files_of(typed)], [*saved, csv])
    with working("profiling"):
        result = profile_of(source, keywords)
        main = main_program(result)
        if output:
            result.save(output)
        if csv:
            main.save_csv(csv)
    if not as_json:
        print_summary(result)
    suggestions = []
    if suggesting and not result.fits:
        from ipusim.explore.suggest import suggest  # only then, for a quick start

        with working("profiling changes"):
            suggestions = suggest(source, keywords, main)
    if as_json:
        more = {"suggestions": list(map(asdict, suggestions))} if suggesting else {}
        print(json.dumps(result.to_dict() | more))
    elif suggesting:
        print_suggestions(suggestions, main)
    sys.exit(0 if result.fits else 1)

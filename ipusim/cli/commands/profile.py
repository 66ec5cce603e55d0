"""`ipusim profile`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from ipusim.cli.flags import Model, with_keywords_and_files
from ipusim.cli.overwriting import File, model_files, refuse_overwriting
from ipusim.cli.suggestions import print_suggestions
from ipusim.cli.summary import print_summary
from ipusim.cli.terminal import working
from ipusim.compiler.compile import compile
from ipusim.compiler.sources import open_model
from ipusim.profile import Profile


@with_keywords_and_files
def command(
    model: Model,
    keywords: dict[str, Any],
    files: list[File],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder for profile.json, report.html and trace.json.")
    ] = None,
    csv: Annotated[Path | None, Option(help="A CSV file for the table of ops.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the whole profile as JSON.")] = False,
    suggesting: Annotated[
        bool, Option("--suggest", help="If it does not fit, profile single changes that save memory.")
    ] = False,
) -> None:
    """Predict a model's cycles and memory. The exit status is 1 if it does not fit."""
    source = open_model(model)
    saved = [output, *(output / name for name in Profile.FILES)] if output else []
    refuse_overwriting([*model_files(source), *files], [*saved, csv])
    with working("profiling"):
        result = compile(source, **keywords).profile()
        if output:
            result.save(output)
        if csv:
            result.save_csv(csv)
    if not as_json:
        print_summary(result)
    suggestions = []
    if suggesting and not result.fits:
        from ipusim.explore.suggest import suggest  # only then, for a quick start

        with working("profiling changes"):
            suggestions = suggest(source, keywords, result)
    if as_json:
        more = {"suggestions": list(map(asdict, suggestions))} if suggesting else {}
        print(json.dumps(result.to_dict() | more))
    elif suggesting:
        print_suggestions(suggestions, result)
    raise Exit(0 if result.fits else 1)
